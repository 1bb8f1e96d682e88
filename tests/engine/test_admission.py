"""Which model's request gets memory next, as tables. No model runs."""

import pytest

from mlxserve.cache.footprint import Footprint, LayerFootprint
from mlxserve.config.settings import Settings
from mlxserve.engine.admission import PooledModel, Residency, check_fit, next_action, spare_bytes
from mlxserve.engine.device import ModelSizes
from mlxserve.engine.scheduler import Scheduler
from mlxserve.engine.step import Abilities
from mlxserve.errors import RequestError
from scheduling import output_for, request

CAPACITY = 100_000
LOADED, LOADING, ON_DISK = Residency.LOADED, Residency.LOADING, Residency.ON_DISK


def model(name, residency, weights=10_000, running=(), waiting=None):
    """A token takes one byte. `running` has prompt lengths, and `waiting` has them by order of arrival."""
    scheduler = Scheduler(Settings(max_concurrency=2, cache_size=0))
    for arrival, length in [
        *((-1 - n, length) for n, length in enumerate(running)),
        *(waiting or {}).items(),
    ]:
        asked = request(f"{name}{arrival}", length, max_tokens=0)
        sequence = scheduler.add(asked, output_for(asked), arrival)
        if arrival < 0:
            scheduler.admit(sequence)
    return PooledModel(name, ModelSizes(weights, Footprint((LayerFootprint(0, 1),)), 0), scheduler, residency)


CASES = {
    "the earliest of all queues goes first": (
        [model("a", LOADED, waiting={2: 9}), model("b", LOADED, waiting={1: 9})],
        "admit b",
    ),
    "a full model holds up no other": (
        [model("a", LOADED, running=[9, 9], waiting={1: 9}), model("b", LOADED, waiting={2: 9})],
        "admit b",
    ),
    "nor does one that is loading": (
        [model("a", LOADING, waiting={1: 9}), model("b", LOADED, waiting={2: 9})],
        "admit b",
    ),
    "a small model joins a busy one": (
        [model("a", LOADED, running=[9]), model("b", ON_DISK, waiting={1: 9})],
        "load b",
    ),
    "a large one takes the place of the least recently used": (
        [model("a", LOADED), model("b", LOADED), model("c", ON_DISK, 60_000, waiting={1: 9})],
        "unload a",
    ),
    "but never of one that is at work": (
        [model("a", LOADED, running=[9]), model("b", LOADED), model("c", ON_DISK, 60_000, waiting={1: 9})],
        "unload b",
    ),
    "weights do not take what running requests need": (
        [model("a", LOADED, running=[85_000]), model("b", ON_DISK, waiting={1: 9})],
        None,
    ),
    "alone, a model may take most of the memory": ([model("a", ON_DISK, 95_000, waiting={1: 9})], "load a"),
    "one that waits for memory is not overtaken": (
        [model("a", LOADED, running=[9], waiting={2: 9}), model("b", ON_DISK, 65_000, waiting={1: 9})],
        None,
    ),
    "a long prompt unloads an idle model": (
        [model("a", LOADED), model("b", LOADED, waiting={1: 85_000})],
        "unload a",
    ),
    "and otherwise waits for the others": ([model("a", LOADED, running=[50_000], waiting={1: 50_000})], None),
    "short chats cost little beside a long one": (
        [model("a", LOADED, running=[89_000], waiting={1: 50})],
        "admit a",
    ),
}


@pytest.mark.parametrize(("models", "expected"), CASES.values(), ids=CASES)
def test_the_next_action(models, expected):
    action = next_action(models, CAPACITY)
    assert (action and f"{action.kind} {action.model.name}") == expected


@pytest.mark.parametrize(
    ("abilities", "needed"),
    [(Abilities(), 9000 + 2 * 50), (Abilities(grouped=False), 4 * 9000), (Abilities(batches=False), 9050)],
)
def test_padding_is_counted_only_where_there_is_some(abilities, needed):
    pooled = model("a", LOADED, running=[9000, 50])
    pooled.scheduler.abilities = abilities
    assert spare_bytes([pooled], CAPACITY) == CAPACITY - 10_000 - needed


def test_only_what_could_never_fit_is_refused():
    pooled = model("a", ON_DISK, running=[80_000], waiting={1: 90_000, 2: 90_001})
    fits, too_long = pooled.scheduler.waiting.values()
    check_fit(pooled, fits, CAPACITY)
    with pytest.raises(RequestError, match="prompt is too long for this machine's memory"):
        check_fit(pooled, too_long, CAPACITY)
