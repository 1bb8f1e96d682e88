"""How many tokens a model's drafter drafts: the depth that gives the most tokens a second.

Now and then a round tries another depth, as an experiment. All the rows of a pass are padded to the deepest
draft, so a batch has one depth, which is chosen for its average row.
"""

from collections import Counter, defaultdict

from mlxserve.engine.generate.round_costs import RoundCosts

# Deep drafts differ little from their neighbours, and each depth that is listed costs experiments.
_DEPTHS = (0, 1, 2, 3, 4, 5, 7)
_DEEPEST_FIRST_EXPERIMENT = 3

_MEMORY_IN_ROUNDS = 256
_PRIOR_CHANCE, _PRIOR_TRIALS = 0.7, 2  # optimistic, so that a new drafter gets tried
_BORROWED_TRIALS = 12  # the previous position's rate counts as this many trials of the next
_TRIALS_KEPT_FOR_NEW_TEXT = 16

# How many rounds pass before a depth that was slower is tried again. One that lost little waits less.
_FIRST_WAIT, _LONGEST_WAIT = 64, 256
_WAIT_AFTER_A_CHANGE = 8
_LEAST_LOSS, _LOSS_IF_UNMEASURED = 0.05, 0.25
_LARGE_FALL = 0.75  # a depth's cost that falls below this share of what it was is more than noise


def depths_up_to(deepest: int) -> list[int]:
    return [*(depth for depth in _DEPTHS if depth < deepest), deepest]


class AcceptanceRates:
    """For each position of a draft, the chance that it is right if those before it were."""

    def __init__(self, deepest: int) -> None:
        self._trials = [0.0] * deepest
        self._hits = [0.0] * deepest

    def record(self, depth: int, num_accepted: int) -> None:
        for position in range(min(depth, num_accepted + 1)):
            self._trials[position] += 1
            self._hits[position] += position < num_accepted

    def fade(self, factor: float) -> None:
        self._trials = [trials * factor for trials in self._trials]
        self._hits = [hits * factor for hits in self._hits]

    def fade_to(self, num_trials: int) -> None:
        self.fade(num_trials / max(num_trials, self._trials[0]))

    def tokens_by_depth(self) -> list[float]:
        """The tokens that a row can expect from a round, at each depth.

        A position with few trials is taken to be like the one before it.
        """
        tokens, all_right = [1.0], 1.0
        chance, weight = _PRIOR_CHANCE, _PRIOR_TRIALS
        for hits, trials in zip(self._hits, self._trials, strict=True):
            chance, weight = (hits + chance * weight) / (trials + weight), _BORROWED_TRIALS
            all_right *= chance
            tokens.append(tokens[-1] + all_right)
        return tokens


class _Search:
    """The search for the best depth at one batch size."""

    def __init__(self, depths: list[int]) -> None:
        self.costs = RoundCosts(depths[0])
        self.best = self.next = depths[0]
        self._depths = depths
        self._num_rounds = 0
        self._last_tried: Counter[int] = Counter()
        self._waits = dict.fromkeys(depths, _FIRST_WAIT)

    def record(self, depth: int, seconds: float, tokens: list[float]) -> None:
        """Take in a round, and choose the next one's depth. `tokens` is the expected yield of each depth."""
        self._num_rounds += 1
        self._last_tried[self.next] = self._num_rounds
        known_cost = self.costs.measured.get(depth, 0)
        cost = self.costs.record(depth, seconds) if depth in self._depths else None
        if cost and cost < _LARGE_FALL * known_cost:  # then the other costs are stale too
            self._waits = dict.fromkeys(self._depths, _WAIT_AFTER_A_CHANGE)
        speeds = {each: tokens[each] / self.costs.estimate(each) for each in self._within_reach()}
        self.best, *rivals = sorted(speeds, key=speeds.__getitem__, reverse=True)
        is_new = depth not in self.costs.measured
        if cost and depth == self.next and (is_new or tokens[depth] / cost > speeds[self.best]):
            return  # one round could be chance, so the experiment goes on
        self.next = self._due_experiment(rivals, speeds) if self.costs.has_unit else self.best

    def _within_reach(self) -> list[int]:
        """A deep draft can be very slow, so depth grows by no more than doubling the pass's width."""
        measured = self.costs.measured
        if not self.costs.has_unit:
            return list(measured)
        return [
            depth for depth in self._depths if depth <= max(_DEEPEST_FIRST_EXPERIMENT, 2 * max(measured) + 1)
        ]

    def _due_experiment(self, rivals: list[int], speeds: dict[int, float]) -> int:
        """A rival depth that is due for an experiment, or else the best depth.

        The more often a rival has been tried, and the worse it is, the longer it waits.
        """
        place = self._depths.index(self.best)
        neighbours = self._depths[max(0, place - 1) : place + 2]
        candidates = (depth for depth in rivals if depth in neighbours or depth in self.costs.measured)
        for rank, depth in enumerate(candidates, 1):
            wait = self._waits[depth] * rank * self._loss_of_an_experiment(depth, speeds)
            if self._num_rounds - self._last_tried[depth] >= wait:
                self._waits[depth] = min(2 * self._waits[depth], _LONGEST_WAIT)
                return depth
        return self.best

    def _loss_of_an_experiment(self, depth: int, speeds: dict[int, float]) -> float:
        """The time that a round at `depth` wastes, in rounds at the best depth."""
        costs = self.costs
        if depth not in costs.measured:
            return _LOSS_IF_UNMEASURED
        lost = (1 - speeds[depth] / speeds[self.best]) * costs.estimate(depth) / costs.estimate(self.best)
        return max(lost, _LEAST_LOSS)


class DepthController:
    """Chooses among `depths`, which ascend. It outlives requests, and so does what it has learned."""

    def __init__(self, depths: list[int]) -> None:
        self.acceptance = AcceptanceRates(depths[-1])
        self._searches: defaultdict[int, _Search] = defaultdict(lambda: _Search(depths))

    def best_depth(self, batch_size: int) -> int:
        return self._searches[batch_size].best

    def next_depth(self, batch_size: int) -> int:
        """The depth for the next round: the best one, or another as an experiment."""
        return self._searches[batch_size].next

    def record(self, batch_size: int, depth: int, seconds: float) -> float:
        """Returns the tokens that a row can expect of such a round."""
        # Rounds with no draft fade the rates too, so a drafter that was given up on gets another chance.
        self.acceptance.fade(1 - 1 / _MEMORY_IN_ROUNDS)
        tokens = self.acceptance.tokens_by_depth()
        self._searches[batch_size].record(depth, seconds, tokens)
        return tokens[depth]

    def expect_change(self) -> None:
        """Trust past measurements less, because the batch now has other text and other lengths."""
        self.acceptance.fade_to(_TRIALS_KEPT_FOR_NEW_TEXT)
        for search in self._searches.values():
            search.costs.forget_unit()
