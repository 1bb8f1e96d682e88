"""The drafter's depth, as the scheduler chooses it on simulated machines."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from mlxserve.engine.generate.step import Abilities
from support.scheduling import GRAMMAR
from support.simulated import Machine, Simulation, fixed_speed, fixed_speeds, text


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


@pytest.mark.parametrize(("speculate", "drafts"), [("auto", False), ("model", True)])
def test_auto_leaves_a_drafter_alone_whose_every_miss_would_cost_a_pass(speculate, drafts):
    abilities = replace(Machine().abilities, rollback="pass")
    simulation = Simulation(Machine(), abilities=abilities, speculate=speculate)
    assert any(simulation.depths(simulation.add(0.6, 200), 150)) == drafts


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
        ({}, True, None, 31),
        ({"draft_tokens": 5}, True, None, 5),
        ({"speculate": "model"}, True, None, 0),
        ({"speculate": "model"}, True, GRAMMAR, 0),
        ({"speculate": "model"}, False, None, 31),
    ],
)
def test_lookup_takes_over_in_a_passage_that_repeats(settings, has_drafter, grammar, longest):
    machine = Machine("flat")
    simulation = Simulation(machine, abilities=machine.abilities if has_drafter else Abilities(), **settings)
    simulation.add(0.6, 300, text(0, 0)[:60] * 6, grammar=grammar)
    simulation.driver.finish()
    chunks = [chunk for step in simulation.driver.steps for chunk in step.chunks]
    assert max(len(chunk.draft) for chunk in chunks) == longest
    assert any(chunk.draft_depth for chunk in chunks) == has_drafter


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


def phrases(row):
    """Text that reuses its phrases, as a thought does. Lookup finds long matches that soon end."""
    draw = random.Random(row)
    pool = [draw.choices(text(0, 0), k=draw.choice([2, 4, 8, 16])) for _ in range(30)]
    return [token for phrase in draw.choices(pool, k=200) for token in phrase]


def lookups_speedup(curve, texts):
    def seconds(mode):
        simulation = Simulation(Machine(curve), abilities=Abilities(), speculate=mode, max_concurrency=16)
        for letters in texts:
            simulation.add(0, 600, letters)
        simulation.driver.finish()
        return simulation.now

    return seconds("off") / seconds("auto")


@pytest.mark.parametrize(("curve", "rows"), [("m4", 2), ("m4", 4), ("linear", 4), ("linear", 16)])
def test_lookup_costs_a_batch_little_where_it_cannot_pay(curve, rows):
    assert lookups_speedup(curve, list(map(phrases, range(rows)))) > 0.85


def test_lookup_pays_in_a_batch_that_copies():
    assert lookups_speedup("gentle", [text(0, row)[:50] * 13 for row in range(4)]) > 1.5


def test_lookup_pauses_after_a_large_loss_and_comes_back():
    simulation = Simulation(Machine("linear"), noise=0, abilities=Abilities())
    simulation.add(0, 600, text(0, 0)[:50] * 2 + text(0, 1)[:20] * 30)
    simulation.driver.finish()
    marks = "".join("+" if step.chunks[0].draft else "." for step in simulation.driver.steps if step.chunks)
    assert re.search(r"\+\.{60,90}\+", marks), marks
