"""Shares the thread by time, so that a model with slow steps does not starve one with quick ones."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Party = TypeVar("Party", bound=Hashable)


class TimeShare(Generic[Party]):
    def __init__(self) -> None:
        self._seconds_ahead: dict[Party, float] = {}

    def in_order(self, parties: Iterable[Party]) -> list[Party]:
        """The parties, with those that have had least time first. The first that has work should do some."""
        return sorted(parties, key=lambda party: self._seconds_ahead.get(party, 0.0))

    def charge(self, party: Party, seconds: float) -> None:
        """Count time that `party` used. Those that were behind it had no work, and earn no credit by that."""
        level = self._seconds_ahead.get(party, 0.0)
        ahead = {other: lead - level for other, lead in self._seconds_ahead.items() if lead > level}
        self._seconds_ahead = ahead | {party: seconds}
