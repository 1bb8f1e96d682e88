"""Batches, drafts and rollbacks on mlx-lm's architectures, with random weights, against its plain pass."""

import importlib
import json
import logging
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlxserve.cache.folder import CacheFolder
from mlxserve.cache.prompt_cache import PromptCache
from mlxserve.core.events import Finished
from mlxserve.core.request import Sampling
from mlxserve.engine.generate.step import Abilities
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.runner.batch.recurrent import Recurrence, StackedState
from mlxserve.runner.runner import ModelRunner
from support.architectures import ARCHITECTURES
from support.harness import Server
from support.memory_watch import as_a_cpu_frees
from support.scheduling import GRAMMAR, SIZE, Driver, request, serial_reply
from support.stepping import Stepper, language_model, loaded_runner

# Few letters, so that lookup often drafts and is often wrong.
FEW_LETTERS = Sampling(temperature=0, logit_bias=dict.fromkeys(b"abc", 50))


def loaded(folder, name, **settings):
    config = {"model_type": name, **ARCHITECTURES[name][0]}
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(1)
    model = module.Model(module.ModelArgs.from_dict(config))
    for layer in model.modules():
        if "A_log" in layer:  # forget slowly, so that a stale state shows
            layer.A_log = mx.full(layer.A_log.shape, -3.0)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    return loaded_runner(Checkpoint.read(name, folder), **settings)


def driver_for(runner, **settings):
    return Driver(runner.abilities, runner=Stepper(runner), **settings)


def asking(name, length, max_tokens, **fields):
    prompt = [*request(name, length).prompt, *b"aaabacbbbcccaacabcb"]
    return request(name, prompt, max_tokens, sampling=FEW_LETTERS, top_logprobs=0, **fields)


def assert_is_the_serial_reply(runner, asked, driver, tolerance=1e-3):
    """One plain pass gives every position's logits, and the serial loop must choose the same from them."""
    end = driver.end_of(asked.id)
    assert isinstance(end, Finished), end
    tokens = mx.array([[*asked.prompt, *end.tokens]])
    logits = runner.model.module(tokens, cache=runner.model.new_state().caches)[0]
    logprobs = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))

    def choose(context, allowed):
        wanted = allowed & np.isin(np.arange(SIZE), list(FEW_LETTERS.logit_bias))
        return int(np.where(wanted, logprobs[len(context) - 1], -np.inf).argmax())

    assert end.tokens == serial_reply(asked, choose)
    entries = [entry for event in driver.events[asked.id] for entry in getattr(event, "logprobs", ())]
    answer = range(tokens.size - len(entries), tokens.size)
    expected = [logprobs[position - 1, tokens[0, position].item()] for position in answer]
    assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=tolerance) and expected


@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in ARCHITECTURES), ("qwen3_5", {"kv_bits": 8})],
    ids=lambda value: value if isinstance(value, str) else "kv_bits" * bool(value),
)
def test_rows_that_join_draft_and_leave_get_the_serial_loops_reply(
    tmp_path, passes, monkeypatch, name, settings
):
    monkeypatch.setattr("mlxserve.cache.grouping.MAX_LENGTH_GAP", 20)
    monkeypatch.setattr("mlxserve.runner.batch.padded.SPARE_SLOTS", 6)
    runner = loaded(tmp_path, name, **settings)
    assert replace(runner.abilities, needs_snapshots=False) == ARCHITECTURES[name][1]
    passes.clear()
    first = [asking("a", 2, 30), asking("b", 5, 24, budget=4, message="Enough."), asking("long", 60, 36)]
    late = asking("late", 9, 14, grammar=GRAMMAR, snapshot_points=(25,))
    driver = driver_for(runner, speculate="lookup").add(*first)
    driver.until(lambda: len(driver.steps) == 12)
    driver.add(late).finish()
    again = request(
        "again",
        [*first[0].prompt, *driver.end_of("a").tokens, *b"cab"],
        3,
        sampling=FEW_LETTERS,
        top_logprobs=0,
    )
    driver.add(again).finish()

    for asked in (*first, late, again):
        assert_is_the_serial_reply(runner, asked, driver, 0.02 if settings else 1e-3)
    assert driver.end_of("again").usage.cached_tokens >= len(again.prompt) - 4
    assert (max(rows for rows, _ in passes) == 4) == runner.abilities.batches
    timings = [driver.end_of(asked.id).timings for asked in first]
    drafted, accepted = (sum(one[key] for one in timings) for key in ("draft_n", "draft_n_accepted"))
    assert (drafted > accepted > 0) == (runner.abilities.rollback != "none")
    if runner.abilities.rollback == "token":  # a rejected draft costs only itself
        assert (
            sum(t["forward_tokens"] - t["prompt_n"] - t["predicted_n"] for t in timings) <= drafted - accepted
        )


@as_a_cpu_frees
def test_short_chats_never_copy_or_pad_a_long_context(tmp_path):
    runner = loaded(tmp_path, "qwen3", cache_size=0)
    driver = driver_for(runner, cache_size=0).add(asking("long", 3000, 200))
    driver.until(lambda: len(driver.events["long"]) > 5)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    driver.add(*(asking(name, 9, 4) for name in "abc")).until(lambda: all(map(driver.end_of, "abc")))
    assert any(len(step.chunks) == 4 for step in driver.steps)
    assert mx.get_peak_memory() - before < 0.5 * runner.sizes.context.of(3000)


def test_a_round_waits_for_the_gpu_only_to_read_its_draws(tmp_path, monkeypatch):
    runner = loaded(tmp_path, "qwen3_5")
    sampled = replace(FEW_LETTERS, temperature=9, top_k=3, top_p=0.99, frequency_penalty=0.1, seed=1)
    requests = [replace(asking(name, 3, 30), sampling=sampled) for name in "ab"]
    driver = driver_for(runner, speculate="lookup").add(*requests)
    driver.until(lambda: len(driver.events["b"]) > 1)

    def run(step):
        with monkeypatch.context() as patch:
            for owner, name in ((mx, "eval"), (mx, "synchronize"), (mx.array, "item"), (mx.array, "tolist")):
                patch.setattr(owner, name, None)
            pending = runner.execute(step)
        return pending.result()

    driver.runner.run = run
    driver.until(lambda: driver.end_of("a") or driver.end_of("b"))
    assert any(chunk.draft for step in driver.steps for chunk in step.chunks)


def wrong_replay(recurrence, kept, replay=Recurrence.replay):
    return replay(recurrence, [0] * len(kept))


def ignoring_padding(state, widths, begin_pass=StackedState.begin_pass):
    begin_pass(state, [max(widths)] * len(widths))


@pytest.mark.parametrize(
    ("target", "fault", "lost", "said"),
    [
        (
            "mlxserve.runner.patches.layers.attend_by_group",
            lambda _, queries, *__, **___: queries,
            {"grouped": False},
            "pads every",
        ),
        (
            "mlxserve.runner.batch.recurrent.Recurrence.replay",
            wrong_replay,
            {"rollback": "pass"},
            "whole pass",
        ),
        (
            "mlxserve.runner.batch.recurrent.StackedState.begin_pass",
            ignoring_padding,
            {"ragged": False},
            "equally many",
        ),
    ],
    ids=["groups", "replay", "ragged"],
)
def test_a_hook_that_gives_wrong_numbers_is_not_used(
    tmp_path, monkeypatch, caplog, target, fault, lost, said
):
    caplog.set_level(logging.INFO, "mlxserve")
    monkeypatch.setattr(target, fault)
    runner = loaded(tmp_path, "qwen3_5")
    assert runner.abilities == Abilities(needs_snapshots=True, **lost) and said in caplog.text
    requests = [asking("a", 2, 12), asking("b", 300, 12)]
    driver = driver_for(runner, speculate="lookup").add(*requests)
    driver.finish()
    for asked in requests:
        assert_is_the_serial_reply(runner, asked, driver)


def test_a_model_says_what_it_cannot_do_as_it_loads(tmp_path, caplog):
    caplog.set_level(logging.INFO, "mlxserve")
    checkpoint = loaded(tmp_path, "llama4").model.checkpoint
    assert "cannot be batched" in caplog.text and "cannot check drafts" in caplog.text
    assert "disk cache" not in caplog.text, "it was not asked for"
    folder = CacheFolder(tmp_path / "cache", checkpoint)
    ModelRunner(language_model(checkpoint, folder=folder), PromptCache(), None)
    assert "Going without the disk cache. llama4" in caplog.text


def test_doctor_and_a_warning_tell_of_a_failed_probe(cli, small_toy, monkeypatch, caplog):
    monkeypatch.setattr("mlxserve.runner.probe._FLOAT32_TOLERANCE", -1)
    with Server(small_toy()) as server:
        said = cli("doctor", "--model", small_toy(), "--port", server.http.base_url.port).stdout
    assert "but its requests take turns" in said
    assert any(each.levelname == "WARNING" and "take turns" in each.message for each in caplog.records)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_the_probe_finds_the_same_in_half_precision(tmp_path, name):
    found = loaded(tmp_path, name, dtype="bfloat16").abilities
    assert found == replace(ARCHITECTURES[name][1], needs_snapshots=True)
