"""Dropping the oldest turns of a conversation that has outgrown the context.

Each cut changes the start of the prompt, and so misses the cache. So turns go in large steps: of the cuts
that would do, the one with the roundest number is taken, and it stays the roundest for many turns.
"""

import bisect
from collections.abc import Callable, Sequence

from mlxserve.core.request import Message

_SHARE_FOR_A_REPLY = 1 / 4
_LARGEST_STEP = 2 / 3  # of the turns that fit


def truncated(
    messages: tuple[Message, ...],
    count_tokens: Callable[[tuple[Message, ...]], int],
    context: int,
    max_tokens: int,
) -> tuple[Message, ...]:
    """The latest turns, with room for a reply. System messages and the user's last message always stay."""
    if count_tokens(messages) + min(max_tokens, context * _SHARE_FOR_A_REPLY) <= context:
        return messages
    question = max((index for index, each in enumerate(messages) if each.role == "user"), default=-1)
    starts = [0, *_turn_starts(messages, question)]

    def kept(cut: int) -> tuple[Message, ...]:
        places, start = enumerate(messages), starts[cut]
        return tuple(each for at, each in places if at >= start or at == question or each.role == "system")

    last = len(starts) - 1
    longest = context - min(max_tokens, (context - count_tokens(kept(last))) * _SHARE_FOR_A_REPLY)
    first = bisect.bisect_left(range(last), True, key=lambda cut: count_tokens(kept(cut)) <= longest)
    cuts = range(first, first + int((last - first) * _LARGEST_STEP) + 1)
    return kept(max(cuts, key=lambda cut: cut & -cut)) if first else messages


def _turn_starts(messages: Sequence[Message], question: int) -> list[int]:
    """Where a cut parts no call from its result. After the last question, each round of calls is a turn."""
    starts, awaits_call = [], False
    for index, message in reversed(list(enumerate(messages))):
        awaits_call = message.role == "tool" or (awaits_call and not message.tool_calls)
        if not awaits_call and (message.tool_calls if index > question else message.role == "user"):
            starts.append(index)
    return starts[::-1]
