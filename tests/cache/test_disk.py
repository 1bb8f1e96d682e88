"""The disk tier."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest
import safetensors

from support.harness import KINDS, QUESTION, assert_matches_mlx_lm, filler, until, user

OPENING = [{"role": "system", "content": filler(600)}, *QUESTION]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "home" / "cache"


def files(root):
    return sorted(root.glob("*/*.safetensors"))


def converse(serve, folder, budget=3, **settings):
    """One turn, then a shutdown. Returns the reply and the next turn's messages."""
    server = serve(folder, prewarm=False, **settings)
    reply = server.chat(OPENING, thinking_budget=budget)
    server.stop()
    return reply, [*OPENING, reply.message, user("Why?")]


@pytest.mark.parametrize("arch", KINDS)
def test_a_conversation_survives_a_restart(serve, toy, arch, root):
    first, messages = converse(serve, toy(arch))
    assert assert_matches_mlx_lm(serve(toy(arch)), toy(arch), messages).cached == first.total_tokens - 1
    for file in files(root):
        assert file.stat().st_mode & 0o077 == 0
        assert safetensors.safe_open(file, "numpy").metadata()["mlxserve_format"] == "1"


def test_a_turn_cut_at_an_awkward_place_is_still_ours_after_a_restart(serve, toy):
    first, messages = converse(serve, toy("hybrid"), budget=11)
    assert serve(toy("hybrid")).score(messages).cached == first.total_tokens - 1


def test_it_is_written_when_idle_and_only_what_is_new(serve, toy, root, monkeypatch):
    monkeypatch.setattr("mlxserve.server.timers.QUIET_SECONDS_BEFORE_SAVING", 0.01)
    server = serve(toy(), prewarm=False)
    first = server.chat(OPENING, thinking_budget=3)
    until(lambda: list(root.glob("*/turn-*.safetensors")))
    before = {file: file.stat().st_ino for file in files(root)}
    server.chat([*OPENING, first.message, user("Why?")], thinking_budget=3)
    server.stop()
    assert {file: file.stat().st_ino for file in before} == before
    assert 0 < sum(file.stat().st_size for file in files(root) if file not in before) < 2 * 256 * 2048


def test_short_prompts_and_a_size_of_zero_write_nothing(serve, toy, root):
    server = serve(toy())
    server.chat(thinking_budget=3)
    server.stop()
    converse(serve, toy(), disk_cache_size=0)
    assert not root.exists()


def test_what_memory_cannot_hold_goes_to_disk(serve, toy):
    first, messages = converse(serve, toy("hybrid"), cache_size="10KB")
    assert serve(toy("hybrid")).score(messages).cached == first.total_tokens - 1


def test_the_oldest_conversation_makes_room(serve, toy, root):
    for tag in "ab":
        server = serve(toy(), disk_cache_size="2MB", prewarm=False)
        server.score([user(filler(700, tag))])
        server.stop()
    assert sum(file.stat().st_size for file in files(root)) <= 2e6
    assert serve(toy()).score([user(filler(700, "b"))]).cached > 700


def test_another_config_dtype_or_weights_never_hit(serve, toy, tmp_path):
    folder = shutil.copytree(toy(), tmp_path / "model")
    _, messages = converse(serve, folder)
    assert serve(folder, dtype="bfloat16").score(messages).cached == 0
    for changed in (toy("plain", "runaway") / "model.safetensors", toy(rope_theta=500.0) / "config.json"):
        shutil.copy(changed, folder)
        assert serve(folder).score(messages).cached == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: b"",
        lambda content: content.replace(b'"key": "', b'"kex": "'),
        lambda content: content.replace(b'"mlxserve_format": "1"', b'"mlxserve_format": "3"'),
    ],
    ids=["truncated", "flipped", "empty", "foreign", "newer"],
)
def test_a_bad_file_costs_a_log_line_and_a_prefill(serve, toy, root, caplog, damage):
    _, messages = converse(serve, toy("hybrid"))
    for file in files(root):
        file.write_bytes(damage(file.read_bytes()))
    assert assert_matches_mlx_lm(serve(toy("hybrid")), toy("hybrid"), messages).cached == 0
    assert "the cache file" in caplog.text


def test_a_full_or_unwritable_disk_costs_a_log_line(serve, toy, root, tmp_path, caplog, monkeypatch):
    (tmp_path / "file").touch()
    converse(serve, toy(), cache_dir=tmp_path / "file" / "cache")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    converse(serve, toy())
    assert caplog.text.count("Cannot write the disk cache") == 2 and not files(root)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("tempfile.mkstemp", errno.EROFS),
        ("os.utime", errno.EROFS),
        ("mlxserve.cache.folder.write_tensors", errno.ENOSPC),
    ],
)
def test_a_disk_that_fills_or_turns_read_only_keeps_what_it_has(
    serve, toy, root, caplog, monkeypatch, call, code
):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    first, messages = converse(serve, toy("hybrid"))
    stored, server = {file: file.read_bytes() for file in files(root)}, serve(toy("hybrid"))
    monkeypatch.setattr(call, refuse)
    assert assert_matches_mlx_lm(server, toy("hybrid"), messages).cached >= first.total_tokens - 1
    server.stop()
    assert os.strerror(code) in caplog.text
    assert {file: file.read_bytes() for file in root.glob("*/*")} == stored


def test_list_and_clear(serve, toy, root, cli):
    converse(serve, toy())
    (root / "notes.txt").touch()
    assert f"{toy().name}  1." in cli("cache", "list").stdout
    assert cli("cache", "clear", "--cache-dir", root).stdout.startswith("Deleted 1.")
    assert {file.name for file in root.iterdir()} == {"notes.txt", ".cleared"}


def test_a_chat_that_is_evicted_before_a_quiet_moment_still_reaches_the_disk(serve, toy):
    server = serve(toy(), cache_size="1500KB", prewarm=False)
    for tag in "ab":
        server.score([user(filler(600, tag))])
    server.stop()
    assert serve(toy()).score([user(filler(600, "a"))]).cached > 600
