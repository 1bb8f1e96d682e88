"""One memory limit, on real models. The peaks are MLX's own count, which also works on Metal."""

import contextlib
import gc
import io
import shutil
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlxserve.config.settings import Settings
from mlxserve.engine.generate.sequence import Status
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner.device import MlxDevice
from mlxserve.runner.model import Model
from mlxserve.runner.sizing import check_fit, sizes_of
from support.harness import ANSWER, KINDS, TOLERANCE, assert_same_scores, filler, until, user
from support.memory_watch import as_a_cpu_frees

GB = 10**9
MANY_HEADS = {"num_attention_heads": 16, "head_dim": 32}
WIDE = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
LETTERS = {str(token): 100 for token in range(ord("a"), ord("z"))}


@contextlib.contextmanager
def peak_within(limit):
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    yield
    assert 0.4 * limit < mx.get_peak_memory() - before <= limit


@pytest.mark.parametrize(
    ("arch", "settings"),
    [("plain", {}), ("plain", {"kv_bits": 8}), ("hybrid", {}), ("sliding", {}), ("moe", {})],
    ids=["plain", "kv_bits", "hybrid", "sliding", "moe"],
)
@as_a_cpu_frees
def test_a_prefill_shrinks_its_chunks_to_stay_within_the_limit(serve, toy, passes, arch, settings):
    """The scores of the whole prompt would take 64 MB."""
    folder = toy(
        arch, **MANY_HEADS, num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2
    )
    with peak_within(26e6):
        server = serve(folder, memory_limit="26MB", **settings)
        assert server.score([user(filler(1000))]).content == "The answer is"
    assert max(width for _, width in passes) <= 256


@pytest.mark.parametrize("arch", ["plain", "sliding"])
@as_a_cpu_frees
def test_a_crowd_of_short_replies_stays_within_the_limit(serve, toy, arch):
    """Most of their shared buffer is room to grow."""

    def ask(number):
        return server.chat([user(f"{number}?")], enable_thinking=False, max_tokens=2 + number % 4)

    folder = toy(arch, **WIDE)
    with peak_within(80e6):
        server = serve(folder, memory_limit="80MB", max_concurrency=32, speculate="off")
        assert all(ANSWER.startswith(reply.content) for reply in server.at_once(ask, 32))


@pytest.mark.parametrize(
    ("arch", "cache_size"), [*((kind, 1) for kind in KINDS), ("hybrid", None), ("hybrid", 0)]
)
def test_a_parked_request_resumes_with_the_same_result(serve, small_toy, monkeypatch, arch, cache_size):
    """With a cache of one byte it goes through the disk, and with none it is computed again."""
    server = serve(small_toy(arch), prewarm=False, cache_size=cache_size, speculate="lookup")
    scheduler, moments = server.scheduler, [13, 5]
    sampled = {"logit_bias": LETTERS, "temperature": 9, "seed": 1, "frequency_penalty": 1, "top_logprobs": 2}

    def babble():
        return server.chat([user(filler(520))], enable_thinking=False, max_tokens=24, **sampled)

    def update_and_park(*arguments, update=scheduler.update):
        update(*arguments)
        for sequence in scheduler.running.values():
            if moments and sequence.status is Status.RUNNING and sequence.output.num_tokens >= moments[-1]:
                moments.pop()
                scheduler.park(sequence)

    monkeypatch.setattr(scheduler, "update", update_and_park)
    parked, plain = babble(), babble()
    assert parked.content == plain.content and len(set(plain.content)) > 9 and not moments
    assert parked.top_logprobs == pytest.approx(plain.top_logprobs, abs=TOLERANCE)
    assert parked["timings"]["forward_tokens"] // 520 == (3 if cache_size == 0 else 1)


@as_a_cpu_frees
def test_replies_that_outgrow_memory_together_all_finish_within_the_limit(serve, toy, caplog):
    caplog.set_level("INFO", "mlxserve")
    folder, fields = toy("plain", "runaway", **WIDE), {"thinking_budget": 900, "top_logprobs": 5}
    with peak_within(60e6):
        server = serve(folder, memory_limit="60MB", speculate="lookup", prewarm=False)
        replies = server.at_once(lambda number: server.chat([user(str(number))], **fields), 3)
    assert [(reply.reasoning_tokens, reply.content) for reply in replies] == [(900, ANSWER)] * 3
    [parked, *_] = [
        number for number, reply in enumerate(replies) if f"so {reply['id']} waits" in caplog.text
    ]
    alone = serve(folder, cache_size=0, speculate="lookup")
    assert_same_scores(replies[parked], alone.chat([user(str(parked))], **fields))


def test_a_thought_that_would_outgrow_memory_is_cut_in_time_to_answer(serve, toy):
    server = serve(toy("plain", "runaway"), memory_limit="2800KB", speculate="lookup", cache_size=0)
    reply = server.chat()
    assert (reply.ended_by, reply.content) == ("reserve", ANSWER) and reply.reasoning_tokens > 100


@as_a_cpu_frees
def test_a_conversation_that_memory_holds_only_once_goes_through_the_disk(serve, toy):
    folder, messages, size = toy("plain", **WIDE, num_hidden_layers=1), [user(filler(6000))], 6000 * 8192
    fields = {"thinking_budget": 0, "max_tokens": 16, "top_logprobs": 5}
    with peak_within(1.5 * size):
        server = serve(folder, memory_limit=int(1.5 * size))
        for turn in range(3):
            reply = server.chat(messages, **fields)
            assert reply.cached >= 6000 * bool(turn)
            messages += [reply.message, user("Go on.")]
    cold = serve(folder, cache_size=0).chat(messages[:-2], **fields)
    assert_same_scores(reply, cold, tolerance=0.01)  # sums over 6,000 tokens round by up to 0.005


def test_opening_a_model_leaves_no_graph_behind(toy):
    Model(Checkpoint.read("toy", toy()), Settings())
    mx.export_to_dot(graph := io.StringIO(), *mx.random.state)
    assert "->" not in graph.getvalue()


def test_cache_size_bounds_all_models_together(serve, toy, tmp_path):
    shutil.copytree(toy(), tmp_path / "models" / "team" / "second")
    server = serve(toy(), models_dir=[tmp_path / "models"], cache_size="2MB", prewarm=False)
    for cached in (0, 600):
        for name in ("default", "team/second"):
            assert server.chat([user(filler(600))], model=name, thinking_budget=0).cached >= cached
            until(lambda: server.is_idle)
            assert 1e6 < server.http.get("/v1/status").json()["cache_bytes"] <= 2e6


def test_a_server_that_cannot_hold_its_draft_model_says_so_at_the_start(serve, toy):
    assert serve(toy(), memory_limit="3MB").chat(thinking_budget=0).content == ANSWER
    with pytest.raises(
        MlxserveError, match=r"draft model .* Raise --memory-limit. It fits without --draft-model"
    ):
        serve(toy(), memory_limit="3MB", draft_model=str(toy("hybrid")))


@pytest.mark.parametrize(
    ("ram", "remedy"), [(8 * 2**30, r"sudo sysctl iogpu.wired_limit_mb=205\d`"), (10**6, "Choose a smaller")]
)
def test_a_model_over_metals_working_set_is_told_the_remedy(toy, monkeypatch, ram, remedy):
    monkeypatch.setattr("mlxserve.runner.memory.machine_capacity", lambda: 900_000)
    monkeypatch.setattr("mlxserve.system.macos.gpu_working_set", lambda: 900_000)
    monkeypatch.setattr("mlxserve.system.host.total_memory", lambda: ram)
    with pytest.raises(MlxserveError, match=remedy):
        check_fit(Model(Checkpoint.read("toy", toy()), Settings()), Settings())


@pytest.mark.parametrize(
    ("on_gpu", "head_dim", "kv_bits", "is_fused"),
    [(True, 64, None, True), (True, 256, None, False), (True, 64, 8, False), (False, 64, None, False)],
)
def test_where_attention_counts_as_fused(toy, monkeypatch, on_gpu, head_dim, kv_bits, is_fused):
    monkeypatch.setattr("mlxserve.system.macos.runs_on_gpu", lambda: on_gpu)
    model = Model(Checkpoint.read("toy", toy(head_dim=head_dim)), Settings(kv_bits=kv_bits))
    assert sizes_of(model).fuses_attention == is_fused


def test_the_wired_limit_covers_a_second_model_beside_a_full_prompt_cache(monkeypatch):
    """MLX wires buffers as they come, so whatever is in use when a model arrives is ahead of it."""
    limits, in_use = [], 0
    device, model = MlxDevice(Settings()), SimpleNamespace(key="key", settings=Settings())
    monkeypatch.setattr("mlxserve.system.macos.gpu_working_set", lambda: 50 * GB)
    monkeypatch.setattr("mlxserve.system.host.total_memory", lambda: 64 * GB)
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    monkeypatch.setattr(mx, "get_active_memory", lambda: in_use)
    device.make_room_for(model, 17 * GB)
    in_use = (17 + 9) * GB
    device.make_room_for(model, (17 + 15) * GB)
    in_use = (15 + 9) * GB
    device.reclaim(model, 15 * GB)
    device.reclaim(model, 0)
    assert [limit / GB for limit in limits] == [18.7, 44.2, 25.5, 0]
