"""Which model's request gets memory next, as tables. No model runs."""

from dataclasses import replace

import pytest

from mlxserve.cache.grouping import SPARE_SLOTS
from mlxserve.config.settings import Settings
from mlxserve.engine.generate.sequence import Status
from mlxserve.engine.generate.step import Abilities
from mlxserve.engine.memory import Ledger
from mlxserve.engine.reservations import room_beside
from mlxserve.engine.residents import Residency
from support.scheduling import BYTE_A_TOKEN, output_for, paper_resident, request

CAPACITY = 100_000
LOADED, LOADING, ON_DISK = Residency.LOADED, Residency.LOADING, Residency.ON_DISK


def model(name, residency, weights=10_000, running=None, waiting=None, growing=None, finished=None):
    """A token takes one byte. Each group has its prompt lengths by order of arrival."""
    sizes = replace(BYTE_A_TOKEN, weight_bytes=weights)
    resident = paper_resident(name, sizes, Settings(max_concurrency=2, cache_size=0), residency)
    scheduler = resident.scheduler
    for group in (running, waiting, growing, finished):
        for arrival, length in (group or {}).items():
            asked = request(f"{name}{arrival}", length, max_tokens=200 if group is growing else 0)
            sequence = scheduler.add(asked, output_for(asked), arrival)
            if group is not waiting:
                scheduler.admit(sequence)
                sequence.status = Status.FINISHED if group is finished else Status.RUNNING
                sequence.reserved = length
    return resident


def next_action(models, cached=0):
    return Ledger(models, [], CAPACITY, cached).next_action()


CASES = {
    "the earliest of all queues goes first": (
        [model("a", LOADED, waiting={2: 9}), model("b", LOADED, waiting={1: 9})],
        "admit b",
    ),
    "a full model holds up no other": (
        [model("a", LOADED, running={-1: 9, 0: 9}, waiting={1: 9}), model("b", LOADED, waiting={2: 9})],
        "admit b",
    ),
    "nor does one that is loading": (
        [model("a", LOADING, waiting={1: 9}), model("b", LOADED, waiting={2: 9})],
        "admit b",
    ),
    "a small model joins a busy one": (
        [model("a", LOADED, running={0: 9}), model("b", ON_DISK, waiting={1: 9})],
        "load b",
    ),
    "a large one takes the place of the least recently used": (
        [model("a", LOADED), model("b", LOADED), model("c", ON_DISK, 60_000, waiting={1: 9})],
        "unload a",
    ),
    "but never of one that is at work": (
        [model("a", LOADED, running={0: 9}), model("b", LOADED), model("c", ON_DISK, 60_000, waiting={1: 9})],
        "unload b",
    ),
    "weights do not take what running requests need": (
        [model("a", LOADED, running={0: 80_000}), model("b", ON_DISK, waiting={1: 9})],
        None,
    ),
    "alone, a model may take most of the memory": ([model("a", ON_DISK, 95_000, waiting={1: 9})], "load a"),
    "one that waits for memory is not overtaken": (
        [model("a", LOADED, running={0: 9}, waiting={2: 9}), model("b", ON_DISK, 65_000, waiting={1: 9})],
        None,
    ),
    "a long prompt unloads an idle model": (
        [model("a", LOADED), model("b", LOADED, waiting={1: 80_000})],
        "unload a",
    ),
    "and otherwise waits for the others": (
        [model("a", LOADED, running={0: 50_000}, waiting={1: 50_000})],
        None,
    ),
    "short chats cost little beside a long one": (
        [model("a", LOADED, running={0: 83_000}, waiting={1: 50})],
        "admit a",
    ),
    "a reply that grows goes before any queue": (
        [model("a", LOADED, waiting={1: 9}), model("b", LOADED, growing={2: 9})],
        "extend b",
    ),
    "it unloads an idle model before it parks anyone": (
        [model("a", LOADED), model("b", LOADED, growing={1: 40_000}, running={2: 35_000})],
        "unload a",
    ),
    "and then parks the youngest, of whatever model": (
        [model("a", LOADED, running={3: 5000}), model("b", LOADED, growing={1: 40_000}, running={2: 30_000})],
        "park a",
    ),
    "but never an older one": ([model("a", LOADED, growing={2: 40_000}, running={1: 44_300})], None),
    "nor anyone while memory is about to be freed": (
        [
            model("a", LOADED, finished={3: 5000}),
            model("b", LOADED, growing={1: 40_000}, running={2: 30_000}),
        ],
        None,
    ),
}


@pytest.mark.parametrize(("models", "expected"), CASES.values(), ids=CASES)
def test_the_next_action(models, expected):
    action = next_action(models)
    assert (action and f"{action.kind} {(action.victim or action.claim.model).model.name}") == expected


@pytest.mark.parametrize("claim", [{"waiting": {1: 50_200}}, {"growing": {1: 50_000}}])
def test_the_cache_gives_way_first_and_no_further_than_it_must(claim):
    models, left = [model("idle", LOADED), model("a", LOADED, **claim)], 75_000 - 50_200
    assert next_action(models, cached=left).kind in ("admit", "extend")
    assert next_action(models, cached=left + 1).kind == "evict"


@pytest.mark.parametrize(
    ("abilities", "needed"),
    [
        (Abilities(), 9000 + 2 * (306 + SPARE_SLOTS)),
        (Abilities(grouped=False), 4 * (9000 + SPARE_SLOTS)),
        (Abilities(batches=False), 9050),
    ],
)
def test_padding_is_counted_only_where_there_is_some(abilities, needed):
    pooled = model("a", LOADED, running={0: 9000, 1: 50})
    pooled.scheduler.abilities = abilities
    assert Ledger([pooled], [], CAPACITY).unreserved_bytes() == room_beside(CAPACITY, 10_000) - needed
