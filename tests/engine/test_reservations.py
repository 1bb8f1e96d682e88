"""Reservations, parking and the width of a pass, with no model. A token takes one byte."""

import itertools
from dataclasses import replace

import pytest

from mlxserve.cache.footprint import Footprint, LayerFootprint
from mlxserve.engine.generate.sequence import Status
from mlxserve.engine.generate.step import Abilities
from mlxserve.engine.sizes import ModelSizes
from mlxserve.errors import RequestError
from support.scheduling import BYTE_A_TOKEN, GRAMMAR, Driver, describe, paper_choice, request, serial_reply

HYBRID = Abilities(needs_snapshots=True)


def driver_with(room, abilities=None, sizes=BYTE_A_TOKEN, **options):
    driver = Driver(abilities, **options)
    driver.capacity, driver.model.sizes = room * 16 // 15, sizes
    return driver


def never_stops(tokens, allowed):
    allowed = allowed.copy()
    allowed[0] = False
    return paper_choice(tokens, allowed)


@pytest.mark.parametrize("abilities", [Abilities(), HYBRID, Abilities(batches=False, rollback="none")])
@pytest.mark.parametrize("fields", [{}, {"grammar": GRAMMAR}, {"budget": 700, "keeps_reasoning": False}])
def test_the_youngest_is_parked_and_resumes_with_nothing_computed_twice(abilities, fields):
    driver = driver_with(14_500, abilities, choose=never_stops)
    driver.add(*(request(name, 3000, 1500, **fields) for name in "ab")).finish()
    assert driver.parked == ["b"]
    for name in "ab":
        end = driver.end_of(name)
        assert end.tokens == serial_reply(driver.requests[name], never_stops) and len(end.tokens) == 1500
        assert end.timings["forward_tokens"] <= 4500 + 2 and end.usage.cached_tokens == 0


def test_without_a_cache_a_parked_request_is_computed_again():
    driver = driver_with(14_500, choose=never_stops, cache_size=0)
    driver.add(*(request(name, 3000, 1500) for name in "ab")).finish()
    assert driver.parked == ["b"] and driver.end_of("b").timings["forward_tokens"] > 7500
    assert driver.end_of("b").tokens == serial_reply(driver.requests["b"], never_stops)


def test_a_parked_request_goes_before_those_that_came_later():
    driver = driver_with(14_500).add(*(request(name, 3000, 1500) for name in "ab"))
    driver.until(lambda: "b" in driver.scheduler.waiting and driver.parked)
    steps = driver.add(request("c", 3)).finish()
    assert [step for step in steps if "restore" in step] == ["restore b c"]


def test_the_youngest_waits_for_room_rather_than_take_an_older_ones():
    driver = driver_with(11_000).add(request("old", 4000, 280), request("young", 3000, 2000))
    driver.until(lambda: (young := driver.scheduler.find("young")).needs_room or young.reserved > 3288)
    driver.finish()
    assert not driver.parked and len(driver.end_of("young").tokens) == 2000


def test_a_reply_is_limited_to_what_fits_alone_and_still_answers():
    driver = driver_with(3000).add(request("a", 1000, 30_000, budget=20_000))
    driver.finish()
    end = driver.end_of("a")
    assert (end.reason, end.thinking.ended_by, end.usage.total_tokens) == ("length", "reserve", 1500)
    assert end.message.content


def test_only_a_prompt_that_leaves_no_room_for_a_reply_is_refused():
    driver = driver_with(3000).add(request("short reply", 2990, 10), request("fits", 2900, 500))
    assert driver.requests["fits"].max_tokens == 100
    with pytest.raises(RequestError, match="prompt is too long for this machine's memory: 2990 tokens"):
        driver.add(request("long reply", 2990, 500))


def test_snapshots_are_given_up_before_a_request_is_refused():
    state = Footprint((LayerFootprint(fixed_bytes=1000),))
    sizes = ModelSizes(context=Footprint((*BYTE_A_TOKEN.context.layers, *state.layers)), snapshot=state)
    for room, kept in [(5500, (40, 90)), (4500, (90,)), (3500, ())]:
        driver = driver_with(room, HYBRID, sizes).add(request("a", 100, snapshot_points=(40, 90)))
        assert driver.requests["a"].snapshot_points == kept


@pytest.mark.parametrize(
    ("is_fused", "widths"),
    [(False, [64, 1024, 512, 256, 128, 64]), (True, [64, 2048])],
    ids=["unfused", "fused"],
)
def test_the_chunk_shrinks_as_the_context_grows(is_fused, widths):
    sizes = replace(BYTE_A_TOKEN, score_bytes=1, fuses_attention=is_fused)
    driver = driver_with(1_500_000, sizes=sizes).add(request("a", 16_000))
    driver.finish()
    chunks = [step.chunks[0].width for step in driver.steps if step.is_prefill][:-1]
    assert [width for width, _ in itertools.groupby(chunks)] == widths


def test_a_forced_tail_and_a_draft_are_no_wider_than_fits():
    driver = driver_with(2400, sizes=replace(BYTE_A_TOKEN, logit_bytes=100), speculate="lookup")
    driver.paper.choose = lambda tokens, _allowed: ord("a") + len(tokens) % 26
    driver.add(request("a", 30, 250, budget=1, message="Enough. " * 12)).finish()
    sampled = [step.chunks[0] for step in driver.steps if step.chunks and not step.is_prefill]
    assert 8 <= max(chunk.width for chunk in sampled) <= 13 and any(chunk.draft for chunk in sampled)


def test_streams_go_on_while_a_request_is_restored_but_its_leader_rests():
    driver = Driver().add(request("stream", 3, 99), leader := request("leader", 60, 99))
    driver.until(lambda: driver.events["leader"][1:])
    driver.restores_at_once = False
    assert describe(driver.add(request("new", [*leader.prompt, 1])).step()) == "store leader:59; restore new"
    assert all("leader" not in describe(driver.step()) for _ in range(5))
    assert driver.scheduler.find("new").status is Status.RESTORING
    driver.scheduler.cancel(driver.scheduler.find("new"))
    driver.finish()
    assert driver.end_of("leader").reason == "length" and not driver.paper.states
