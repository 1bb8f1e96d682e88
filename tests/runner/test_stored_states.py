"""A stored state must mean to today's mlx-lm what it meant to the one that wrote it.

A disk cache's names say nothing of mlx-lm. If an upgrade changes how a layer keeps its state, old files would
still hit, and give wrong replies. `stored_states.json` has a sketch of what format 1 holds for some
architectures. If they differ now, add a word to `Model.number_format` for those models, so that old files
miss. Then record the sketches again: cd tests && python -m runner.test_stored_states
"""

import importlib
import json
import tempfile
import zlib
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlxserve.cache.entry import CacheEntry, Snapshot
from mlxserve.config.settings import Settings
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner.model import Model
from support.architectures import ARCHITECTURES

RECORD = Path(__file__).with_name("stored_states.json")
CASES = [
    *(name for name in ARCHITECTURES if name != "llama4"),
    "qwen3 kv_bits",
]  # Llama 4's never reach a disk
TOKENS = [(position * 37 + 11) % 128 for position in range(21)]


def noise(name, shape):
    """The legacy generator, because NumPy promises never to change it."""
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype(np.float32)


def build(folder, name):
    config = {"model_type": name, **ARCHITECTURES[name][0]}
    module = importlib.import_module(f"mlx_lm.models.{name}")
    shapes = tree_flatten(module.Model(module.ModelArgs.from_dict(config)).parameters())
    weights = {key: mx.array(noise(key, like.shape) * (0.2 if like.ndim > 1 else 1)) for key, like in shapes}
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint.read(name, folder)


def sketch(key, array):
    """Its type and shape, and two numbers that depend on where each of its values lies."""
    values = np.array(array).view(np.uint8) if array.dtype == mx.uint32 else np.array(array)
    values = values / np.linalg.norm(values)
    projections = [round(float((values * noise(key + tag, values.shape)).sum()), 4) for tag in "ab"]
    return [f"{array.dtype} {array.shape}".removeprefix("mlx.core."), *projections]


def sketches(folder, case):
    name, *is_quantised = case.split()
    model = Model(build(folder, name), Settings(kv_bits=8 if is_quantised else None))
    model.prefill(mx.array([TOKENS]), state := model.new_state())
    arrays = CacheEntry.of(state, TOKENS, {}).spans[0].arrays | Snapshot.of(state).arrays
    return {key: sketch(key, array) for key, array in arrays.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_state_is_stored_as_it_was(tmp_path, case):
    recorded = json.loads(RECORD.read_text())["states"][case]
    assert sketches(tmp_path, case) == {key: pytest.approx(each, abs=0.005) for key, each in recorded.items()}


def test_the_other_architectures_were_checked_for_this_mlx_lm():
    """After an upgrade, read what has changed in `mlx_lm/models/` for caches, keys, values and RoPE."""
    assert mlx_lm.__version__ == json.loads(RECORD.read_text())["mlx-lm"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f"{json.dumps(case)}: {json.dumps(sketches(Path(scratch), case))}" for case in CASES]
    RECORD.write_text(f'{{"mlx-lm": "{mlx_lm.__version__}", "states": {{\n' + ",\n".join(lines) + "\n}}\n")
