"""A drafter may fail, be damaged or find its stored entries damaged. A reply stays the same."""

import itertools
import random
import shutil
from functools import cache

import pytest
from safetensors.numpy import load_file, save_file

from mlxserve.errors import EngineFailure, MlxserveError
from mlxserve.models.tensorfile import read_header
from mlxserve.runner.drafters.weights import DrafterWeights
from support import drafter_toys
from support.damage import damage, damage_bytes
from support.generated import SEED
from support.harness import ANSWER, QUESTION, Server, assert_matches_mlx_lm, filler, trial_size, until, user
from support.injected import METAL_ERROR, assert_survives_mlx_errors, scored_chat

DRAFTING = {"draft_tokens": 3, "prewarm": False}
KINDS = ["dflash", "mtp", "assistant"]
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The folders of a target and its drafter. An MTP head lies in its target's."""

    @cache
    def build(kind):
        target, drafter = (tmp_path_factory.mktemp(kind) / name for name in ("target", "drafter"))
        if kind == "mtp":
            return drafter_toys.build_qwen3_5(target, "sidecar"), None
        if kind == "dflash":
            return drafter_toys.build_qwen3(target), drafter_toys.build_dflash(drafter, version=2)
        return drafter_toys.build_gemma4(target), drafter_toys.build_assistant(drafter, ordered=True)

    return build


def start(target, drafter, **settings):
    return Server(target, draft_model=drafter and str(drafter), **DRAFTING | settings)


def assert_still_drafts(server):
    reply = server.chat([user("Anew")], thinking_budget=24)
    assert reply.content == ANSWER and reply["timings"]["draft_n_accepted"]


@pytest.mark.parametrize("kind", trial_size(KINDS[:1], KINDS))
def test_an_error_from_mlx_while_drafting_fails_one_request_at_most(serve, pair, kind):
    def requests_for(number):
        return [scored_chat([user(filler(length, f"{number} {length}"))]) for length in (10, 50)]

    reference = serve(pair(kind)[0], cache_size=0, speculate="off")
    with start(*pair(kind), speculate="model", prefill_size=32) as server:
        assert_survives_mlx_errors(server, reference, requests_for, trial_size(2, 14))
        assert_still_drafts(server)


@every_kind
def test_an_error_inside_the_drafter_fails_no_request(pair, monkeypatch, caplog, kind):
    def breaking(method, failing_call):
        calls = itertools.count(1)

        def faulty(*arguments):
            result = method(*arguments)  # first, so that the drafter's state has changed
            if next(calls) == failing_call:
                raise RuntimeError(METAL_ERROR)
            return result

        return faulty

    target, _ = pair(kind)
    cases = list(itertools.product(range(1, trial_size(2, 4)), ["draft", "remember"]))
    with start(*pair(kind), speculate="model", prefill_size=32) as server:
        drafter = server.runner._drafting.drafter
        for failing_call, name in cases:
            chats = [[user(filler(length, f"{name} {failing_call} {length}"))] for length in (10, 50)]
            with monkeypatch.context() as patch:
                patch.setattr(drafter, name, breaking(getattr(drafter, name), failing_call))
                replies = server.at_once(
                    lambda row, chats=chats: server.chat(chats[row], thinking_budget=9), 2
                )
                until(lambda: server.is_idle)
            for chat, reply in zip(chats, replies, strict=True):
                assert (reply.reasoning_tokens, reply.content) == (9, ANSWER)
                later = assert_matches_mlx_lm(server, target, [*chat, reply.message, *QUESTION])
                assert later.cached >= reply.total_tokens - 1
        assert caplog.text.count("Drafting failed") == len(cases)
        assert_still_drafts(server)


@every_kind
def test_a_damaged_drafter_is_refused_by_name_or_changes_no_reply(pair, tmp_path, kind):
    (target, drafter), chance = pair(kind), random.Random(SEED)
    for number in range(trial_size(2, 16)):
        copy = shutil.copytree(drafter or target, tmp_path / f"damaged-{number}")
        names = ["config.json", "model.safetensors"] if drafter else ["mtp.safetensors"]
        print(change := damage(copy / chance.choice(names), chance))
        try:
            with start(target, copy) if drafter else start(copy, None) as server:
                assert_matches_mlx_lm(server, target, QUESTION)
        except MlxserveError as error:
            assert drafter, f"a head that nobody asked for kept its model from serving: {error}"
            assert copy.name in str(error) and not isinstance(error, EngineFailure), change


def test_an_assistant_cannot_draft_a_token_that_is_not_in_the_vocabulary(pair, tmp_path):
    """MLX checks no index, so the model would read whatever lies beyond its embeddings."""
    target, drafter = pair("assistant")
    file = shutil.copytree(drafter, tmp_path / "drafter") / "model.safetensors"
    tensors = load_file(file)
    ordering = tensors["masked_embedding.token_ordering"]
    ordering += len(ordering)
    save_file(tensors, file)
    with pytest.raises(MlxserveError, match="token_ordering"), start(target, file.parent):
        pass


def test_a_found_head_that_cannot_be_read_is_left_out(pair, monkeypatch, caplog):
    def load(_weights):
        yield
        raise RuntimeError("[read] Unable to read from file.")

    monkeypatch.setattr(DrafterWeights, "load", load)
    with start(*pair("mtp")) as server:
        assert_matches_mlx_lm(server, pair("mtp")[0], QUESTION)
    assert "Unable to read" in caplog.text


def damage_a_drafters_tensor(file, chance):
    with file.open("r+b") as opened:
        tensors = [at for name, at in read_header(opened)[1].items() if name.startswith("drafter-")]
        opened.seek(chance.choice(tensors).offset)
        opened.write(b"\xff" * 8)


@pytest.mark.parametrize("kind", trial_size(KINDS[:1], KINDS[:2]))  # an assistant stores nothing
def test_damaged_disk_entries_with_a_drafters_tensors_are_computed_again(pair, tmp_path, caplog, kind):
    (target, _), chance, chat = pair(kind), random.Random(SEED), [user(filler(640))]
    with start(*pair(kind), speculate="model", cache_dir=tmp_path / "cache") as server:

        def ask_and_unload():
            reply = assert_matches_mlx_lm(server, target, chat)
            server.http.post("/api/generate", json={"keep_alive": 0})
            until(lambda: not server.http.get("/v1/status").json()["loaded"])
            return reply

        ask_and_unload()
        for number in range(trial_size(1, 4)):
            file = chance.choice(sorted((tmp_path / "cache").glob("*/s*.safetensors")))
            (damage_bytes if number % 2 else damage_a_drafters_tensor)(file, chance)
            ask_and_unload()
        assert ask_and_unload().cached > 512
        assert_still_drafts(server)
    assert "Drafting failed" not in caplog.text
