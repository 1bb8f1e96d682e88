"""Reshapes messages into what one template accepts, so that it loses none of them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from mlxserve.chat.probe.template import TemplateFacts, with_reasoning
from mlxserve.core.request import Json, Message, ToolCall, function_call
from mlxserve.thinking.protocols import THINK, ReasoningProtocol

_PLACEHOLDER = Message("user", "Continue.")
_BLANK_LINES = re.compile(r"\A\s*\n")


def count_leading_system(messages: Sequence[Message]) -> int:
    return next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))


def with_a_user(messages: Sequence[Message], facts: TemplateFacts) -> list[Message]:
    """Insert a placeholder user message if the conversation does not begin with one and needs to.

    An agent that compacts its history can leave no user message. Templates reject that, or drop the reasoning
    of the tool loop.
    """
    start = count_leading_system(messages)
    if start == len(messages):
        is_needed = facts.takes_system and not facts.takes_system_alone
    elif (first := messages[start]).role == "assistant" and not first.tool_calls:
        # The assistant may just have greeted the user, which some templates accept.
        is_needed = not facts.takes_assistant_first or all(message.role != "user" for message in messages)
    else:
        # A tool loop keeps its placeholder even after the user has spoken, so that the cache still hits.
        is_needed = first.role != "user"
    return [*messages[:start], _PLACEHOLDER, *messages[start:]] if is_needed else list(messages)


def split_inline_reasoning(message: Message, protocol: ReasoningProtocol, *, may_be_open: bool) -> Message:
    """Some apps send reasoning back inside the content, between tags.

    A tag that is never closed is only text, unless `may_be_open` says that the model is to go on thinking.
    """
    if message.role != "assistant" or message.reasoning:
        return message
    content = message.content.lstrip()
    for tags in (protocol, THINK):
        reasoning, end, answer = content.removeprefix(tags.start).partition(tags.end)
        if content.startswith(tags.start) and (end or may_be_open):
            answer = _BLANK_LINES.sub("", answer)
            return replace(message, content=answer, reasoning=reasoning.strip(), closed=bool(end))
    return message


def fit_to_template(messages: Sequence[Message], facts: TemplateFacts, *, thinking_off: bool) -> list[Json]:
    echo = None if facts.echo == "inline" and thinking_off and facts.off_closes_history else facts.echo
    fitted = []
    for message in _fit_roles(messages, facts):
        entry: Json = {"role": message.role, "content": message.content}
        if message.role == "tool":
            entry |= {"tool_call_id": message.tool_call_id, "name": message.name}
        if message.tool_calls:
            entry["tool_calls"] = [_call(call, facts) for call in message.tool_calls]
        if echo and message.reasoning is not None:
            entry = with_reasoning(entry, message.reasoning, echo, facts.style)
        fitted.append(entry)
    return fitted


def _call(call: ToolCall, facts: TemplateFacts) -> Json:
    arguments = call.arguments if facts.tools.arguments == "string" else call.arguments_object
    return function_call(call.id, call.name, arguments)


def _fit_roles(messages: Sequence[Message], facts: TemplateFacts) -> list[Message]:
    """Turn system messages into user messages, and join neighbours, wherever the template requires it."""
    groups: list[list[Message]] = []
    for message in messages:
        leading = len(groups) == 0 or (len(groups) == 1 and groups[0][0].role == "system")
        needs_assistant_next = (
            bool(groups) and groups[-1][0].role == "tool" and not facts.tools.takes_user_after_result
        )
        takes_system = facts.takes_system if leading else facts.takes_late_system and not needs_assistant_next
        if message.role == "system" and not takes_system:
            message = replace(message, role="user")
        if groups and _must_join(groups[-1][0], message, facts, leading):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [_joined(group) for group in groups]


def _must_join(earlier: Message, message: Message, facts: TemplateFacts, leading: bool) -> bool:
    if (earlier.role, message.role) == ("tool", "user"):
        return not facts.tools.takes_user_after_result
    if earlier.role != message.role or earlier.role == "tool" or earlier.tool_calls or message.tool_calls:
        return False
    return leading if message.role == "system" else not facts.takes_repeated_role


def _joined(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    return replace(
        group[0],
        content="\n\n".join(message.content for message in group if message.content),
        reasoning="\n\n".join(message.reasoning for message in group if message.reasoning) or None,
    )
