"""What a release stored must open in every later one. A change here needs a new version, and a migration."""

import hashlib
import os
import tomllib

import mlx.core as mx
import numpy as np

from mlxserve.cache.disk import DiskTier
from mlxserve.cache.entry import CacheEntry, Snapshot, Span
from mlxserve.cache.folder import CacheFolder, drafter_prefix
from mlxserve.cache.index import DiskIndex
from mlxserve.cache.policy import Conversation
from mlxserve.chat.turns.store import Turn, TurnStore, turn_keys
from mlxserve.config.sources import config_file, load_configuration
from mlxserve.core.request import Message, ToolCall
from mlxserve.models.checkpoint import Checkpoint

CACHE_VERSION_1 = {
    "team--model-821413e6d70234e5/span-256-2d5b8c56a90035433475a5cce67aed66": "a03f53bf24f41272",
    "team--model-821413e6d70234e5/span-300-19f3bd4925a8c6ec38e1f866685edcb7": "f389789d55fde763",
    "team--model-821413e6d70234e5/state-300-19f3bd4925a8c6ec38e1f866685edcb7": "b2c3e20996a89977",
    "team--model-821413e6d70234e5/turn-30ca8072b504068f279adc7b084fcea3": "57c2264650bf0861",
}
CACHE_VERSION_2 = {"team--model-821413e6d70234e5/span-9-a396712b83c646a293f0221323eb8407": "37606f7c2007895b"}
CONFIG_VERSION_1 = """
version = 1
model = "team/model"
models_dir = ["~/models"]
dtype = "bfloat16"
trust_remote_code = true
no_vision = true
thinking = true
thinking_budget = 64
thinking_seconds = 10
stop_thinking_loops = true
max_thinking_budget = 512
fit_thinking_budget = true
reasoning_budget_message = "Answer now."
reply_reserve = 100
reasoning_format = "inline"
max_tokens = 1000
temperature = 0.6
top_p = 0.9
top_k = 20
min_p = 0.1
repetition_penalty = 1.1
presence_penalty = 0.5
frequency_penalty = -0.5
chat_template = "template.jinja"
chat_template_kwargs = { mood = "calm" }
think_start = "<muse>"
think_end = "</muse>"
prefill_size = 512
max_concurrency = 2
speculate = "model"
draft_model = "team/small"
kv_bits = 8
stream_experts = true
expert_cache_size = "1GB"
wired_memory = false
idle_unload = "15m"
cache_size = "4GB"
cache_dir = "cache"
disk_cache_size = 0
prewarm = false
host = "localhost"
port = 9000
allow_host = ["studio.local"]
allow_origin = ["null"]
api_key = "sesame"
allow_no_api_key = true
max_queue = 16

[models."team/other"]
aliases = ["small"]
top_k = 3
"""


def tiny_checkpoint(folder):
    header = b'{"w":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}'
    (folder / "config.json").write_text('{"model_type": "any"}')
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"abcd")
    os.utime(folder / "model.safetensors", (1, 1))
    return Checkpoint.read("team/model", folder)


def digests_in(folder):
    return {
        f"{file.parent.name}/{file.stem}": hashlib.sha256(file.read_bytes()).hexdigest()[:16]
        for file in folder.path.iterdir()
    }


def test_the_disk_cache_is_named_and_laid_out_as_in_version_1(tmp_path, monkeypatch):
    monkeypatch.setattr("mlxserve.cache.disk.SHORTEST_ON_DISK", 0)
    folder = CacheFolder(tmp_path / "cache", tiny_checkpoint(tmp_path))
    entries = mx.arange(300, dtype=mx.float32).reshape(1, 1, 300, 1)
    context = CacheEntry(
        np.arange(300, dtype=np.int32),
        [Span(0, 300, {"1.0": entries, "1.1": entries})],
        {300: Snapshot({"0.0": mx.ones((1, 2), mx.bfloat16)})},
    )
    disk = DiskTier(DiskIndex(folder.root, 2**20), folder, "float32", needs_snapshots=True)
    reply = Message("assistant", "Hello", "Hm", (ToolCall("id", "f", '{"a":1}'),))
    *_, key = turn_keys([Message("user", "Hi"), reply])
    TurnStore(folder).persist([Turn(key, 7, bytes(32), True, np.arange(5))])
    list(disk.save(context, Conversation(frozenset(), used_at=10**18)))

    assert digests_in(folder) == CACHE_VERSION_1
    read = [span.arrays["1.0"] for span in disk.read_spans(context.tokens, known=0)]
    assert mx.array_equal(mx.concatenate(read, axis=2), entries)
    assert TurnStore(folder).find(key).tokens.tolist() == [0, 1, 2, 3, 4]


def test_a_drafters_tensors_are_named_and_laid_out_as_in_version_2(tmp_path, monkeypatch):
    """What they mean is pinned in tests/runner/test_recorded_drafts.py."""
    monkeypatch.setattr("mlxserve.cache.disk.SHORTEST_ON_DISK", 0)
    checkpoint = tiny_checkpoint(tmp_path)
    folder = CacheFolder(tmp_path / "cache", checkpoint)
    prefix = drafter_prefix(checkpoint.config, checkpoint.weight_files, "float32")
    entries = mx.arange(9, dtype=mx.float32).reshape(1, 1, 9, 1)
    arrays = {"0.0": entries, f"{prefix}0.0": entries + 1}
    context = CacheEntry(np.arange(9, dtype=np.int32), [Span(0, 9, arrays)], {})

    def disk(own):
        return DiskTier(DiskIndex(folder.root, 2**20), folder, "float32", False, own)

    list(disk(prefix).save(context, Conversation(frozenset(), used_at=10**18)))
    assert (prefix, digests_in(folder)) == ("drafter-821413e6d70234e5-float32-", CACHE_VERSION_2)
    for own, names in [(prefix, arrays.keys()), ("drafter-other-", {"0.0"}), (None, {"0.0"})]:
        [span] = disk(own).read_spans(context.tokens, known=0)
        assert span.arrays.keys() == names


def test_every_key_of_a_version_1_config_file_is_read():
    config_file().parent.mkdir()
    config_file().write_text(CONFIG_VERSION_1)
    configuration = load_configuration({})
    top = tomllib.loads(CONFIG_VERSION_1).keys() - {"version", "models"}
    settings = configuration.settings
    assert configuration.sources.keys() == top
    assert (settings.idle_unload, settings.cache_size, settings.kv_bits) == (900, 4 * 10**9, 8)
    assert (settings.for_model("team/other").top_k, settings.for_model("team/other").aliases) == (
        3,
        ("small",),
    )
