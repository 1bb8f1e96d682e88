"""What the prompt cache gives up first. Memory and disk follow the same rule, each by its own clock.

A conversation is worth the tokens that its loss would cost, and that worth halves as it goes unused. Its
rank is the moment at which it will be worth one token, so ranks never change while time passes. The lowest
rank goes first: of two equally long conversations the less recently used, and of two that were used
equally recently the shorter.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass

SHORTEST_ON_DISK = 512
"""A shorter conversation is so quick to compute again that it is not worth the wear on an SSD."""
READ_SPEEDUP = 32
"""Reading tokens back from disk is taken to be this many times as fast as computing them."""
SPARE_ODDS = 16
"""A spare snapshot is needed only after an edit or a fork, taken to be one turn in this many."""
KEYSTROKE_TOKENS = SHORTEST_ON_DISK / READ_SPEEDUP
"""What an autocomplete prompt is worth, whatever its length: no more than any conversation on disk."""
_SNAPSHOTS_ALWAYS_KEPT = 8
_MINUTE = 60 * 10**9


@dataclass(frozen=True)
class Aging:
    half_life: int

    def rank(self, now: float, tokens: float) -> float:
        return now + self.half_life * math.log2(tokens or 1)


IN_MEMORY = Aging(half_life=4)
"""The memory tier's clock counts requests."""
ON_DISK = Aging(half_life=10 * _MINUTE)
"""The disk's clock counts nanoseconds, as the times of files do."""


@dataclass(eq=False)
class Conversation:
    """What is known of a stored entry beyond its arrays."""

    resume_points: frozenset[int]
    """Where the next turn, a retry or a new chat would resume. Snapshots elsewhere are spare."""
    used_at: int
    """When it was last used, by `time.time_ns`."""
    is_saved: bool = False
    is_for_disk: bool = True


def thinned_out(snapshot_sizes: Mapping[int, int], attention_size: int, keep: Container[int]) -> list[int]:
    """The snapshots to drop, so that a long chat's snapshots take no more room than its attention entries.

    The further back in the chat, the wider the gaps that are left. A few always stay, as do those in `keep`.
    """
    held, dropped = sorted(snapshot_sizes), []
    while len(held) > _SNAPSHOTS_ALWAYS_KEPT and sum(snapshot_sizes[end] for end in held) > attention_size:
        gaps = {
            index: (held[index + 1] - held[index - 1]) / (held[-1] - held[index])
            for index in range(1, len(held) - 1)
            if held[index] not in keep
        }
        if not gaps:
            break
        dropped.append(held.pop(min(gaps, key=gaps.__getitem__)))
    return dropped
