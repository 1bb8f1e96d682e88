"""The real scheduler on simulated machines and drafters. Time is in plain passes."""

import random
import string
from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np

from mlxserve.engine.generate.step import Abilities
from support.scheduling import Driver, request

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
