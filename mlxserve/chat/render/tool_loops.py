"""Reshapes a tool loop into what one template shows, so that the model sees every call and result."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlxserve.chat.probe.tools import ToolFacts
from mlxserve.core.request import Json, Message, ToolCall
from mlxserve.output.tools.formats import ToolFormat


def tool_instructions(tools: Sequence[Json], tool_format: ToolFormat) -> str:
    """The text of a system message that describes the tools, for a template that has no place for them."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.write([("TOOL_NAME", {"ARGUMENT": "VALUE"})])
    return f"These tools are available:\n{listing}\n\nTo use one, write exactly this and stop:\n{example}"


def fit_tool_loops(messages: Sequence[Message], facts: ToolFacts, tool_format: ToolFormat) -> list[Message]:
    fitted: list[Message] = []
    calls_so_far = 0
    for turn, results in _with_results(messages):
        calls, results = _matched(turn.tool_calls, results, calls_so_far, facts)
        calls_so_far += len(calls)
        turn = replace(turn, tool_calls=calls)
        if turn.role == "tool":
            turn = _as_user(turn)
        if not facts.shows_results or not calls:
            results = list(map(_as_user, results))
        if calls and facts.arguments is None:
            written = tool_format.write([(call.name, call.arguments_object) for call in calls])
            turn = replace(turn, content="\n".join(filter(None, [turn.content, written])), tool_calls=())
        elif calls and turn.content.strip() and not facts.takes_text_with_calls:
            fitted.append(Message("assistant", turn.content))
            turn = replace(turn, content="")
        if len(turn.tool_calls) > 1 and not facts.takes_parallel_calls:
            fitted += _one_call_per_turn(turn, results)
        else:
            fitted += [turn, *results]
    return fitted


def _one_call_per_turn(turn: Message, results: list[Message]) -> Iterator[Message]:
    answers = defaultdict(list)
    for result in results:
        answers[result.tool_call_id].append(result)
    for index, call in enumerate(turn.tool_calls):
        yield replace(Message("assistant") if index else turn, tool_calls=(call,))
        yield from answers[call.id]
    # Results that were turned into user messages have no call id, and go last.
    yield from answers[None]


def _with_results(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, together with the tool results that directly follow it."""
    index = 0
    while index < len(messages):
        end = next((i for i in range(index + 1, len(messages)) if messages[i].role != "tool"), len(messages))
        yield messages[index], list(messages[index + 1 : end])
        index = end


def _matched(
    calls: Sequence[ToolCall], results: list[Message], first_number: int, facts: ToolFacts
) -> tuple[tuple[ToolCall, ...], list[Message]]:
    """Pair each result with its call, in the calls' order, under ids that every template accepts."""
    if not calls:
        return (), results
    renamed = tuple(
        replace(call, id=f"functions.{call.name}:{number}" if facts.shows_id_for_name else f"call{number:05}")
        for number, call in enumerate(calls, first_number)
    )
    pairs = sorted(zip(_call_indices(calls, results), results, strict=True), key=lambda pair: pair[0])
    return renamed, [
        replace(result, tool_call_id=renamed[index].id, name=calls[index].name) for index, result in pairs
    ]


def _call_indices(calls: Sequence[ToolCall], results: list[Message]) -> Iterator[int]:
    """For each result, the index of the call that it answers.

    That is the call with its id, or else the first unanswered call with its name, or else the last call. A
    result with no name matches a call of any name.
    """
    by_id = {call.id: index for index, call in enumerate(calls) if call.id}
    by_name: dict[str | None, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        by_name[call.name].append(index)
        by_name[None].append(index)
    answered: set[int] = set()
    for result in results:
        waiting = by_name[result.name]
        while waiting and waiting[0] in answered:
            waiting.popleft()
        index = by_id.get(result.tool_call_id or "", waiting[0] if waiting else len(calls) - 1)
        answered.add(index)
        yield index


def _as_user(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.content}\n</tool_response>")
