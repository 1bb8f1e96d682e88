"""What a chat template does, learned by rendering conversations of sentinels.

One family ships several templates that behave differently, so nothing here looks at a model's name.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mlxserve.chat.probe.sentinels import (
    ANSWER,
    ASK,
    FOLLOW_UP,
    INSTRUCT,
    MORE,
    QUESTION,
    RULE,
    SAY,
    THOUGHT,
    Render,
)
from mlxserve.chat.probe.tools import ToolFacts, probe_tools
from mlxserve.core.request import EFFORTS, Json, Tool, function_call
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.protocols import PROTOCOLS, THINK, BlockStyle, ReasoningProtocol

ECHO_FORMS = ("reasoning_content", "reasoning", "thinking", "block", "inline")
"""The ways to give a template an earlier turn's reasoning: in one of three fields of the message, as a
content part, or between delimiters in the content."""

PROMPT_ENDING_TOKENS = 32
"""This much of a prompt's end is enough to show whether it has opened or closed a thought."""


@dataclass(frozen=True)
class Switch:
    """A template variable that turns thinking on and off."""

    name: str
    on: Any = True
    off: Any = False


_SWITCHES = (Switch("enable_thinking"), Switch("thinking"), Switch("thinking_budget", -1, 0))
_EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength", "thinking_effort")


@dataclass(frozen=True)
class TemplateFacts:
    style: BlockStyle
    shows_protocol: bool
    """Whether the reasoning protocol is known. If not, `style` holds only the likeliest one."""
    switch: Switch | None
    thinks_by_default: bool
    echo: str | None
    """Which of ECHO_FORMS the template reads earlier reasoning from."""
    keeps_reasoning: bool
    """Whether that reasoning survives the next user message."""
    reply_header: str
    """The last line of a prompt before the assistant's turn, without the opener of a thought."""
    turn_end: str
    """What closes an assistant's turn, which need not be the token that the model stops on."""
    off_closes_history: bool
    """With thinking off, the template writes an empty block into earlier turns too."""
    takes_system: bool
    takes_late_system: bool
    takes_repeated_role: bool
    takes_system_alone: bool
    takes_assistant_first: bool
    effort_variable: str
    efforts: tuple[str, ...]
    """The values of that variable that it accepts."""
    tools: ToolFacts


def opening_of(prompt: str, protocol: ReasoningProtocol) -> Opening:
    """Whether the prompt ends with a thought open, closed or not yet begun.

    Only its end counts, because many templates mention the delimiters in their instructions.
    """
    ending = prompt.rstrip()
    if ending.endswith(protocol.start):
        return Opening.OPEN
    return Opening.CLOSED if ending.endswith(protocol.end) else Opening.UNOPENED


def with_reasoning(message: Json, reasoning: str, form: str, style: BlockStyle) -> Json:
    if form == "inline":
        return message | {"content": style.opened(reasoning) + style.closing + message["content"]}
    if form == "block":
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
        return message | {"content": parts}
    return message | {form: reasoning}


def probe(
    render: Render, source: str, added_tokens: set[str], described: ReasoningProtocol | None
) -> TemplateFacts:
    attempt = forgiving(render)
    # A template may put its delimiters together from parts, so that only a prompt shows them.
    protocol = described or _protocol_in(source) or _protocol_in(attempt([ASK]))
    switch = _find_switch(attempt)
    on, off = ({switch.name: switch.on}, {switch.name: switch.off}) if switch else ({}, {})

    style = BlockStyle(protocol or _likeliest_protocol(added_tokens), declared=bool(protocol or switch))
    style = _style_from_prompts(style, attempt([ASK], **on), attempt([ASK], **off))
    echo, style = _find_echo(lambda messages, **options: attempt(messages, **on, **options), style)
    thought = with_reasoning(SAY, THOUGHT, echo or "inline", style)
    effort_variable, efforts = _find_effort_variable(lambda **effort: attempt([ASK], **effort, **on), source)
    turn = attempt([ASK, SAY], add_generation_prompt=False)
    style = replace(style, has_space_before_answer=f" {ANSWER}" in turn and not attempt([ASK]).endswith(" "))
    return TemplateFacts(
        style=style,
        shows_protocol=protocol is not None,
        switch=switch,
        thinks_by_default=not switch or attempt([ASK]) != attempt([ASK], **off),
        echo=echo,
        keeps_reasoning=THOUGHT in attempt([ASK, thought, MORE], **on),
        reply_header=_reply_header(attempt([ASK], **on), style.protocol),
        turn_end=after_answer(turn, style.protocol).split("\n")[0],
        off_closes_history=bool(switch) and _closes_before_answer(attempt([ASK, SAY, MORE], **off), style),
        takes_system=RULE in attempt([INSTRUCT, ASK]),
        takes_late_system=_takes_late_system(attempt),
        takes_repeated_role=all(word in attempt([ASK, MORE]) for word in (QUESTION, FOLLOW_UP)),
        takes_system_alone=_takes_system_alone(attempt),
        takes_assistant_first=ANSWER in attempt([SAY, MORE]),
        effort_variable=effort_variable,
        efforts=efforts,
        tools=probe_tools(attempt, lambda turn: with_reasoning(turn, THOUGHT, echo, style) if echo else turn),
    )


def after_answer(rendering: str, protocol: ReasoningProtocol) -> str:
    """What follows the answer in a rendering, without the closing markup that the model writes itself."""
    text = rendering.partition(ANSWER)[2].strip()
    for markup in protocol.answer_markup:
        text = text.removeprefix(markup).lstrip()
    return text


def _reply_header(prompt: str, protocol: ReasoningProtocol) -> str:
    return prompt.partition(QUESTION)[2].partition(protocol.start)[0].strip().rpartition("\n")[2]


def _protocol_in(text: str) -> ReasoningProtocol | None:
    return next((known for known in PROTOCOLS if known.appears_in(text)), None)


def _likeliest_protocol(added_tokens: set[str]) -> ReasoningProtocol:
    return next((known for known in PROTOCOLS if known.end in added_tokens and not known.headers), THINK)


def _closes_before_answer(rendering: str, style: BlockStyle) -> bool:
    return rendering.partition(ANSWER)[0].rstrip().endswith(style.protocol.end)


def forgiving(render: Render) -> Render:
    """Wrap `render` to return an empty string when the template raises, which is how it rejects messages."""

    def attempt(messages: list[Json], add_generation_prompt: bool = True, **variables: Any) -> str:
        try:
            return render(messages, add_generation_prompt=add_generation_prompt, **variables)
        except Exception:
            return ""

    return attempt


def _takes_late_system(attempt: Render) -> bool:
    """Whether a system message in the middle of a conversation is kept, and kept in its place."""
    rendering = attempt([ASK, SAY, INSTRUCT, MORE])
    return 0 <= rendering.find(ANSWER) < rendering.find(RULE)


def _takes_system_alone(attempt: Render) -> bool:
    """Some templates list the tools only beside a user's message."""
    tools = [Tool("f", ANSWER, {"type": "object", "properties": {}}).as_function()]
    alone, asked = attempt([INSTRUCT], tools=tools), attempt([INSTRUCT, ASK], tools=tools)
    return RULE in attempt([INSTRUCT]) and RULE in alone and (ANSWER in alone or ANSWER not in asked)


def _find_switch(attempt: Render) -> Switch | None:
    for switch in _SWITCHES:
        on, off = (attempt([ASK], **{switch.name: value}) for value in (switch.on, switch.off))
        if on and off and on != off:
            return switch
    return None


def _find_effort_variable(attempt: Callable[..., str], source: str) -> tuple[str, tuple[str, ...]]:
    found = ((name, _find_efforts(attempt, name, source)) for name in _EFFORT_VARIABLES)
    return next(((name, efforts) for name, efforts in found if efforts), ("", ()))


def _find_efforts(render: Callable[..., str], variable: str, source: str) -> tuple[str, ...]:
    def attempt(effort: str) -> str:
        return render(**{variable: effort})

    # This template prints any value that it is given. Models are trained on only these three.
    if RULE in attempt(RULE):
        return ("low", "medium", "high")
    # A template written in Python has no source to search, but it rejects the values that it does not know.
    if variable not in source:
        return () if attempt(RULE) else tuple(filter(attempt, EFFORTS))
    return tuple(effort for effort in EFFORTS if re.search(f"[\"']{effort}[\"']", source) and attempt(effort))


def _style_from_prompts(style: BlockStyle, thinking_on: str, thinking_off: str) -> BlockStyle:
    """Copy the white space that the template's own prompts put around the delimiters."""
    start, end = style.protocol.start, style.protocol.end
    if opening_of(thinking_off, style.protocol) is Opening.CLOSED:
        stub, _, separator = thinking_off.rpartition(end)
        padding = "\n" if stub.endswith("\n") else ""
        style = replace(style, after_start=padding, before_end=padding, separator=separator)
    if opening_of(thinking_on, style.protocol) is Opening.OPEN:
        style = replace(style, after_start=thinking_on.rpartition(start)[2])
    return style


def _find_echo(attempt: Render, style: BlockStyle) -> tuple[str | None, BlockStyle]:
    """Find the form in which the template reads earlier reasoning, and the white space it puts around it.

    Templates differ in which turns keep their reasoning, so this tries the last turn, an earlier one and a
    tool call.
    """
    call = function_call("call00001", "f", {})
    result = {"role": "tool", "tool_call_id": call["id"], "content": FOLLOW_UP}
    for form in ECHO_FORMS:
        turn = with_reasoning(SAY, THOUGHT, form, style)
        for text in (
            attempt([ASK, turn], add_generation_prompt=False),
            attempt([ASK, turn, MORE]),
            attempt([ASK, turn | {"tool_calls": [call]}, result]),
        ):
            before, _, after = text.partition(THOUGHT)
            before_end, end, after_end = after.partition(style.protocol.end)
            if not end or before_end.strip():
                continue
            # Inline reasoning has only the white space that we sent, so there is nothing to learn from it.
            if form == "inline":
                return form, style
            return form, replace(
                style,
                after_start=before[len(before.rstrip()) :],
                before_end=before_end,
                separator=after_end[: len(after_end) - len(after_end.lstrip())],
            )
    return None, style
