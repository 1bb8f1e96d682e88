"""Past a limit, a request is refused without the work, and no client can use up what others need."""

import contextlib
import json
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from mlx_lm.utils import load_tokenizer
from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from mlxserve.api.schemas.parsing import parse_json
from mlxserve.chat.render.template import ChatTemplate
from mlxserve.core.json_schema import SchemaWalker
from mlxserve.errors import RequestError
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.output.grammar.json_rules import ArgumentRules
from mlxserve.output.grammar.matcher import Matchers
from mlxserve.system.host import raise_file_limit
from support.harness import ANSWER, QUESTION, TOOLS, ServerProcess, deltas, until, user
from support.oversized import body_of, hostile_schemas, past_a_limit, schema

CONTEXT = 32768


def test_what_is_past_a_limit_is_refused_without_tokenising_it_all(thinker, monkeypatch):
    vocabulary, encoded = thinker.spec.vocabulary, []
    for name in ("encode", "encode_text"):
        encode = getattr(vocabulary, name)
        monkeypatch.setattr(
            vocabulary, name, lambda text, encode=encode, **how: encoded.append(text) or encode(text, **how)
        )
    for name, path, fields, words in past_a_limit(CONTEXT):
        encoded.clear()
        response = thinker.http.post(path, json=body_of(fields))
        assert (response.status_code, words in response.text) == (400, True), f"{name}: {response.text}"
        assert sum(map(len, encoded)) <= 200_000, name
    assert thinker.chat(thinking_budget=0).content == ANSWER


def test_counting_far_past_the_context_is_an_estimate(shared_thinker):
    body = {"messages": [user("word " * 6 * CONTEXT)]}
    count = shared_thinker.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert count == pytest.approx(30 * CONTEXT, rel=0.01)


def test_no_schema_crashes_the_server_or_harms_another_reply(serve, toy):
    server = serve(toy("plain", "runaway", num_hidden_layers=1, max_position_embeddings=2**18))
    stream, reply_id = server.start_thinking(**schema(const="unharmed"))
    for name, path, fields, words in hostile_schemas():
        response = server.http.post(path, json=body_of(fields))
        assert (response.status_code, words in response.text) == (400, True), f"{name}: {response.text}"
    server.http.post(f"/v1/requests/{reply_id}/answer-now")
    assert "".join(deltas(list(stream), "content")) == '"unharmed"'


def test_schemas_leave_no_process_behind_and_outlive_their_host(thinker):
    matchers = thinker.spec.matchers
    for number in range(2):
        assert thinker.chat(**schema(const=number), thinking_budget=1).content == str(number)
        assert thinker.post(**schema(type="nonsense")).status_code == 400
        host = matchers._host._process
        until(lambda host=host: not psutil.Process(host.pid).children())
        host.kill()
        host.wait()


def test_slow_schemas_hold_up_no_other_request(thinker, monkeypatch):
    released, start = threading.Event(), Matchers.start
    monkeypatch.setattr(Matchers, "start", lambda *arguments: released.wait(60) and start(*arguments))
    with ThreadPoolExecutor(40) as pool:
        slow = [pool.submit(thinker.chat, **schema(const=1), enable_thinking=False) for _ in range(40)]
        until(lambda: len(thinker.scheduler.waiting) == 40)
        assert thinker.chat(thinking_budget=0).content == ANSWER and not any(reply.done() for reply in slow)
        released.set()
    assert {reply.result().content for reply in slow} == {"1"}


def test_long_conversations_hold_up_no_short_chat(serve, small_toy, monkeypatch):
    server, released, render = serve(small_toy()), threading.Event(), ChatTemplate.render

    def slow_if_long(template, request, thinking):
        return (len(request.messages) == 1 or released.wait(60)) and render(template, request, thinking)

    monkeypatch.setattr(ChatTemplate, "render", slow_if_long)
    with ThreadPoolExecutor(12) as pool:
        slow = [pool.submit(server.post, [user("a")] * 201, max_tokens=1) for _ in range(12)]
        until(lambda: server.daemon.engine._preparing == 12)
        assert server.chat(thinking_budget=0).content == ANSWER and not any(each.done() for each in slow)
        released.set()


def test_a_text_that_the_tokenizer_gives_up_on_is_refused(small_toy, capfd):
    tokenizer = load_tokenizer(small_toy())
    tokenizer.backend_tokenizer.pre_tokenizer = Split(Regex("(a|aa)+b"), "isolated")  # it backtracks
    vocabulary = Vocabulary.of(tokenizer)
    for encode in (vocabulary.encode, vocabulary.encode_text):
        with pytest.raises(RequestError, match="tokenizer cannot read"):
            encode("a" * 40 + "cb")
        assert "panicked" in capfd.readouterr().err


def test_a_long_text_of_few_tokens_is_served(serve, toy):
    server = serve(toy(num_hidden_layers=1, controls=("w" * 20,), max_position_embeddings=4096))
    assert server.score([{"role": "user", "content": "w" * 20 * 4000}]).prompt_tokens < 4096


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_a_body_may_have_as_many_separators_as_the_limit(shared_thinker, monkeypatch, encoding):
    body = json.dumps({"messages": QUESTION, "thinking_budget": 0}).encode(encoding)
    monkeypatch.setattr("mlxserve.api.limits.MAX_JSON_SEPARATORS", 5)
    assert shared_thinker.http.post("/v1/chat/completions", content=body).status_code == 200
    monkeypatch.setattr("mlxserve.api.limits.MAX_JSON_SEPARATORS", 4)
    assert "too many commas" in shared_thinker.http.post("/v1/chat/completions", content=body).text


@pytest.mark.parametrize("number", ["1e999", "-1E+400", "1" * 400 + ".0"])
def test_a_number_that_overflows_is_refused(number):
    with pytest.raises(RequestError, match="out of range"):
        parse_json(b'{"a": [{"b": %b}]}' % number.encode())


def test_hosted_tools_cost_a_few_log_lines_and_only_once(shared_thinker, caplog):
    caplog.set_level("INFO", "mlxserve")
    hosted = [{"type": f"hosted{number}"} for number in range(1000)]
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
        fields = {"tools": hosted, "input": [*hosted, *QUESTION], "thinking_budget": 0}
        assert shared_thinker.http.post(path, json=body_of(fields)).status_code == 200
        assert caplog.text.count("Dropping") == 8


def test_a_full_queue_refuses_whatever_would_take_work(serve, small_toy):
    server = serve(small_toy("plain", "runaway"), max_queue=1)
    stream, _ = server.start_thinking(tools=TOOLS)
    for path in ("/v1/chat/completions", "/v1/messages/count_tokens", "/api/generate"):
        response = server.http.post(path, json=body_of({}))
        assert (response.status_code, response.headers["retry-after"]) == (429, "5")
    stream.close()


def test_a_body_that_is_too_large(shared_thinker, monkeypatch):
    monkeypatch.setattr("mlxserve.api.limits.MAX_BODY_BYTES", 1000)
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        assert shared_thinker.http.post("/v1/chat/completions", content=content).status_code == 413


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"POST /v1/chat/completions HTTP/1.1\r\nHo",
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
    ],
)
def test_a_client_that_never_finishes_its_request_is_dropped(shared_thinker, monkeypatch, sent):
    monkeypatch.setattr("mlxserve.api.transport.server.CLIENT_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr("mlxserve.api.limits.UPLOAD_SECONDS", 0.1)
    with connect(shared_thinker) as client:
        client.sendall(sent)
        assert client.makefile("rb").read()[:12] == (b"HTTP/1.1 408" if sent.endswith(b"{") else b"")


def test_a_client_that_stalls_in_its_second_request_is_dropped(shared_thinker, monkeypatch):
    monkeypatch.setattr("mlxserve.api.transport.server.CLIENT_TIMEOUT_SECONDS", 0.3)
    with connect(shared_thinker) as client:
        client.sendall(b"HEAD /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert client.recv(4096).startswith(b"HTTP/1.1 200")
        client.sendall(b"GET /hea")  # which stops uvicorn's own timer
        assert client.recv(4096) == b""


def test_a_client_that_waits_for_a_slow_reply_is_kept(serve, small_toy, monkeypatch):
    server = serve(small_toy("plain", "runaway"), speculate="off")
    monkeypatch.setattr("mlxserve.api.transport.server.CLIENT_TIMEOUT_SECONDS", 0.3)
    response = httpx.post(
        f"{server.url}/v1/chat/completions",
        json=body_of({"thinking_seconds": 0.75, "temperature": 0}),
        timeout=60,
        trust_env=False,
    )
    assert response.json()["choices"][0]["message"]["content"] == ANSWER


def test_idle_connections_do_not_use_up_the_files_that_macos_allows_at_first(small_toy):
    raise_file_limit()  # for this end of the connections
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}))"
    command = [sys.executable, "-c", f"{limit}; import mlxserve.__main__"]
    with ServerProcess(small_toy(), command=command) as server, contextlib.ExitStack() as idle:
        process = psutil.Process(server.process.pid)
        for count in range(1, 401):
            idle.enter_context(connect(server))
            if count % 100 == 0:  # a Mac's backlog holds 128
                until(lambda count=count: process.num_fds() > count, 20)
        assert server.chat(thinking_budget=0).content == ANSWER


def test_options_that_share_a_reference_are_walked_once(monkeypatch):
    root = {
        "anyOf": [{"$ref": "#/$defs/a"} for _ in range(100)],
        "$defs": {"a": {"anyOf": [{} for _ in range(100)]}},
    }
    walked, find_types = [], SchemaWalker._find_types
    monkeypatch.setattr(SchemaWalker, "_find_types", lambda *given: walked.append(1) or find_types(*given))
    rules = ArgumentRules("tool", root, is_strict=False)
    rules.name_for(root)
    assert rules.definitions() and 100 <= len(walked) < 500
