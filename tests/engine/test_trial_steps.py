"""The steps of a trial answer, with no model. `scheduling.describe` explains the notation."""

import pytest

from mlxserve.cache.footprint import Footprint, LayerFootprint
from mlxserve.engine.generate.sequence import Status
from mlxserve.engine.generate.step import Abilities
from mlxserve.engine.reservations import reserved_bytes
from mlxserve.engine.sizes import ModelSizes
from support.scheduling import STOP, Driver, describe, request


def lines(tokens, allowed):
    if ord("]") in tokens[-6:]:
        return STOP if allowed[STOP] else ord("y")
    return ord("\n" if len(tokens) % 50 == 0 else "x")


def pondering(logprob=0.0, abilities=None, **settings):
    """A driver whose request "a" has just begun its first trial."""
    driver = Driver(abilities, choose=lines, **settings)
    driver.paper.answer = lambda tokens: (ord("4" if tokens[-1] == ord("{") else "}"), logprob)
    driver.add(request("a", 5, 800, budget=700, when_sure=True))
    driver.until(lambda: driver.scheduler.find("a").is_in_trial)
    return driver, driver.scheduler.find("a")


def steps_of_the_trial(driver, sequence):
    first = len(driver.steps)
    driver.until(lambda: not (sequence.is_in_trial or sequence.must_rewind))
    return list(map(describe, driver.steps[first:]))


def test_a_trial_is_a_detour_before_the_token_that_pauses():
    driver, sequence = pondering(logprob=-1)
    thought = sequence.tokens[: sequence.mark]
    steps = steps_of_the_trial(driver, sequence)
    assert steps[0] == "rollback a:1; mark a; decode a:8"
    assert steps[-2:] == ["draw a; decode a:?", "rewind a; decode a:1"]
    assert driver.paper.states["a"] == sequence.tokens == [*thought, ord("\n")]


@pytest.mark.parametrize(("abilities", "others"), [(Abilities(), 20), (Abilities(ragged=False), 1)])
def test_a_trial_shares_every_pass_and_pads_no_large_batch(abilities, others):
    driver = Driver(abilities, choose=lines, max_concurrency=32)
    driver.add(*(request(str(number), 5, 400) for number in range(others)))
    driver.add(request("a", 5, 400, budget=300, when_sure=True))
    driver.until(lambda: driver.scheduler.find("a").is_in_trial)
    first = len(driver.steps)
    steps_of_the_trial(driver, driver.scheduler.find("a"))
    passes = [[chunk.width for chunk in step.chunks] for step in driver.steps[first:-1]]
    assert passes and all(widths == [1] * (others + 1) for widths in passes)


def test_a_sequence_that_must_park_finishes_its_trial_first():
    driver, sequence = pondering(logprob=-1)
    length = sequence.mark
    driver.scheduler.park(sequence)
    assert steps_of_the_trial(driver, sequence)[-1] == f"rewind a; store a:{length}; free a"
    assert sequence.status is Status.WAITING


def test_answer_now_does_not_wait_for_a_trial():
    driver, sequence = pondering()
    driver.step()
    driver.scheduler.end_thinking(sequence, "client")
    assert describe(driver.step()) == "rewind a; decode a:3"
    driver.finish()
    assert driver.end_of("a").thinking.ended_by == "client"


def test_a_reply_that_is_cancelled_in_a_trial_stores_none_of_it():
    driver, sequence = pondering()
    length = sequence.mark
    driver.step()
    driver.scheduler.cancel(sequence)
    assert driver.finish() == [f"rewind a; store a:{length}; free a"]
    assert driver.end_of("a").timings["trial_tokens"] == 8


def test_the_mark_has_its_memory_reserved():
    state = Footprint((LayerFootprint(fixed_bytes=1000),))
    driver = Driver().add(request("a", 5, budget=1), request("b", 5, budget=1, when_sure=True))
    plain, marked = (
        reserved_bytes(ModelSizes(context=state, snapshot=state), driver.scheduler, {sequence: 9})
        for sequence in driver.scheduler.waiting.values()
    )
    assert marked - plain == 1000


def test_a_follower_waits_until_its_leader_is_back_from_a_trial():
    driver = Driver(choose=lines).add(first := request("a", 100, 800, budget=700, when_sure=True))
    driver.until(lambda: driver.paper.marks)
    driver.add(request("b", [*first.prompt, 40]))
    driver.until(lambda: driver.steps[-1].restores)
    assert describe(driver.steps[-1]) == "rewind a; store a:99; restore b"
