"""Seeded streams of commands. The driver asserts the invariants after each step."""

import random
from dataclasses import replace

import pytest

from mlxserve.core.events import Failed
from mlxserve.engine.generate.step import Abilities
from support.harness import trial_size
from support.scheduling import GRAMMAR, PONDER, Driver, paper_choice, request, serial_reply

MOVES = {"add": 8, "cancel": 1, "hurry": 1, "park": 2, "grammar": 30, "restore": 40, "break": 1, "step": 100}


def random_request(name, chance):
    common = request(chance.choice("xy"), 90).prompt[: chance.choice([0, 10, 40, 90])]
    prompt = [*common, *chance.choices(b"abcde", k=chance.choice([1, 2, 9, 30, 200]))]
    if chance.random() < 0.25:
        return request(name, [PONDER, *prompt], chance.choice([330, 500]), budget=450, when_sure=True)
    return request(
        name,
        prompt,
        chance.choice([0, 1, 2, 30, 60, 300, 900]),
        budget=chance.choice([None, 0, 1, 7, 20]),
        message=chance.choice(["", "Enough.", "Enough. " * 12]),
        grammar=chance.choice([None, None, GRAMMAR]),
        stops=chance.choice([(), ("cdd",)]),
        snapshot_points=tuple(chance.sample(range(1, len(prompt)), min(2, len(prompt) - 1))),
        keeps_reasoning=chance.random() < 0.7,
    )


def play(seed):
    """Returns the driver, and the requests that nothing interfered with."""
    chance = random.Random(seed)
    batches = chance.random() < 0.8
    abilities = Abilities(
        batches=batches,
        ragged=batches and chance.random() < 0.8,
        rollback=chance.choice(["token", "token", "pass", "none"]),
        streams_experts=chance.random() < 0.2,
        needs_snapshots=chance.random() < 0.5,
        max_draft_depth=chance.choice([0, 6, 15]),
        drafts_from_hidden=chance.random() < 0.5,
    )
    driver = Driver(
        abilities,
        choose=paper_choice,
        speculate=chance.choice(["off", "lookup", "lookup", "auto", "auto", "model"]),
        draft_tokens=chance.choice([None, None, None, 3, 32]),
        max_concurrency=chance.randint(1, 6),
        prefill_size=chance.choice([7, 64, 2048]),
        cache_size=chance.choice([None, None, 0]),
    )
    driver.cost = lambda _step: chance.choice([0.001, 0.01, 2])
    driver.answers_grammars = driver.restores_at_once = False
    driver.capacity = chance.choice([700, 1500, 2500, 10**6])
    driver.model.sizes = replace(driver.model.sizes, activation_bytes=chance.choice([0, 4]))
    scheduler, untouched = driver.scheduler, {}
    for number in range(300):
        for _ in range(400 * (number % 100 == 50)):  # on to where thoughts are long enough for trials
            if any(sequence.output.trial for sequence in scheduler.running.values()) or not driver.step():
                break
        live = [sequence for name in driver.events if (sequence := scheduler.find(name))]
        [move] = chance.choices(list(MOVES), MOVES.values())
        if move == "add":
            driver.add(random_request(str(number), chance))
            untouched[str(number)] = driver.requests[str(number)]
        elif move == "park" and (admitted := [one for one in live if one.id in scheduler.running]):
            scheduler.park(chance.choice(admitted))
        elif move == "restore":
            driver.finish_restores()
        elif move == "cancel" and live:
            scheduler.cancel(sequence := chance.choice(live))
            untouched.pop(sequence.id, None)
        elif move == "hurry" and live:
            scheduler.end_thinking(sequence := chance.choice(live), "client")
            untouched.pop(sequence.id, None)
        elif move == "grammar" and driver.queries:
            driver.answer_grammar(chance.choice(list(driver.queries)))
        else:
            driver.step(RuntimeError("injected") if move == "break" else None)
    driver.answers_grammars = driver.restores_at_once = True
    driver.finish_restores()
    driver.finish()
    return driver, untouched


@pytest.mark.parametrize("tenth", range(10))
def test_every_reply_is_the_serial_loops_and_nothing_is_left_behind(tenth):
    compared = trials = 0
    for seed in range(tenth, trial_size(100, 3000), 10):
        driver, untouched = play(seed)
        assert not (driver.scheduler.waiting or driver.scheduler.running or driver.paper.states), seed
        trials += sum(len(step.rewinds) for step in driver.steps)
        assert all(map(driver.end_of, driver.events)), seed
        for name, asked in untouched.items():
            if isinstance(end := driver.end_of(name), Failed):
                assert "injected" in str(end.error), seed
            else:
                assert end.tokens == serial_reply(asked, paper_choice), (seed, name)
                compared += 1
    assert compared > 50 and trials > 5


@pytest.mark.parametrize("seed", range(5))
def test_the_same_commands_give_the_same_steps(seed):
    first, second = play(seed)[0].steps, play(seed)[0].steps
    assert first == second and len(first) > 100
