"""Our drafters draft what independent implementations did, from the same random weights."""

import json
from pathlib import Path

import numpy as np
import pytest

from mlxserve.config.settings import Settings
from mlxserve.engine.generate.step import Chunk, Draw, Restore, Step, Store
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters.choice import choose_drafter
from support import random_drafters
from support.scheduling import request
from support.stepping import Stepper, loaded_runner

RECORDS = json.loads(Path(__file__).with_name("recorded_drafts.json").read_text())


class Walk:
    """Rows that go along one text, each from its own place, and draft after every token."""

    def __init__(self, case, folder):
        model, drafter = random_drafters.build(case, folder)
        target = Checkpoint.read(case, model)
        spec = choose_drafter(target, Settings(draft_model=drafter and str(drafter)))
        self.runner = loaded_runner(target, spec)
        self.stepper, self.text = Stepper(self.runner), tuple(RECORDS[case]["text"])
        self.lengths, self.rejected = {}, {}

    def run(self, **parts):
        rollbacks, self.rejected = self.rejected, {}
        return self.stepper.run(Step(rollbacks, **parts))

    def start(self, name, length):
        """As in any reply, the last token is left for a pass that samples. Returns the tokens cached."""
        self.run(restores=[Restore(request(name, self.text[:length]), self.text[:length], 64)])
        cached = self.stepper.take_restored()[name].num_cached
        if cached < length - 1:
            self.run(chunks=[Chunk(name, self.text[cached : length - 1], reserved=64)], is_prefill=True)
        self.run(chunks=[Chunk(name, self.text[length - 1 : length], reserved=64)])
        self.lengths[name] = length
        return cached

    def advance(self, depth):
        """Each row's length, and its draft. All of the draft is then taken back."""
        lengths = {name: length for name, length in self.lengths.items() if length < len(self.text)}
        chunks = [
            Chunk(name, (self.text[at],), draft_depth=depth, reserved=64) for name, at in lengths.items()
        ]
        self.run(chunks=chunks)
        drawn = self.run(draws=list(map(Draw, lengths))).drawn
        self.rejected = dict.fromkeys(lengths, depth) if depth else {}
        self.lengths |= {name: length + 1 for name, length in lengths.items()}
        return [(length, drawn[name].draft) for name, length in lengths.items()]


def assert_as_recorded(drafts, recorded):
    """Places where two tokens nearly tie were not recorded."""
    compared = [(length, draft) for length, draft in drafts if str(length) in recorded]
    assert compared == [(length, recorded[str(length)]) for length, _ in compared]
    return {str(length) for length, _ in compared}


@pytest.mark.parametrize("case", random_drafters.CASES)
def test_alone_after_every_token(tmp_path, case):
    walk = Walk(case, tmp_path)
    for depth, recorded in RECORDS[case]["drafts"].items():
        walk.start(depth, 1)
        drafts = [draft for _ in walk.text[1:] for draft in walk.advance(int(depth))]
        assert assert_as_recorded(drafts, recorded) == recorded.keys()


@pytest.mark.parametrize("case", random_drafters.CASES)
def test_in_a_batch_after_a_prefill_a_hit_and_passes_without_drafts(tmp_path, monkeypatch, case):
    monkeypatch.setattr("mlxserve.cache.grouping.MAX_LENGTH_GAP", 8)
    monkeypatch.setattr("mlxserve.runner.drafters.drafting.MAX_BACKLOG", 2)
    walk = Walk(case, tmp_path)
    walk.start("short", 2)
    walk.start("stored", 16)
    for _ in range(3):
        walk.advance(0)
    walk.run(stores=[Store("stored", 19, snapshot=True)], frees=["stored"])
    del walk.lengths["stored"]
    walk.start("prefilled", 7)
    assert walk.start("hit", 20) == 19
    drafts = [draft for _ in range(10) for draft in walk.advance(3)]
    assert len(assert_as_recorded(drafts, RECORDS[case]["drafts"]["3"])) >= 6


@pytest.mark.parametrize(
    ("case", "pinned"),
    [
        ("mtp_dense", {"0.0": 8.98, "0.1": 2.47, "1.0": 1.51}),
        ("dflash2", {"0.0": -26.03, "0.1": -20.3, "1.0": 13.36, "1.1": 8.96, "2.0": -63.46, "2.1": -34.73}),
    ],
)
def test_a_stored_entry_still_means_the_same(tmp_path, case, pinned):
    """If this fails, files that users have would draft badly. Give `drafter_prefix` a new part then."""
    walk = Walk(case, tmp_path)
    walk.start("a", 12)
    walk.run(stores=[Store("a", 12, snapshot=True)])
    entry = walk.runner.transfers.model_cache.tree.find(np.array(walk.text[:12]))
    arrays = entry.span(0, 12).arrays | (entry.snapshots[12].arrays if entry.snapshots else {})
    # Each number has a weight of its own, so that a shift or a swap shows.
    sums = {
        name.rpartition("-")[2]: float(np.array(array).flatten() @ np.cos(np.arange(array.size)))
        for name, array in arrays.items()
        if name.startswith("drafter-")
    }
    assert sums == pytest.approx(pinned, abs=0.02)
