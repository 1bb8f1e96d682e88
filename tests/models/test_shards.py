"""Which weight files make a whole model."""

import json

import pytest

from mlxserve.models.shards import missing_weights


def shard(number, total=2):
    return f"model-{number:05}-of-{total:05}.safetensors"


@pytest.mark.parametrize(
    ("present", "indexed", "missing"),
    [
        ([1, 2], None, None),
        ([2], None, 1),
        ([0, 1, 2], None, None),
        ([0, 1], None, 2),
        ([0, 1], [0, 1, 2], 2),
        ([1, 2], [0, 1, 2], 0),
        ([0, 2], [0, 1, 2], 1),
        ([0, 1], [0, 1], None),
    ],
)
def test_shards_numbered_from_zero_or_one(tmp_path, present, indexed, missing):
    for number in present:
        (tmp_path / shard(number)).touch()
    if indexed:
        index = {"weight_map": {f"tensor{number}": shard(number) for number in indexed}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert missing_weights(tmp_path) == (None if missing is None else shard(missing))


@pytest.mark.parametrize("index", [json.dumps({"weight_map": {"tensor": shard(0, 9)}}), "{", "[]"])
def test_a_stale_or_damaged_index_is_passed_over(tmp_path, index):
    (tmp_path / shard(1, 1)).touch()
    (tmp_path / "model.safetensors.index.json").write_text(index)
    assert missing_weights(tmp_path) is None
