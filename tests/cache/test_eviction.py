"""What the prompt cache keeps, with no model: a turn whose conversation fits the disk cache is a hit."""

import itertools
import os
import random
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from mlxserve.cache.folder import CacheFolder
from support.harness import trial_size
from support.histories import MODELS, SNAPSHOT_BYTES, TOKEN_BYTES, Store, joined, text

either_model = pytest.mark.parametrize("model", MODELS)
SYSTEM = text(600, "system")
MOVES = {"new": 2, "turn": 12, "title": 2, "sub-agents": 2, "squeeze": 2, "pause": 1, "restart": 1}


def size_of(tokens, snapshots=1):
    return len(tokens) * TOKEN_BYTES + snapshots * SNAPSHOT_BYTES


@dataclass
class Chat:
    model: str
    tokens: np.ndarray
    drops_reasoning: bool

    def go_on(self, store, chance):
        """One more turn. Returns whether all of the last was found."""
        before = len(self.tokens)
        prompt = joined(self.tokens, text(chance.choice([5, 90, 700]), chance.random()))
        answer = text(chance.randrange(1, 300), chance.random())
        points = (len(SYSTEM), len(prompt))
        self.tokens = prompt if self.drops_reasoning else joined(prompt, answer)
        cached = store.turn(self.model, self.tokens, points)
        if self.drops_reasoning and chance.random() < 0.7:
            self.tokens = joined(prompt, answer)
            store.turn(self.model, self.tokens, points, is_prewarm=True)
        return cached >= before

    @property
    def claim(self):
        """Its tokens, and four places to resume from, each with part of a block. Files have headers."""
        return 1.05 * (size_of(self.tokens, 4 * MODELS[self.model]) + 4 * 255 * TOKEN_BYTES)


@pytest.mark.parametrize("fifth", range(5))
def test_in_random_histories_a_turn_whose_conversation_fits_the_disk_is_a_hit(tmp_path, monkeypatch, fifth):
    monkeypatch.setattr("mlxserve.cache.prompt_cache.SLICE_SECONDS", 0)
    monkeypatch.setattr("time.time_ns", itertools.count(time.time_ns(), 10**6).__next__)
    turns = evictions = 0
    for seed in range(fifth, trial_size(20, 500), 5):
        chance = random.Random(seed)
        store = Store(tmp_path / str(seed), chance.choice([1, 150_000, 600_000, 10**9]), disk=2_500_000)
        for number in range(25):  # a disk cache is full from its first days on
            store.turn("hybrid", text(512, number))
        chats, seen = [], set()
        for _ in range(80):
            [move] = chance.choices(list(MOVES), MOVES.values())
            store.room = chance.choice([0, 200_000, 10**9, 10**9])
            # Past this length, a chat's spare snapshots are worth more than the shortest chat.
            is_too_long = any(len(chat.tokens) > 14 * len(SYSTEM) for chat in chats)
            if is_too_long or sum(chat.claim for chat in chats) + 400_000 > store.disk:
                break
            if move == "new" or not chats:
                chat = Chat(chance.choice(list(MODELS)), SYSTEM, chance.random() < 0.5)
                assert chat.go_on(store, chance) == any(other.model == chat.model for other in chats), seed
                chats.append(chat)
            elif move == "turn":
                assert chance.choice(chats).go_on(store, chance), seed
                turns += 1
            elif move == "title":
                store.turn(chance.choice(list(MODELS)), text(chance.randrange(20, 500), chance.random()))
            elif move == "sub-agents":
                for _ in range(6):
                    store.turn(chance.choice(list(MODELS)), text(512, chance.random()))
            elif move == "squeeze":
                store.squeeze(chance.randrange(store.cache.size + 1))
            elif move == "pause":  # a request comes in the middle of saving
                store.cache.save_slice()
            else:
                store.restart()
            files = store.files
            assert sum(files.values()) <= store.disk, seed
            evictions += len(seen - files.keys())
            seen = set(files)
        store.restart()
        assert all(store.cached(chat.model, chat.tokens) == len(chat.tokens) for chat in chats), seed
    assert turns > 50 and evictions > 10


@either_model
def test_small_requests_between_the_turns_of_a_conversation_larger_than_memory(tmp_path, model):
    store, main = Store(tmp_path, memory=150_000), text(9000, "main")
    store.turn(model, main)
    for number in range(20):
        store.turn(model, text(600, number))
    assert store.cached(model, main) == 9000


@either_model
def test_many_requests_with_no_quiet_moment_and_then_a_shutdown(tmp_path, model):
    store = Store(tmp_path, memory=3_000_000)
    for number in range(150):
        store.turn(model, text(520, number))
    store.restart()
    assert {store.cached(model, text(520, number)) for number in range(150)} == {520}


@either_model
def test_making_room_spares_what_requests_are_waiting_for_and_the_next_one_longest(tmp_path, model):
    store, chats = Store(tmp_path, disk=0), [text(length, length) for length in (1000, 1100, 3000)]
    for chat in chats:
        store.turn(model, chat)
    store.awaited = [(model, chat) for chat in chats[:2]]
    for kept in (chats[:2], chats[:1]):
        store.squeeze(sum(size_of(chat, MODELS[model]) for chat in kept))
        assert [chat[0] for chat in chats if store.cached(model, chat)] == [chat[0] for chat in kept]


def test_memory_gives_up_what_can_be_read_back_before_what_cannot(tmp_path):
    store, long, short = Store(tmp_path), text(4000, "long"), text(400, "short")
    store.turn("plain", short)
    store.turn("plain", long)
    store.squeeze(size_of(long, 0) // 2)
    assert (store.cached("plain", long), store.cached("plain", short)) == (4000, 400)


@either_model
def test_without_a_disk_titles_go_before_the_chat_but_a_chat_that_was_left_goes_in_the_end(tmp_path, model):
    chat = text(8000, "chat")
    store = Store(tmp_path, memory=size_of(chat, MODELS[model]) + 9000, disk=0)
    store.turn(model, chat)
    for number in range(10):
        store.turn(model, text(400, number))
    assert store.cached(model, chat) == 8000
    misses = [store.turn(model, text(4000, "new")) == 0 for _ in range(3)]
    assert misses == [True, False, False]


@either_model
def test_on_a_full_disk_sub_agents_push_out_each_other_and_not_the_long_conversation(tmp_path, model):
    store, main = Store(tmp_path, memory=1, disk=1_500_000), text(16_000, "main")
    store.turn(model, main)
    for number in range(40):
        store.turn(model, helper := text(2000, number))
        assert store.cached(model, helper) == 2000
    assert store.cached(model, main) == 16_000 and store.cached(model, text(2000, 0)) == 0


def test_a_long_conversation_of_yesterday_gives_way_to_short_ones_of_today(tmp_path, monkeypatch):
    store, yesterday = Store(tmp_path, memory=1, disk=1_100_000), time.time_ns() - 86_400 * 10**9
    with monkeypatch.context() as patch:
        patch.setattr("time.time_ns", lambda: yesterday)
        store.turn("plain", text(16_000, "yesterday"))
    for number in range(3):
        store.turn("plain", text(2000, number))
    assert [store.cached("plain", text(2000, number)) for number in range(3)] == [2000] * 3


@pytest.mark.parametrize("memory", [1, 10**9])
@pytest.mark.parametrize(("disk", "most"), [(10**9, 9), (420_000, 6)])
def test_a_chats_old_snapshots_are_thinned_and_flush_no_other_chat(tmp_path, memory, disk, most):
    store, other, chat = Store(tmp_path, memory, disk), text(520, "other"), SYSTEM
    store.turn("hybrid", other)
    for number in range(40):
        chat = joined(chat, text(20, number))
        store.turn("hybrid", chat, points=(len(SYSTEM),))
        store.restart()
    assert 4 <= sum(name.startswith("state") for name in store.files) <= most
    assert [store.cached("hybrid", tokens) for tokens in (other, SYSTEM, chat)] == [520, 600, 1400]


@pytest.mark.parametrize(("memory", "disk"), [(1, 2_600_000), (2_400_000, 0)])
def test_a_fork_leaves_the_place_where_its_conversation_goes_on(tmp_path, memory, disk):
    store, fork = Store(tmp_path, memory, disk), text(32_000, "main")
    for turn in range(5):
        store.turn("hybrid", fork)
        fork = joined(fork, text(50, turn))
    for number in range(20 if disk else 6):
        store.turn("hybrid", text(520, number))
    assert store.cached("hybrid", joined(text(32_000, "main"), text(50, "Go on"))) == 32_000


@either_model
@pytest.mark.parametrize("memory", [1, 10**9])
def test_a_lesser_conversation_never_takes_the_room_of_a_greater(tmp_path, model, memory):
    store = Store(tmp_path, memory, disk=int(1.1 * size_of(main := text(32_000, "main"))))
    for tokens in (text(16_000, "older"), main, text(4000, "a"), text(4000, "b")):
        store.turn(model, tokens)
    store.restart()
    assert store.cached(model, main) == 32_000


@pytest.mark.parametrize(("model", "kept"), [("plain", 22_528), ("hybrid", 20_000)])
def test_of_a_conversation_that_outgrows_the_disk_the_part_that_fits_is_written(tmp_path, model, kept):
    store, chat = Store(tmp_path, disk=1_500_000), text(25_000, "chat")
    store.turn(model, chat[:20_000])
    store.turn(model, chat)
    store.restart()
    assert store.cached(model, chat) == kept


@pytest.mark.parametrize("mishap", ["a full disk", "cache clear"])
def test_shutdown_writes_what_a_quiet_moment_could_not_keep(tmp_path, monkeypatch, mishap):
    store, chat = Store(tmp_path), text(2000, "chat")
    store.turn("hybrid", chat)
    with monkeypatch.context() as patch:
        if mishap == "a full disk":
            patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
        store.save()
    for file in tmp_path.glob("*/*"):
        file.unlink()
    store.restart()
    assert store.cached("hybrid", chat) == 2000


def test_a_prewarm_does_not_count_on_evicting_its_own_prefix(tmp_path):
    store, chat = Store(tmp_path, memory=8100 * TOKEN_BYTES), text(8600, "chat")
    store.turn("plain", chat[:8000])
    share = store.cache.models["plain"]
    assert store.cache.would_keep(share, chat[:8100], 100 * TOKEN_BYTES, 10**9)
    assert not store.cache.would_keep(share, chat, 600 * TOKEN_BYTES, 10**9)


def test_only_what_memory_lacks_is_read_and_a_damaged_file_costs_only_what_follows_it(tmp_path, monkeypatch):
    store, chat, read, names = Store(tmp_path), text(2000, "chat"), CacheFolder.read, []
    store.turn("plain", chat)
    store.squeeze(1024 * TOKEN_BYTES)
    monkeypatch.setattr(CacheFolder, "read", lambda folder, name: names.append(name) or read(folder, name))
    assert store.cached("plain", chat) == 2000
    assert [name.split("-")[1] for name in names] == ["1280", "1536", "1792", "2000"]
    next(tmp_path.glob("*/span-1792-*")).write_bytes(b"")
    assert store.cached("plain", chat) == 1536


def test_a_models_own_limit_holds_within_the_largest(tmp_path):
    store = Store(tmp_path, memory=400_000, disk=0)
    store.cache.models["plain"].limit = 100_000
    for number in range(9):
        for model in MODELS:
            store.turn(model, text(1000, number))
    assert 0 < store.cache.models["plain"].tree.size <= 100_000 < store.cache.models["hybrid"].tree.size


def test_storing_and_finding_look_at_no_other_files(tmp_path, monkeypatch):
    store, scandir, listed = Store(tmp_path, memory=1, disk=400_000), os.scandir, []
    store.turn("plain", text(600, "first"))
    monkeypatch.setattr("os.scandir", lambda folder: listed.append(folder) or scandir(folder))
    for number in range(20):
        store.turn("plain", text(600, number))
    assert set(listed) == {tmp_path}
    assert store.cached("plain", text(600, "first")) == 0, "it was meant to be evicted"


def test_servers_that_share_a_folder_see_each_others_files_and_keep_one_limit(tmp_path):
    first, second = (Store(tmp_path, memory=1, disk=400_000) for _ in range(2))
    for number in range(10):
        for writer, reader in ((first, second), (second, first)):
            writer.turn("plain", chat := text(600, (number, writer is first)))
            for folder in tmp_path.iterdir():  # the file system's clock may not have ticked
                os.utime(folder, ns=(time.time_ns(),) * 2)
            assert reader.cached("plain", chat) == 600 and sum(writer.files.values()) <= 400_000
