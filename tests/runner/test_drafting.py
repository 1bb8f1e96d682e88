"""A drafter in a whole server: it is fed the right state, remembers, and changes only the speed."""

import gc
import json
import logging
import shutil
from functools import cache

import mlx.core as mx
import mlx_lm
import pytest

from mlxserve.errors import MlxserveError
from mlxserve.models.tensorfile import read_header
from mlxserve.runner.drafters.mtp import MtpDrafter, _with_full_norms
from mlxserve.runner.runner import ModelRunner
from support import drafter_toys, toys
from support.harness import (
    ANSWER,
    QUESTION,
    TOOLS,
    assert_matches_mlx_lm,
    filler,
    first_thoughts,
    until,
    user,
)

CUED = [user(f"{drafter_toys.CUE} {filler(640)}")]
BRIEFLY = {"thinking_budget": 40}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A target's folder, and the settings that give it this kind of drafter."""

    @cache
    def build(kind, script="thinker", cue=False):
        folder = tmp_path_factory.mktemp(kind)
        target, drafter = folder / "target", folder / "drafter"
        if kind == "mtp":
            return drafter_toys.build_qwen3_5(target, "inline", script, cue=cue), {}
        if kind == "assistant":
            drafter_toys.build_gemma4(target, script)
            drafter_toys.build_assistant(drafter, script, cue=cue)
        elif kind == "dflash":
            drafter_toys.build_qwen3(target, script)
            drafter_toys.build_dflash(drafter, script, cue=cue)
        else:
            drafter_toys.build_qwen3_5(target, "stripped", script)
            drafter_toys.build_dflash(drafter, script, version=2, cue=cue)
        return target, {"draft_model": str(drafter)}

    return build


@pytest.fixture
def drafting(serve):
    return lambda target, settings=None, **more: serve(
        target, **{"speculate": "model", "draft_tokens": 3, "prewarm": False} | (settings or {}) | more
    )


def drafted_share(reply):
    return reply["timings"]["draft_n_accepted"] / reply["timings"]["predicted_n"]


def formats_on_disk(root):
    def format_of(path):
        with path.open("rb") as file:
            return read_header(file)[0]["mlxserve_format"]

    return {format_of(path) for path in root.glob("*/s*.safetensors")}


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("hub", {}),
        ("sidecar", {}),
        ("raw_sidecar", {}),
        ("raw_outside", {}),
        ("raw_inside", {}),
        ("hub", {"sparse": True}),
        ("hub", {"sparse": True, "fused": True}),
    ],
)
def test_an_mtp_head_drafts_well_in_every_layout(drafting, tmp_path, layout, options):
    reply = drafting(drafter_toys.build_qwen3_5(tmp_path / "target", layout, **options)).chat(**BRIEFLY)
    assert (reply.reasoning, reply.content) == (first_thoughts(40)[0], ANSWER) and drafted_share(
        reply
    ) >= 0.55


def test_mtp_gives_three_tokens_a_pass_at_depth_three(drafting, pair, caplog):
    caplog.set_level(logging.INFO)
    timings = drafting(*pair("mtp")).chat()["timings"]
    assert timings["predicted_n"] / timings["forward_passes"] >= 3
    assert "Drafting with the MTP head in target" in caplog.text


@pytest.mark.parametrize("sparse", [False, True])
def test_a_quantised_head_in_a_repository_of_its_own(drafting, tmp_path, sparse):
    target = drafter_toys.build_qwen3_5(tmp_path / "target", "stripped", sparse=sparse)
    head = drafter_toys.build_mtp(tmp_path / "head", sparse=sparse)
    reply = drafting(target, draft_model=str(head), stream_experts=sparse).chat(**BRIEFLY)
    assert reply.content == ANSWER and drafted_share(reply) >= 0.55


@pytest.mark.parametrize("kind", ["mtp", "dflash2", "assistant"])
def test_a_drafter_is_quantised_with_its_target(drafting, pair, tmp_path, kind):
    target, settings = pair(kind)
    mlx_lm.convert(str(target), str(tmp_path / "small"), quantize=True, q_bits=8, dtype="float32")
    if kind == "mtp":  # the conversion drops the head
        source = drafter_toys.build_qwen3_5(tmp_path / "source", "raw_sidecar")
        shutil.copy(source / "mtp.safetensors", tmp_path / "small")
    whole, small = drafting(target, settings), drafting(tmp_path / "small", settings)
    sizes = [server.runner._drafting.drafter.weights.weight_bytes for server in (whole, small)]
    assert sizes[1] < 0.4 * sizes[0] and drafted_share(small.chat(**BRIEFLY)) >= 0.45


@pytest.mark.parametrize("kind", ["mtp", "dflash", "dflash2", "assistant"])
def test_budgets_hits_schemas_and_seeds_are_those_of_no_drafting(drafting, serve, pair, kind):
    target, settings = pair(kind)
    fast, plain = drafting(target, settings), serve(target, speculate="off")
    requests = [
        *({"thinking_budget": budget} for budget in (0, 15, 16, 21)),
        {"thinking_budget": 30, "reasoning_budget_message": "Answer now."},
        {"thinking_budget": 20, "response_format": {"type": "json_schema", "schema": {"const": "yes"}}},
        {"thinking_budget": 20, "temperature": 8, "top_k": 20, "top_p": 0.95, "seed": 3, "max_tokens": 40},
    ]

    def outcome(reply):
        return reply.message, reply["thinking"], reply["usage"]["completion_tokens"]

    expected = plain.at_once(lambda number: plain.chat(**requests[number]), len(requests))
    together = fast.at_once(lambda number: fast.chat(**requests[number]), len(requests))
    assert list(map(outcome, together)) == list(map(outcome, expected))
    alone = fast.chat(**requests[4])
    assert outcome(alone) == outcome(expected[4])
    assert min(drafted_share(alone), drafted_share(together[4])) >= 0.25
    later = assert_matches_mlx_lm(fast, target, [*QUESTION, alone.message, *QUESTION])
    assert later.cached >= alone.total_tokens - 1


@pytest.mark.parametrize("kind", ["mtp", "dflash", "assistant", "model"])
def test_a_drafter_drafts_under_a_schema(drafting, serve, pair, toy, kind):
    words = toys.REASONING[-60:]
    script = ((b'"', *words, b'"'), (b"</think>", b"\n\n", b'"'))
    target, settings = pair("dflash" if kind == "model" else kind, script)
    settings = {"draft_model": str(target)} if kind == "model" else settings
    schema = {"type": "json_schema", "schema": {"type": "string", "maxLength": 200}}
    fields = {"thinking_budget": 0, "response_format": schema, "max_tokens": 100}
    reply = drafting(target, settings).chat(**fields)
    assert reply.content == serve(target, speculate="off").chat(**fields).content
    assert len(json.loads(reply.content)) > 150 and drafted_share(reply) >= 0.4


def test_a_tool_call_is_drafted_and_arrives_whole(drafting, pair):
    reply = drafting(*pair("mtp", "caller")).chat(tools=TOOLS, thinking_budget=4)
    assert reply.calls == [("get_weather", {"city": "Paris"})] and reply["timings"]["draft_n_accepted"] >= 5


@pytest.mark.parametrize(
    ("kind", "more"),
    [("mtp", {}), ("dflash", {"dtype": "bfloat16"}), ("assistant", {"kv_bits": 8})],
    ids=["mtp", "dflash", "assistant"],
)
def test_a_drafter_remembers_through_chunks_hits_batches_and_restarts(drafting, pair, kind, more):
    """These drafters are right only while they can see the start of CUED."""
    target, settings = pair(kind, cue=True)
    server = drafting(target, settings, prefill_size=128, **more)
    assert drafted_share(server.chat(CUED, **BRIEFLY)) >= 0.45
    chats = [CUED, [user(f"{drafter_toys.CUE} Hello")], [user("Hello")]]
    hit, short, uncued = server.at_once(lambda number: server.chat(chats[number], **BRIEFLY), len(chats))
    assert hit.cached > 550 and min(drafted_share(hit), drafted_share(short)) >= 0.45
    assert drafted_share(uncued) < 0.2
    server.stop()
    restarted = drafting(target, settings, **more).chat(CUED, **BRIEFLY)
    assert restarted.cached > 550 and drafted_share(restarted) >= 0.45


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
def test_the_disk_cache_hits_whichever_drafter_wrote_it(drafting, serve, pair, tmp_path, caplog, kind):
    target, settings = pair(kind, cue=True)
    root = tmp_path / "cache"
    without = serve(target, speculate="off", cache_dir=root)
    first = without.chat(CUED, thinking_budget=2)
    without.stop()
    assert formats_on_disk(root) == {"1"}

    # The drafter has no entries for the first turn, and does have them for the second.
    chat = [*CUED, first.message, user(f"Look: {drafter_toys.CUE} {filler(300)}")]
    server = drafting(target, settings, cache_dir=root)
    blind, seeing = server.chat(CUED, **BRIEFLY), server.chat(chat, **BRIEFLY)
    assert min(blind.cached, seeing.cached) > 550 and blind.content == seeing.content == ANSWER
    assert drafted_share(blind) < 0.2 and drafted_share(seeing) >= 0.45
    server.stop()
    assert formats_on_disk(root) == {"1", "2"}

    other = {"draft_model": str(drafter_toys.build_dflash(tmp_path / "other", version=2))}
    for again in (settings, other, {"speculate": "off"}):
        server = drafting(target, again, cache_dir=root)
        reply = server.chat(chat, **BRIEFLY)
        assert reply.cached > 850 and reply.content == ANSWER
        assert again == {"speculate": "off"} or drafted_share(reply) >= 0.45
        server.stop()
    assert "Drafting failed" not in caplog.text and "cache file" not in caplog.text


@pytest.mark.parametrize("arch", ["plain", "hybrid", "sliding"])
def test_a_small_model_resumes_from_the_cache_with_or_without_its_entries(drafting, serve, toy, caplog, arch):
    without = serve(toy(), speculate="off")
    without.chat(CUED, thinking_budget=2)
    without.stop()
    server = drafting(toy(), draft_model=str(toy(arch)))
    for _ in range(2):
        reply = server.chat(CUED, **BRIEFLY)
        assert reply.cached > 550 and drafted_share(reply) >= 0.6
    assert "Drafting failed" not in caplog.text


@pytest.mark.parametrize("method", ["remember", "draft"])
def test_a_drafter_that_fails_costs_only_its_drafts(drafting, pair, monkeypatch, caplog, method):
    target, settings = pair("mtp")
    server = drafting(target, settings)
    with monkeypatch.context() as broken:
        broken.setattr(MtpDrafter, method, lambda *_: 1 / 0)
        reply = server.chat(thinking_budget=9)
        until(lambda: server.is_idle)
    assert (reply.content, reply["timings"]["draft_n"]) == (ANSWER, 0)
    assert caplog.text.count("Drafting failed") == 1
    later = server.chat([*QUESTION, reply.message, *QUESTION], **BRIEFLY)
    assert later.cached >= reply.total_tokens - 1 and drafted_share(later) >= 0.55


def test_a_found_head_that_is_unusable_is_left_out_and_a_required_one_refused(serve, tmp_path, caplog):
    target = drafter_toys.build_qwen3_5(tmp_path / "target", "sidecar")
    head = mx.load(str(target / "mtp.safetensors"))
    mx.eval(head)
    del head["mtp.fc.weight"]
    mx.save_safetensors(str(target / "mtp.safetensors"), head)
    assert serve(target).chat(thinking_budget=0).content == ANSWER
    assert "Going without a drafter" in caplog.text and "fc.weight" in caplog.text
    with pytest.raises(MlxserveError, match=r"Cannot use the MTP head in target: .*fc\.weight"):
        serve(target, speculate="model")


def test_a_model_that_cannot_check_drafts_goes_without_its_drafter(serve, toy, monkeypatch, caplog):
    monkeypatch.setattr("mlxserve.cache.adapters.KVCache", None)  # which makes it a class that we do not know
    assert serve(toy(), draft_model=str(toy("hybrid"))).chat(thinking_budget=0).content == ANSWER
    assert "Going without a drafter" in caplog.text and "cannot take a wrong draft back" in caplog.text


@pytest.mark.parametrize("kind", ["mtp", "assistant"])
def test_an_unload_gives_the_drafters_memory_back(drafting, pair, kind):
    target, settings = pair(kind)
    gc.collect()
    before = mx.get_active_memory()
    server = drafting(target, settings, idle_unload=0.2)
    assert server.chat(thinking_budget=9)["timings"]["draft_n_accepted"]
    until(lambda: not server.daemon.core.pool.residents and server.is_idle)
    assert mx.get_active_memory() - before < 50_000


def test_a_found_head_gives_way_where_only_its_model_fits(serve, pair, caplog):
    target, _ = pair("mtp")
    limit = serve(target).runner.sizes.weight_bytes
    assert serve(target, memory_limit=limit).chat(thinking_budget=0).content == ANSWER
    assert "It fits without the drafter" in caplog.text


def test_a_drafters_config_that_lacks_a_key_is_refused_by_name(serve, pair, tmp_path):
    target, settings = pair("dflash")
    drafter = shutil.copytree(settings["draft_model"], tmp_path / "drafter")
    config = json.loads((drafter / "config.json").read_text())
    del config["dflash_config"]["mask_token_id"]
    (drafter / "config.json").write_text(json.dumps(config))
    with pytest.raises(MlxserveError, match="mask_token_id"):
        serve(target, draft_model=str(drafter))


@pytest.mark.parametrize("kind", ["mtp", "dflash2", "assistant"])
def test_a_pass_with_drafts_waits_for_nothing(drafting, pair, monkeypatch, kind):
    """So a round waits once, for its draws."""
    server, execute, waits, checked = drafting(*pair(kind)), ModelRunner.execute, [], []

    def counting(wait):
        return lambda *arguments: waits.append(wait) or wait(*arguments)

    def watched(runner, step, *others):
        waits.clear()
        pending = execute(runner, step, *others)
        if any(chunk.draft_depth for chunk in step.chunks):
            checked.append(len(waits))
        return pending

    for name in ("eval", "synchronize"):
        monkeypatch.setattr(mx, name, counting(getattr(mx, name)))
    for name in ("item", "tolist", "__int__", "__float__", "__bool__"):
        monkeypatch.setattr(mx.array, name, counting(getattr(mx.array, name)))
    monkeypatch.setattr(ModelRunner, "execute", watched)
    server.chat(**BRIEFLY)
    assert len(checked) > 10 and not any(checked)


def test_a_heads_last_norm_that_alone_was_converted_is_not_shifted_again():
    stored = {"pre_fc_norm_embedding": -0.75, "layers.0.input_layernorm": 0.0, "norm": 2.25}
    tensors = {f"{name}.weight": mx.array([mean]) for name, mean in stored.items()}
    assert [each.item() for each in _with_full_norms(tensors, mx.array([2.0])).values()] == [0.25, 1, 2.25]
