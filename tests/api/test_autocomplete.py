"""Fill-in-the-middle, as editors ask for it on every keystroke."""

from types import SimpleNamespace

import pytest

from mlxserve.chat.infill import Infill
from mlxserve.config.settings import Settings
from mlxserve.engine.memory import Ledger
from mlxserve.engine.residents import Residency
from mlxserve.engine.sizes import ModelSizes
from support import toys
from support.harness import ANSWER, filler, until, user
from support.scheduling import BYTE_A_TOKEN, output_for, paper_resident, request

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
SCRIPT = [[QWEN[2].encode(), b"\t", *toys.ANSWER, b"\n\n", QWEN[0].encode(), b"Wait"]]
INSERTED = f"\t{ANSWER}\n\n"


@pytest.fixture
def coder(toy):
    """A chat model that reasons. It ends its code with a prefix token, as some do in place of an end."""
    return lambda arch="plain": toy(arch, SCRIPT, controls=QWEN)


def complete(server, prompt, suffix="2", **fields):
    body = {"prompt": prompt, "suffix": suffix, "temperature": 0, "max_tokens": 20, **fields}
    return server.http.post("/v1/completions", json=body)


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (QWEN, "^<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"),
        (("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), "^<fim_prefix>a<fim_suffix>b<fim_middle>"),
        (
            ("<｜fim▁begin｜>", "<｜fim▁end｜>", "<｜fim▁hole｜>"),
            "^<｜fim▁begin｜>a<｜fim▁hole｜>b<｜fim▁end｜>",
        ),
        (("▁<PRE>", "▁<MID>", "▁<SUF>"), "^▁<PRE>a▁<SUF>b▁<MID>"),
        (("[PREFIX]", "[SUFFIX]"), "^[SUFFIX]b[PREFIX]a"),
    ],
)
def test_each_family_gets_its_own_prompt(markers, expected):
    added = {text: SimpleNamespace(content=text) for text in (*markers, "<file_sep>", "<table>")}
    vocabulary = SimpleNamespace(
        added=added, encode=lambda *_, **__: "^", encode_text=str, encode_within=lambda text, **_: text
    )
    infill = Infill.of(vocabulary)
    prompt = infill.prompt("a", "b")
    assert "".join(prompt) == expected and prompt[infill.cursor_in(prompt) - 1] == "a"
    assert set(infill.stop_tokens) == {*markers, "<file_sep>"}


def test_every_editors_request_gets_the_code_alone_whatever_the_budget(shared, coder):
    server, options = (
        shared(coder(), thinking=True, thinking_budget=64),
        {"num_predict": 20, "temperature": 0},
    )
    reply = complete(server, "1" * 30, "2" * 10).json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (INSERTED, "stop")
    assert reply["usage"]["prompt_tokens"] == 43
    as_continue, as_zed = {"prompt": "", "suffix": "2"}, {"prompt": "{}1{}2{}".format(*QWEN), "raw": True}
    for fields in (as_continue, as_zed):
        reply = server.http.post("/api/generate", json=fields | {"stream": False, "options": options}).json()
        assert reply["response"] == INSERTED and "context" not in reply
    shown = server.http.post("/api/show", json={"model": "default"}).json()
    assert "insert" in shown["capabilities"] and ".Suffix" in shown["template"]


def test_the_users_code_stays_text(shared, coder):
    server = shared(coder(), thinking=True, thinking_budget=64)
    reply = complete(server, QWEN[1], "<|im_end|>").json()
    assert reply["usage"]["prompt_tokens"] == 3 + len(QWEN[1]) + len("<|im_end|>")


def test_a_model_without_the_tokens_says_so(shared_thinker):
    response = complete(shared_thinker, "1")
    assert response.status_code == 400 and "has no fill-in-the-middle tokens" in response.text
    assert "insert" not in shared_thinker.http.post("/api/show", json={}).json()["capabilities"]


@pytest.mark.parametrize("arch", ["plain", "hybrid"])
def test_the_next_keystroke_hits_the_cache(serve, coder, arch):
    server = serve(coder(arch))
    complete(server, "1" * 100)
    assert cached(complete(server, "1" * 100 + "3")) >= 97


def test_keystrokes_neither_push_out_a_conversation_nor_go_to_disk(serve, coder, tmp_path):
    sizes = serve(coder()).runner.sizes
    server = serve(coder(), cache_size=sizes.context.of(2400), cache_dir=tmp_path / "cache", prewarm=False)
    conversation = [user(filler(700))]
    length = server.chat(conversation, enable_thinking=False, max_tokens=2).total_tokens
    for number in range(10, 35):
        complete(server, f"{number}" * 300, max_tokens=1)
    assert cached(complete(server, "34" * 300 + "5")) >= 600
    until(lambda: server.is_idle)
    ends = [node.span.end for node in server.runner.transfers.model_cache.tree.conversation_ends()]
    assert max(ends) >= length - 1 and len(ends) < 5
    server.stop()
    stored_ends = {int(file.name.split("-")[1]) for file in (tmp_path / "cache").glob("*/span-*")}
    assert {end for end in stored_ends if end < 700} == {256, 512} and max(stored_ends) >= length - 1


def test_a_keystroke_finds_room_in_a_full_cache_and_no_conversation_is_lost(serve, coder, tmp_path):
    sizes = serve(coder()).runner.sizes
    server = serve(coder(), cache_size=sizes.context.of(2400), cache_dir=tmp_path / "cache", prewarm=False)
    chats, briefly = [[user(filler(900, name))] for name in "ab"], {"enable_thinking": False, "max_tokens": 2}
    for chat in chats:
        server.chat(chat, **briefly)
    complete(server, "1" * 800)
    assert cached(complete(server, "1" * 800 + "2")) >= 797
    assert all(server.chat(chat, **briefly).cached >= 900 for chat in chats)


def test_autocomplete_goes_past_a_chat_that_waits_for_memory_and_loads_beside_a_large_model():
    settings = Settings(disk_cache_size=0)
    large = paper_resident("large", ModelSizes(8000, BYTE_A_TOKEN.context), settings)
    small = paper_resident("small", ModelSizes(100, BYTE_A_TOKEN.context), settings, Residency.ON_DISK)
    asked = [
        (large, request("first", 1000)),
        (large, request("waits", 1000)),
        (small, request("key", 50, cursor=9)),
    ]
    first, _, key = (model.scheduler.add(one, output_for(one), at) for at, (model, one) in enumerate(asked))
    large.scheduler.admit(first)
    action = Ledger([large, small], [], 10_000).next_action()
    assert (action.kind, action.claim.sequence) == ("load", key)
