"""Dropping the oldest turns of a conversation that has outgrown the context.

Each cut changes the start of the prompt, and so misses the cache. So turns go in large steps, whose places
follow from the start of the conversation alone, and stay the same as it grows.
"""

import bisect
from collections.abc import Callable, Sequence

from mlxserve.core.request import Message
from mlxserve.models.vocabulary import Vocabulary

_STEPS_IN_A_CONTEXT = 3
_SAMPLE_CHARACTERS = 4000
_CHARACTERS_FOR_A_PICTURE = 2000


def truncated(
    messages: Sequence[Message],
    fits: Callable[[Sequence[Message]], bool],
    vocabulary: Vocabulary,
    context: int,
) -> tuple[Message, ...]:
    """The conversation from the first cut with which it fits, or else from the last.

    System messages and the user's last message always stay.
    """
    if fits(messages):
        return tuple(messages)
    question = max((index for index, each in enumerate(messages) if each.role == "user"), default=-1)

    def kept(cut: int) -> tuple[Message, ...]:
        places = enumerate(messages)
        return tuple(each for at, each in places if at >= cut or at == question or each.role == "system")

    step = max(1, context * _characters_per_token(messages, vocabulary) // _STEPS_IN_A_CONTEXT)
    cuts = _in_steps(_turn_starts(messages, question), messages, step) or [0]
    return kept(cuts[bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(kept(cut)))])


def _turn_starts(messages: Sequence[Message], question: int) -> list[int]:
    """Where a cut parts no call from its result. After the last question, each round of calls is a turn."""
    starts, awaits_call = [], False
    for index, message in reversed(list(enumerate(messages))):
        awaits_call = message.role == "tool" or (awaits_call and not message.tool_calls)
        if not awaits_call and (message.tool_calls if index > question else message.role == "user"):
            starts.append(index)
    return starts[::-1]


def _in_steps(starts: list[int], messages: Sequence[Message], step: int) -> list[int]:
    """The first start after each `step` of characters, and then all that are left."""
    cuts: list[int] = []
    size = counted = 0
    for start in starts:
        size, counted = size + sum(map(_size_of, messages[counted:start])), start
        if size >= step:
            cuts.append(start)
            size = 0
    return cuts + [start for start in starts if start > max(cuts[-1:], default=0)]


def _size_of(message: Message) -> int:
    """Reasoning is left out, since most templates drop it."""
    arguments = sum(len(call.arguments) for call in message.tool_calls)
    pictures = _CHARACTERS_FOR_A_PICTURE * len(message.pictures)
    return 0 if message.role == "system" else len(message.content) + arguments + pictures


def _characters_per_token(messages: Sequence[Message], vocabulary: Vocabulary) -> int:
    sample = "".join(each.content[:_SAMPLE_CHARACTERS] for each in messages[:8])[:_SAMPLE_CHARACTERS]
    return max(1, len(sample) // max(1, len(vocabulary.encode_text(sample))))
