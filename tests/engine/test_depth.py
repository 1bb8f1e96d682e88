"""The drafter's depth, as the real scheduler chooses it on simulated machines. Time is in plain passes."""

import random
import string
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

from mlxserve.engine.step import Abilities
from scheduling import GRAMMAR, Driver, request

PROMPT_LENGTH = 4
WRONG = ord("!")
SUBMIT, COMPILE = 0.08, 3.0
"""The host's time to build a pass, and what the first pass of each shape takes besides."""

CURVES = {
    # A 4-bit product on an M4 Pro, by its rows. Past the last measured point it grows in proportion.
    "m4": cache(lambda n: np.interp(n, [1, 2, 3, 4, 5, 8, 10, 100], [1, 1, 1.13, 1.43, 1.75, 2.84, 4.5, 45])),
    "flat": lambda n: 1,
    "gentle": lambda n: 0.94 + 0.06 * n,
    "linear": lambda n: n,
    "cliff": lambda n: 1 if n <= 8 else n / 2,
    # Each position picks 8 of 128 experts, and most of the time goes on reading them.
    "experts": lambda n: 0.25 + 0.75 * 16 * (1 - (15 / 16) ** n),
}
DRAFTERS = {
    "serial": (6, lambda depth: 0.08 * depth),
    "costly": (8, lambda depth: 0.6 * depth),
    "block": (15, lambda depth: 0.25),
    "costly block": (7, lambda depth: 1.2),
}


@dataclass(frozen=True)
class Machine:
    curve: str = "m4"
    drafter: str = "serial"
    scale: float = 1

    @property
    def abilities(self):
        deepest = DRAFTERS[self.drafter][0]
        return Abilities(
            streams_experts=self.curve == "experts", max_draft_depth=deepest, drafts_from_hidden=True
        )

    def pass_time(self, rows, width, depth):
        drafting = DRAFTERS[self.drafter][1](depth) if depth else 0
        return self.scale * (float(CURVES[self.curve](rows * width)) + drafting)


@cache
def text(seed, row):
    """Random letters, in which lookup finds a few short matches that lead nowhere."""
    return random.Random(f"{seed} {row}").choices(string.ascii_letters.encode(), k=9000)


@cache
def luck(seed, row):
    """A position is drafted rightly if this is under the chance, so every policy meets the same luck."""
    return np.random.default_rng([seed, row]).random(9000).tolist()


class Simulation:
    """A pass runs in the background once it is submitted, and the step that draws from it waits for it."""

    def __init__(self, machine, seed=0, noise=0.05, abilities=None, **settings):
        self.machine, self.seed, self.noise = machine, seed, noise
        settings = {"speculate": "auto", "cache_size": 0, **settings}
        self.driver = Driver(abilities or machine.abilities, choose=self._choose, **settings)
        self.driver.cost, self.driver.paper.guess = self._cost, self._guess
        self.texts, self.chances = [], []
        self.now = self._busy_until = 0.0
        self._compiled, self._random = set(), random.Random(seed)

    def add(self, chance, num_tokens, letters=None, **fields):
        row = len(self.texts)
        self.texts.append(letters or text(self.seed, row))
        self.chances.append(chance)
        self.driver.add(request(str(row), [row + 1] * PROMPT_LENGTH, num_tokens, **fields))
        return self.driver.scheduler.find(str(row))

    def speed(self, chances, num_tokens):
        """Of new requests, until the first of them ends."""
        began, sequences = self.now, [self.add(chance, num_tokens) for chance in chances]
        self.driver.until(lambda: any(each.output.finish_reason for each in sequences))
        speed = sum(each.output.num_tokens for each in sequences) / (self.now - began)
        for sequence in sequences:
            if not sequence.output.finish_reason:
                self.driver.scheduler.cancel(sequence)
        self.driver.finish()
        return speed

    def depths(self, sequence, num_tokens):
        """How many passes asked the drafter for each depth, while it wrote that many more."""
        first, end = len(self.driver.steps), sequence.output.num_tokens + num_tokens
        self.driver.until(lambda: sequence.output.num_tokens >= end)
        passes = [step.chunks for step in self.driver.steps[first:] if step.chunks]
        return Counter(max(chunk.draft_depth for chunk in chunks) for chunks in passes)

    def _choose(self, tokens, allowed):
        token = self.texts[tokens[0] - 1][len(tokens)]
        return token if allowed[token] else ord("a")

    def _guess(self, name, tokens):
        row, position = int(name), len(tokens)
        if self.chances[row] is None:
            return None
        return self.texts[row][position] if luck(self.seed, row)[position] < self.chances[row] else WRONG

    def _cost(self, step):
        """The clock is exact, and the scheduler's reading of it is not."""
        began, drawn_at = self.now, self._busy_until if step.draws else 0
        if step.chunks:
            shape = len(step.chunks), max(chunk.width for chunk in step.chunks)
            self.now += SUBMIT + COMPILE * (shape not in self._compiled)
            self._compiled.add(shape)
            seconds = self.machine.pass_time(*shape, max(chunk.draft_depth for chunk in step.chunks))
            self._busy_until = max(self.now, self._busy_until) + seconds
            if step.is_prefill or self.driver.scheduler.abilities.streams_experts:
                self.now = self._busy_until
        self.now = max(self.now, drawn_at)
        stall = 4 if self._random.random() < 0.02 else 1
        return (self.now - began) * self._random.lognormvariate(0, self.noise) * stall


def fixed_speed(machine, depth, chances, num_tokens, seed, first_row=0):
    """What `Simulation.speed` gives at a fixed depth, worked out directly, which is far quicker."""
    rows, made = len(chances), [1] * len(chances)
    is_cold = not first_row
    now = SUBMIT + machine.pass_time(rows, PROMPT_LENGTH, 0) + 2 * COMPILE * is_cold
    runs_ahead = not (depth or machine.abilities.streams_experts)
    a_round = machine.pass_time(rows, 1 + depth, depth) + (0 if runs_ahead else SUBMIT)
    while max(made) < num_tokens:
        now += a_round
        for row, chance in enumerate(chances):
            ahead = luck(seed, first_row + row)[(start := PROMPT_LENGTH + made[row]) : start + depth]
            num_right = next((at for at, each in enumerate(ahead) if each >= chance), depth)
            made[row] = min(num_tokens, made[row] + 1 + num_right)
    return sum(made) / now


def fixed_speeds(machine, *run):
    return [fixed_speed(machine, depth, *run) for depth in range(machine.abilities.max_draft_depth + 1)]


def most_used(depths):
    return depths.most_common(1)[0][0]


@pytest.mark.parametrize(("curve", "depth"), [("m4", 0), ("m4", 3), ("experts", 0), ("experts", 2)])
def test_the_fixed_speeds_are_those_of_the_scheduler(curve, depth):
    machine, settings = Machine(curve), {"speculate": "model", "draft_tokens": depth}
    simulation = Simulation(machine, **(settings if depth else {"speculate": "off"}))
    expected = fixed_speed(machine, depth, [0.6], 500, 0)
    assert simulation.speed([0.6], 500) == pytest.approx(expected, rel=0.015)


@pytest.mark.parametrize(
    ("curve", "drafter", "chances"),
    [
        ("m4", "serial", [0.3]),
        ("m4", "serial", [0.8]),
        ("m4", "block", [0.9]),
        ("m4", "costly", [0.6]),
        ("m4", "serial", [0.8] * 4),
        ("flat", "block", [0.6]),
        ("flat", "costly block", [0.8]),  # a shallow draft loses, and a deep one wins
        ("linear", "serial", [0.9]),
        ("experts", "block", [0.6]),
        ("gentle", "serial", [0.9, 0.9, 0.9, 0]),
    ],
)
def test_from_a_cold_start_auto_is_near_the_best_depth_and_never_much_slower(curve, drafter, chances):
    machine = Machine(curve, drafter)
    speed, fixed = Simulation(machine).speed(chances, 2000), fixed_speeds(machine, chances, 2000, 0)
    assert speed >= 0.95 * max(fixed) and speed >= 0.97 * fixed[0]


def test_even_where_drafts_lose_a_first_short_reply_tries_some():
    simulation = Simulation(Machine("linear"))
    sequence = simulation.add(0.9, 129)
    simulation.driver.finish()
    assert 0 < sequence.stats.accepted <= sequence.stats.drafted < 60


def test_what_was_learned_serves_later_requests_though_their_contexts_cost_more():
    simulation, later = Simulation(Machine()), Counter()
    cold = simulation.depths(simulation.add(0.8, 600), 12)
    simulation.driver.finish()
    for scale in [3, 1, 2, 5]:
        simulation.machine = Machine(scale=scale)
        sequence = simulation.add(0.8, 60)
        simulation.depths(sequence, 1)
        later += simulation.depths(sequence, 12)
        simulation.driver.finish()
    assert most_used(cold) == 0
    assert later[2] + later[3] + later[4] >= 0.8 * later.total()


def test_each_batch_size_has_its_own_depth():
    simulation = Simulation(Machine())
    first = simulation.add(0.6, 900)
    assert most_used(simulation.depths(first, 200)) >= 1
    others = [simulation.add(0.6, 150) for _ in range(3)]
    assert most_used(simulation.depths(others[0], 120)) == 0
    simulation.driver.until(lambda: all(each.output.finish_reason for each in others))
    assert most_used(simulation.depths(first, 20)) >= 1


def test_it_follows_the_text_down_and_up():
    simulation = Simulation(Machine("gentle", "costly block"))
    sequence = simulation.add(0.9, 5000)
    assert most_used(simulation.depths(sequence, 400)) >= 5
    for chance, num_tokens, expected in [(0.2, 400, {0}), (0.9, 1000, {5, 7})]:
        simulation.chances[0] = chance
        simulation.depths(sequence, num_tokens)
        assert most_used(simulation.depths(sequence, 100)) in expected


def test_it_follows_the_cost_down_and_up():
    simulation = Simulation(Machine("flat"))
    sequence = simulation.add(0.8, 5000)
    assert most_used(simulation.depths(sequence, 300)) >= 4
    for curve, num_tokens, expected in [("linear", 300, {0}), ("flat", 1000, {4, 5, 6})]:
        simulation.machine = Machine(curve, scale=2)
        simulation.depths(sequence, num_tokens)
        assert most_used(simulation.depths(sequence, 100)) in expected


@pytest.mark.parametrize("chance", [0, None], ids=["always wrong", "failing"])
def test_a_request_that_the_drafter_cannot_help_is_not_held_against_the_next(chance):
    simulation = Simulation(Machine())
    depths = simulation.depths(simulation.add(chance, 400), 400)
    assert depths[0] > 0.8 * depths.total()
    simulation.driver.finish()
    best = max(fixed_speeds(simulation.machine, [0.8], 600, 0, 1))
    assert simulation.speed([0.8], 600) > 0.85 * best


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"speculate": "model"}, 1), ({"speculate": "model", "draft_tokens": 9}, 9), ({"draft_tokens": 2}, 2)],
)
def test_flags_keep_the_drafter_on_where_it_loses(settings, expected):
    simulation = Simulation(Machine("linear"), **settings)
    sequence = simulation.add(0.3, 300)
    simulation.depths(sequence, 1)
    depths = simulation.depths(sequence, 150)
    assert most_used(depths) == expected and not depths[0]
    assert len(depths) == 1 or "draft_tokens" not in settings


@pytest.mark.parametrize(
    ("settings", "has_drafter", "grammar", "longest"),
    [
        ({}, True, None, 32),
        ({"draft_tokens": 5}, True, None, 5),
        ({"speculate": "model"}, True, None, 0),
        ({"speculate": "model"}, True, GRAMMAR, 32),
        ({"speculate": "model"}, False, None, 32),
    ],
)
def test_lookup_takes_over_in_a_passage_that_repeats(settings, has_drafter, grammar, longest):
    machine = Machine("flat")
    simulation = Simulation(machine, abilities=machine.abilities if has_drafter else Abilities(), **settings)
    simulation.add(0.6, 300, text(0, 0)[:60] * 6, grammar=grammar)
    simulation.driver.finish()
    chunks = [chunk for step in simulation.driver.steps for chunk in step.chunks]
    assert max(len(chunk.draft) for chunk in chunks) == longest
    assert any(chunk.draft_depth for chunk in chunks) == (has_drafter and not grammar)


def test_short_matches_are_left_to_the_drafter():
    simulation = Simulation(Machine("flat"))
    sequence = simulation.add(0.8, 300, random.Random(0).choices(b"abcd", k=400))
    simulation.depths(sequence, 20)
    first = len(simulation.driver.steps)
    simulation.driver.finish()
    assert not any(chunk.draft for step in simulation.driver.steps[first:] for chunk in step.chunks)
    assert sequence.stats.accepted > 150


def test_lookup_gives_way_to_a_drafter_that_is_faster():
    """Its drafts are all right and beat plain passes, but the drafter's cost less for each token."""
    simulation = Simulation(Machine("cliff"))
    simulation.depths(simulation.add(0.9, 1000, text(0, 0)[:60] * 17), 500)
    assert any(chunk.draft for step in simulation.driver.steps for chunk in step.chunks)
    widest = [step for step in simulation.driver.finish() if "+32" in step]
    assert len(widest) <= 2  # one for each of its longest pauses


def test_a_drafter_of_hidden_states_waits_one_pass_after_a_whole_pass_is_undone():
    abilities = replace(Machine().abilities, rollback="pass")
    simulation = Simulation(Machine(), abilities=abilities, speculate="model", draft_tokens=2)
    simulation.add(0, 9)
    passes = [step.split()[-1] for step in simulation.driver.finish() if "decode" in step]
    assert passes[:5] == ["0:4", "0:1+2", "0:2", "0:1+2", "0:2"]
