"""What a round costs at each draft depth, for one batch size.

A pass slows as its contexts grow, so old seconds cannot be compared with new ones. Costs are therefore
kept as multiples of a *unit*, whose length in seconds is updated after every round.
"""

from collections import defaultdict, deque
from statistics import fmean

_MIN_SAMPLES, _WINDOW = 3, 12
_COST_OF_A_POSITION = 0.01  # optimistic, so that a deeper draft gets tried


class RoundCosts:
    def __init__(self, first_depth: int) -> None:
        self.measured = {first_depth: 1.0}
        self._samples: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))
        self._samples[first_depth].extend([1.0] * _MIN_SAMPLES)
        self._unit_seconds: deque[float] = deque(maxlen=_WINDOW)
        self._steady_depth = self._last_depth = first_depth
        self._run_length = 0

    @property
    def has_unit(self) -> bool:
        """Whether the unit's seconds are known. Until then, rounds at an unmeasured depth are ignored."""
        return len(self._unit_seconds) >= _MIN_SAMPLES

    def forget_unit(self) -> None:
        self._unit_seconds.clear()

    def estimate(self, depth: int) -> float:
        """The measured cost of a depth, or else one that is interpolated from its measured neighbours."""
        if depth in self.measured:
            return self.measured[depth]
        below = max(each for each in self.measured if each < depth)
        above = min((each for each in self.measured if each > depth), default=None)
        if above is None:
            return self.measured[below] * (1 + _COST_OF_A_POSITION * (depth - below))
        slope = (self.measured[above] - self.measured[below]) / (above - below)
        return self.measured[below] + slope * (depth - below)

    def record(self, depth: int, seconds: float) -> float | None:
        """Returns the round's cost, unless it served to set the unit."""
        self._run_length = self._run_length + 1 if depth == self._last_depth else 1
        self._last_depth = depth
        # A depth may have been chosen for lucky samples, so it sets the unit only after a run that is long
        # enough to replace them.
        if depth in self.measured and (self._run_length > _WINDOW or not self.has_unit):
            self._steady_depth = depth
        if depth == self._steady_depth:
            self._unit_seconds.append(seconds / self.measured[depth])
        elif self.has_unit:
            samples = self._samples[depth]
            samples.append(seconds / _typical(self._unit_seconds))
            if len(samples) >= _MIN_SAMPLES:
                self.measured[depth] = _typical(samples)
            return samples[-1]
        return None


def _typical(samples: deque[float]) -> float:
    """The mean of the quicker samples, since a stall or compiling a kernel can only add time."""
    return fmean(sorted(samples)[: (2 * len(samples) - 1) // 3])
