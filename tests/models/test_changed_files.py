"""Files that change under a running server give the old model, the new one or an error, never a mixture."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import psutil
import pytest

from mlxserve.runner.runner import ModelRunner
from support import vision_toys
from support.harness import ANSWER, QUESTION, TOLERANCE, filler, until, user

LONG = [user(filler(600))]


@pytest.fixture
def copy(tmp_path):
    return lambda folder, name="model": shutil.copytree(folder, tmp_path / "models" / name)


def retrained(folder):
    """The bytes of other weights, of the same size and with the same answer."""
    weights = mx.load(str(folder / "model.safetensors"))
    changed = {
        name: array * 1.5 if name.endswith(("v_proj.weight", "down_proj.scales")) else array
        for name, array in weights.items()
    }
    mx.save_safetensors(str(file := folder.parent / "retrained.safetensors"), changed, {"format": "mlx"})
    return file.read_bytes()


def overwrite(file, content):
    """In place, and with the old time."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.write(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def unload(server, name="default"):
    server.http.post("/api/generate", json={"model": name, "keep_alive": 0})
    until(lambda: not server.daemon.core.pool.residents)


def close_to(reply):
    return pytest.approx(reply.top_logprobs, abs=TOLERANCE)


@pytest.mark.parametrize("streams", [False, True])
def test_new_weights_never_meet_the_old_cache(serve, small_toy, copy, streams):
    folder = copy(small_toy("moe"))
    server = serve(folder, stream_experts=streams, expert_cache_size="1KB")
    old = server.score(LONG)
    overwrite(folder / "model.safetensors", retrained(folder))
    new = serve(copy(folder, "fresh")).score(LONG)
    assert new.top_logprobs != close_to(old)
    assert server.score(LONG).top_logprobs == close_to(new if streams else old)
    unload(server)
    assert server.score(LONG).top_logprobs == close_to(new)


def in_two_shards(folder, gain):
    """`gain` changes a tensor in each."""
    weights = mx.load(str(file := folder / "model.safetensors"))
    weights |= {name: gain * weights[name] for name in weights if "v_proj" in name or "o_proj" in name}
    shards = [folder / f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for at, shard in enumerate(shards):
        part = {name: array for name, array in weights.items() if ("v_proj" in name) == (at == 0)}
        mx.save_safetensors(str(shard), part, {"format": "mlx"})
    file.unlink()
    return shards


@pytest.fixture
def update(serve, small_toy, copy):
    """A served folder of two shards, the shards that will replace them, and what those score."""
    folder, source = copy(small_toy()), copy(small_toy(), "source")
    in_two_shards(folder, 1)
    shards = in_two_shards(source, 1.5)
    return serve(folder), folder, shards, serve(source).score(LONG)


def test_a_copy_gets_an_error_until_it_ends_and_a_change_of_mode_does_not(update):
    server, folder, (first, second), new = update
    old = server.score(LONG)
    assert old.top_logprobs != close_to(new)
    (folder / first.name).chmod(0o600)
    assert server.score(LONG).top_logprobs == close_to(old)
    shutil.copyfile(first, folder / first.name)
    assert server.post().json()["error"]["code"] == "model_changed"
    shutil.copyfile(second, folder / second.name)
    assert server.score(LONG).top_logprobs == close_to(new)


@pytest.mark.parametrize("copies_again", [False, True])
def test_a_mixture_that_was_loaded_does_not_outlast_the_copy(update, copies_again):
    server, folder, (first, second), new = update
    shutil.copyfile(first, folder / first.name)
    unload(server)
    assert server.score(LONG).top_logprobs != close_to(new)
    shutil.copyfile(second, folder / second.name)
    (folder / first.name).chmod(0o600)
    assert server.post().json()["error"]["message"].endswith("mlxserve load model")
    if copies_again:
        shutil.copyfile(first, folder / first.name)
    else:
        server.http.post("/api/generate", json={"model": "model"})
    assert server.score(LONG).top_logprobs == close_to(new)


def test_experts_that_are_overwritten_during_a_reply_end_it_and_nothing_is_kept(serve, small_toy, copy):
    folder = copy(small_toy("moe", "runaway"))
    server, file = serve(folder, stream_experts=True, expert_cache_size="1KB"), folder / "model.safetensors"
    good, content = server.score(LONG), file.read_bytes()
    stream, _ = server.start_thinking(LONG)
    overwrite(file, bytes(len(content)))
    assert list(stream)[-1]["error"]["code"] == "model_changed"
    assert server.post().status_code >= 400
    overwrite(file, content)
    assert server.score(LONG).top_logprobs == close_to(good)


def test_a_request_that_waits_while_its_model_changes_gets_the_new_one(serve, small_toy, copy, monkeypatch):
    folder, may_load = copy(small_toy(), "second"), threading.Event()
    server, load_slice = serve(small_toy(), models_dir=[folder.parent]), ModelRunner.load_slice
    monkeypatch.setattr(ModelRunner, "load_slice", lambda runner: may_load.wait(0.01) and load_slice(runner))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(
            server.chat, model="second", enable_thinking=False, top_logprobs=5, max_tokens=3
        )
        until(lambda: len(server.daemon.core.pool.models) == 2)
        overwrite(folder / "model.safetensors", retrained(folder))
        may_load.set()
        assert waiting.result().top_logprobs == close_to(serve(folder).score(QUESTION))


def test_a_tower_is_never_read_from_other_files_than_its_model(serve, seer, copy):
    folder, asked = copy(seer()), [vision_toys.user(vision_toys.picture(1))]
    server = serve(folder)
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    mx.save_safetensors(
        str(folder / "model.safetensors"), {name: 1.02 * weights[name] for name in weights}, {"format": "mlx"}
    )
    assert server.score(asked).top_logprobs == close_to(serve(folder).score(asked))


def test_a_model_that_is_unplugged_comes_back_by_itself(serve, small_toy, copy):
    folder = copy(small_toy())
    server = serve(folder)
    away = folder.rename(folder.with_name("away"))
    assert server.chat(thinking_budget=0).content == ANSWER
    unload(server)
    assert str(folder) in server.post().json()["error"]["message"]
    away.rename(folder)
    assert server.chat(thinking_budget=0).content == ANSWER


def test_load_picks_up_an_edited_template_and_generation_config(serve, small_toy, copy, cli):
    folder = copy(small_toy())
    server = serve(folder)
    before = server.score(QUESTION)
    (template := folder / "chat_template.jinja").write_text("12345" + template.read_text())
    stop = server.spec.vocabulary.encode(" two")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
    cli("load", "--port", server.url.rpartition(":")[2])
    after = server.chat(enable_thinking=False)
    assert (after.prompt_tokens, after.content) == (before.prompt_tokens + 5, "The answer is forty")
    until(lambda: len(server.daemon.core.pool.residents) == 1)


@pytest.mark.parametrize("indexed", ["model.safetensors", "absent.safetensors"])
def test_the_index_says_which_files_are_the_model_unless_they_are_absent(serve, small_toy, copy, indexed):
    folder = copy(small_toy())
    names = mx.load(str(folder / "model.safetensors"))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(names, indexed)})
    )
    if indexed == "model.safetensors":
        for stray in ("model copy.safetensors", "model_old.safetensors"):
            (folder / stray).write_bytes(retrained(folder))
    assert serve(folder).score(QUESTION).top_logprobs == close_to(serve(small_toy()).score(QUESTION))


def test_unloading_ends_the_grammar_process(serve, small_toy):
    server, before = serve(small_toy()), set(psutil.Process().children())
    server.chat(thinking_budget=0, guided_choice=["yes"])
    [helper] = set(psutil.Process().children()) - before
    unload(server)
    until(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)


def test_a_load_that_fails_leaves_the_loaded_model_serving(serve, small_toy, copy):
    folder = copy(small_toy())
    server, config = serve(folder), json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 2 * config["hidden_size"]}))
    assert server.http.post("/api/generate", json={"model": "default"}).status_code >= 400
    assert server.chat(thinking_budget=0).content == ANSWER


def test_no_other_model_takes_over_a_request_whose_model_is_deleted(serve, small_toy, copy, monkeypatch):
    folder, may_load = copy(small_toy(), "second"), threading.Event()
    copy(small_toy(), "second-4bit")
    server, load_slice = serve(small_toy(), models_dir=[folder.parent]), ModelRunner.load_slice
    monkeypatch.setattr(ModelRunner, "load_slice", lambda runner: may_load.wait(0.01) and load_slice(runner))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.post, model="second")
        until(lambda: len(server.daemon.core.pool.models) == 2)
        shutil.rmtree(folder)
        may_load.set()
        assert waiting.result().status_code == 404
