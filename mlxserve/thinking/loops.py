"""Notices reasoning that goes in circles, at a constant cost for each token."""

_KEY_LENGTH = 8
_LONG_SPAN = 24
_LEAST_VARIETY = 10  # a passage with fewer distinct tokens, such as a row of a grid, must repeat for longer
_REPEATS = 3  # after the first time
_LEAST_REPEATED = 128
_LEAST_REPEATED_IN_SHORT_SPANS = 1024  # rows of a table and runs of zeros repeat for good reason


class LoopDetector:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._last_seen: dict[int, int] = {}
        self._period = 0
        self._repeated = 0

    def is_looping(self, token: int) -> bool:
        """Take the next token, and say whether the reasoning has now repeated itself for long enough.

        The period is kept for as long as the tokens repeat with it. After that, the new period is the
        distance back to where the last few tokens last occurred.
        """
        tokens = self._tokens
        tokens.append(token)
        key = hash(tuple(tokens[-_KEY_LENGTH:]))
        if self._period and tokens[-1 - self._period] == token:
            self._repeated += 1
        else:
            self._period, self._repeated = len(tokens) - self._last_seen.get(key, len(tokens)), 0
        self._last_seen[key] = len(tokens)
        enough = max(_REPEATS * self._period, _LEAST_REPEATED)
        if self._period >= _LONG_SPAN and self._repeated == enough:
            return len(set(tokens[-self._period :])) >= _LEAST_VARIETY  # once for each run, not each token
        return self._repeated >= max(enough, _LEAST_REPEATED_IN_SHORT_SPANS)
