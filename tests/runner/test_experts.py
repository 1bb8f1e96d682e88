"""Streamed experts give the resident model's numbers, for every way that experts are stored."""

import ast
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest

from mlxserve.config.settings import Settings
from mlxserve.core.request import Sampling
from mlxserve.engine.commands import Cancel
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner.experts.layout import locate_experts
from mlxserve.runner.experts.reader import Reader
from mlxserve.runner.experts.streamer import ExpertStreamer
from mlxserve.runner.model import Model
from mlxserve.runner.opening import open_model
from mlxserve.runner.sizing import check_fit
from support.harness import ANSWER, QUESTION, assert_matches_mlx_lm, filler, user
from support.memory_watch import as_a_cpu_frees
from support.random_experts import FAMILIES, STORAGE, random_model
from support.scheduling import Driver, request
from support.stepping import Stepper, loaded_runner


def loaded(checkpoint, **settings):
    network = open_model(checkpoint, Settings(**settings))
    list(network.load())
    return network


def logits(network):
    """Of a prefill, and of steps whose results are not waited for."""
    state, tokens = network.new_state(), mx.arange(60)[None] * 7 % 128
    network.prefill(tokens[:, :25], state)
    chunks = [tokens[:, 25:50], *(tokens[:, i : i + 1] for i in range(50, 60))]
    return mx.concatenate([network.forward(chunk, state.caches) for chunk in chunks], axis=1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("storage", STORAGE)
def test_streaming_gives_the_resident_result(tmp_path, family, storage):
    checkpoint = random_model(tmp_path, family, storage)
    expected = logits(loaded(checkpoint))
    for size in (0, "100KB", "1GB"):
        assert mx.allclose(
            logits(loaded(checkpoint, stream_experts=True, expert_cache_size=size)), expected, atol=1e-4
        )


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(mx.bfloat16, "float32"), (mx.float16, "float32"), (mx.float32, "bfloat16"), (mx.bfloat16, "bfloat16")],
)
def test_experts_are_cast_as_mlx_casts_them(tmp_path, stored, dtype):
    checkpoint = random_model(tmp_path, "gpt_oss", "mixed bits", stored)
    resident, streamed = loaded(checkpoint, dtype=dtype), loaded(checkpoint, dtype=dtype, stream_experts=True)
    x, chosen = mx.ones((1, 1, 64), getattr(mx, dtype)), mx.array([[[5, 2]]])
    assert mx.array_equal(
        *(network.module.layers[0].mlp.experts(x, chosen) for network in (resident, streamed))
    )


@as_a_cpu_frees
def test_experts_are_never_all_in_memory_and_each_is_read_once_a_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr("mlxserve.runner.experts.streamer._GROUP_BYTES", 2**20)
    checkpoint = random_model(tmp_path, "qwen3_moe", num_experts=64, moe_intermediate_size=512)
    size = sum(file.stat().st_size for file in checkpoint.weight_files)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    network = loaded(checkpoint, stream_experts=True)
    mx.eval(network.module(mx.arange(128)[None]))
    assert mx.get_peak_memory() - before < 0.2 * size
    assert 0.5 * size < network.experts.take_counts()["bytes_read"] < size


def test_the_budget_and_the_cache_work_unchanged(serve, toy, caplog):
    caplog.set_level("INFO", "mlxserve")
    server = serve(toy("hybrid_moe"), stream_experts=True, expert_cache_size="1MB", prefill_size=64)
    assert_matches_mlx_lm(server, toy("hybrid_moe"), [user(filler(200))])
    first = server.chat(thinking_budget=64)
    assert (first.reasoning_tokens, first.content) == (64, ANSWER)
    assert first["timings"]["expert_hit_rate"] > 0.5 and first["timings"]["expert_bytes_per_token"] > 0
    assert server.score([*QUESTION, first.message, *QUESTION]).cached == first.total_tokens - 1
    assert "read per token" in caplog.text


@pytest.mark.parametrize("cache", [0, "1MB"])
def test_a_short_read_fails_only_its_request(serve, toy, tmp_path, cache):
    folder = shutil.copytree(toy("moe"), tmp_path / "model")
    weights = folder / "model.safetensors"
    whole = weights.read_bytes()
    server = serve(folder, stream_experts=True, expert_cache_size=cache)
    os.truncate(weights, len(whole) // 2)
    response = server.post([user("Hi")])
    assert response.status_code == 500 and "incomplete download" in response.text
    weights.write_bytes(whole)
    assert_matches_mlx_lm(server, toy("moe"), [user("Hi")])


def test_a_token_waits_once_in_each_streamed_layer_and_loading_reads_no_expert(tmp_path, monkeypatch):
    checkpoint = random_model(
        tmp_path, "qwen3_moe", num_experts=32, num_experts_per_tok=8, moe_intermediate_size=2048
    )
    calls = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.update([name]) or function(*given))

    count(Reader, "read")
    model = loaded_runner(checkpoint, stream_experts=True).model
    assert not calls
    count(mx, "eval"), count(mx, "async_eval"), count(mx, "synchronize")
    model.forward(mx.array([[1]]), model.new_state().caches)
    assert calls == {"eval": 2, "read": 2}


@pytest.mark.parametrize(
    ("share_of_its_size", "said"),
    [(1.2, None), (0.95, "in 3 of 8 layers."), (0.4, "Streaming its experts from disk.")],
)
def test_only_as_much_is_streamed_as_memory_calls_for(tmp_path, caplog, share_of_its_size, said):
    caplog.set_level("INFO", "mlxserve")
    checkpoint = random_model(
        tmp_path, "qwen3_moe", num_hidden_layers=8, num_experts=16, moe_intermediate_size=512
    )
    limit = int(share_of_its_size * checkpoint.size)
    model = loaded(checkpoint, memory_limit=limit, dtype="float32")
    assert said in caplog.text if said else not model.experts
    assert model.weight_bytes < (0.75 if said else 1) * limit
    assert not hasattr(model.module.layers[0].mlp.switch_mlp, "stream") or share_of_its_size < 0.5
    assert mx.allclose(logits(model), logits(loaded(checkpoint)), atol=1e-4)


def test_a_model_that_is_streamed_unasked_notices_new_files_and_can_be_refused(serve, toy, tmp_path):
    folder = shutil.copytree(toy("moe", num_experts=64, moe_intermediate_size=1024), tmp_path / "model")
    limit = (folder / "model.safetensors").stat().st_size
    server = serve(folder, memory_limit=limit)
    assert assert_matches_mlx_lm(server, folder, QUESTION)["timings"]["expert_bytes_per_token"]
    os.utime(folder / "model.safetensors")
    assert server.chat(thinking_budget=0).content == ANSWER
    with pytest.raises(MlxserveError, match="With --stream-experts it needs"):
        serve(folder, memory_limit=limit, stream_experts=False)
    assert Settings(stream_experts=False).for_model("another", is_default=False).stream_experts is False


def test_the_bytes_for_a_token_count_the_prompt(serve, toy, monkeypatch):
    sizes, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *given: sizes.append(given[-1]) or read(*given))
    timings = serve(toy("moe"), stream_experts=True, prewarm=False).score([user(filler(300))])["timings"]
    assert timings["expert_bytes_per_token"] == sum(sizes) // timings["forward_tokens"]


@pytest.mark.parametrize("arch", ["moe", "hybrid_moe"])
def test_a_cancel_ends_a_chunk_within_a_layer_and_keeps_the_earlier_ones(serve, toy, monkeypatch, arch):
    folder, prompt, layers = toy(arch, num_hidden_layers=4), [user(filler(400))], []
    run = ExpertStreamer._run

    def cancelling(streamer, layer, compute, x, indices):
        if x.shape[1] == 128:
            layers.append(layer)
            if len(layers) == 5:  # the second chunk's first layer
                server.daemon.core.send(Cancel(next(server.daemon.core.pool.sequences()).id))
        return run(streamer, layer, compute, x, indices)

    monkeypatch.setattr(ExpertStreamer, "_run", cancelling)
    server = serve(folder, stream_experts=True, prefill_size=128, prewarm=False)
    server.post(prompt, thinking_budget=0)
    assert len(layers) == 5
    assert assert_matches_mlx_lm(server, folder, prompt).cached == 128


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_a_shared_chunk_that_is_interrupted_leaves_no_trace(tmp_path, family):
    checkpoint, scores = random_model(tmp_path, family), []
    for interrupts in (False, True):
        runner = loaded_runner(checkpoint, stream_experts=True)
        driver = Driver(runner.abilities, runner=Stepper(runner))
        asked = [
            request(name, length, 2, top_logprobs=0, sampling=Sampling(temperature=0))
            for name, length in (("a", 30), ("b", 24))
        ]
        driver.add(*asked).step()
        if interrupts:
            assert len((step := driver.schedule()).chunks) == 2
            assert runner.execute(step, lambda: True).result().is_interrupted
        driver.finish()
        events = [event for name in "ab" for event in driver.events[name]]
        scores.append([entry.logprob for event in events for entry in getattr(event, "logprobs", ())])
    assert scores[0] == scores[1] != []


def test_what_else_a_model_hangs_on_its_experts_stays_there(tmp_path):
    model = Model(random_model(tmp_path, "qwen3_moe"), Settings(stream_experts=True))
    experts = model.module.layers[0].mlp.switch_mlp
    experts.post_expert_norm = nn.RMSNorm(64)  # as in Muse Spark
    model.stream_experts(locate_experts(model.module, model.checkpoint))
    assert "post_expert_norm" in experts and "up_proj" not in experts


def test_refusals(toy, tmp_path):
    with pytest.raises(MlxserveError, match="dense is a dense model"):
        loaded(Checkpoint.read("dense", toy()), stream_experts=True)

    checkpoint = random_model(tmp_path, "qwen3_moe", moe_intermediate_size=512)
    resident, streamed = (Settings(memory_limit="5MB", stream_experts=streams) for streams in (False, True))
    with pytest.raises(MlxserveError, match=r"needs 6\.\d MB.*With --stream-experts"):
        check_fit(open_model(checkpoint, resident), resident)
    check_fit(open_model(checkpoint, streamed), streamed)

    for file in checkpoint.weight_files:
        unstacked = {}
        for name, weight in mx.load(str(file)).items():
            mx.eval(weight)
            parts = {name.replace("switch_mlp", f"experts.{e}"): weight[e] for e in range(8)}
            unstacked |= parts if "switch_mlp" in name else {name: weight}
        mx.save_safetensors(str(file), unstacked)
    with pytest.raises(MlxserveError, match=f"mlx_lm.convert --hf-path {tmp_path} --mlx-path random-mlx"):
        loaded(checkpoint, stream_experts=True)


def test_no_architecture_in_mlx_lm_goes_round_its_switch_modules():
    """If this fails after an upgrade, that architecture would compute on the wrong experts when streamed."""
    offenders = set()
    for file in (Path(mlx_lm.__file__).parent / "models").glob("*.py"):
        nodes = [] if file.name == "switch_layers.py" else list(ast.walk(ast.parse(file.read_text())))
        switches = {
            getattr(node.targets[0], "attr", None)
            for node in nodes
            if isinstance(node, ast.Assign) and re.match(r"Switch(GLU|MLP)\(", ast.unparse(node.value))
        }
        for node in nodes:
            if isinstance(node, ast.Attribute) and node.attr in ("gather_mm", "gather_qmm"):
                offenders.add(file.name)
            if isinstance(node, ast.ClassDef) and any("Switch" in ast.unparse(base) for base in node.bases):
                offenders.add(file.name)
            if isinstance(node, ast.FunctionDef) and switches and not re.search("shard|sanitize", node.name):
                source, names = ast.unparse(node), "|".join(filter(None, switches))
                reaches_inside = re.search(rf"\.({names})\.(gate_proj|up_proj|down_proj|fc1|fc2)", source)
                is_compiled = any("compile" in ast.unparse(decorator) for decorator in node.decorator_list)
                if reaches_inside or (is_compiled and re.search(rf"\.({names})\(", source)):
                    offenders.add(file.name)
    assert not offenders
