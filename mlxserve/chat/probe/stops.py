"""The tokens with which a template ends a turn. A checkpoint's configs do not always list them."""

from mlxserve.chat.probe.sentinels import ANSWER, ASK, FOLLOW_UP, MORE, SAY, THOUGHT, Render
from mlxserve.chat.probe.template import TemplateFacts, after_answer, forgiving, with_reasoning
from mlxserve.core.request import function_call
from mlxserve.models.vocabulary import any_of

_FIRST_ARGUMENT, _LAST_ARGUMENT = "ZqfirstqZ", "ZqlastqZ"


def find_stops(render: Render, facts: TemplateFacts, special_tokens: set[str]) -> set[str]:
    """The special tokens that come right after an answer, except those that also appear within a turn."""
    attempt, protocol, special = forgiving(render), facts.style.protocol, any_of(special_tokens)
    renderings = (attempt([ASK, SAY], add_generation_prompt=False), attempt([ASK, SAY, MORE]))
    found = {match[0] for text in renderings if (match := special.match(after_answer(text, protocol)))}
    within_a_turn = [
        protocol.start,
        protocol.end,
        *protocol.answer_markup,
        *_unfinished_turns(attempt, facts),
    ]
    return {token for token in found if not any(token in text for text in within_a_turn)}


def _unfinished_turns(attempt: Render, facts: TemplateFacts) -> list[str]:
    """What the template writes between a turn's first words and its last, with and without calls."""
    turn = with_reasoning(SAY, THOUGHT, facts.echo, facts.style) if facts.echo else SAY
    calls = [
        function_call(
            f"call0000{number}",
            "f",
            f'{{"x": "{value}"}}' if facts.tools.arguments == "string" else {"x": value},
        )
        for number, value in enumerate((_FIRST_ARGUMENT, _LAST_ARGUMENT))
    ]
    result = {"role": "tool", "tool_call_id": calls[-1]["id"], "name": "f", "content": FOLLOW_UP}
    answering = attempt([ASK, turn], add_generation_prompt=False)
    calling = [attempt([ASK, turn | {"tool_calls": some}, result]) for some in (calls, calls[1:])]
    return [
        _between(answering, THOUGHT, ANSWER),
        *(
            _between(text, first, _LAST_ARGUMENT)
            for text in calling
            for first in (THOUGHT, ANSWER, _FIRST_ARGUMENT)
        ),
    ]


def _between(text: str, first: str, last: str) -> str:
    inner, is_there, _ = text.partition(first)[2].partition(last)
    return inner if is_there else ""
