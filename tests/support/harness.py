"""A server to test, a client for it, and what the toy models are known to say."""

import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import httpx
import mlx.core as mx
import mlx_lm
import pytest

from mlxserve.config.settings import Settings
from mlxserve.daemon import Daemon
from mlxserve.engine.commands import AddRequest
from mlxserve.errors import MlxserveError
from support import toys

ANSWER = b"".join(toys.ANSWER).decode()
KINDS = ["plain", "hybrid", "sliding"]
COMMAND = [sys.executable, "-m", "mlxserve"]
# One token too many or too few in a cache moves a log-probability by about 1e-2.
TOLERANCE = 2e-3
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # a default one reads every certificate on the machine


def user(text):
    return {"role": "user", "content": text}


QUESTION = [user("What is six times seven?")]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


class Client:
    def __init__(self, url, timeout=120):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=timeout, trust_env=False, verify=_NO_TLS)

    def post(self, messages=QUESTION, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0, **fields})

    def chat(self, messages=QUESTION, **fields):
        response = self.post(messages, **fields)
        assert response.status_code == 200, response.text
        return Reply(response.json())

    def stream(self, messages=QUESTION, **fields):
        body = {"messages": messages, "temperature": 0, "stream": True, **fields}
        body["stream_options"] = {"include_usage": True}
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])

    def start_thinking(self, messages=QUESTION, **fields):
        """A stream that has begun to think, and its id."""
        stream = self.stream(messages, **fields)
        while not deltas([chunk := next(stream)], "reasoning_content"):
            pass
        return stream, chunk["id"]

    def score(self, messages):
        """A reply whose log-probabilities show any error in the context."""
        return self.chat(messages, enable_thinking=False, top_logprobs=5, max_tokens=3)

    def is_healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False


class Server(Client):
    def __init__(self, model, *, wait=True, timeout=120, **settings):
        self.daemon = Daemon(Settings(model=str(model), **{"port": 0, **settings}))
        super().__init__(self.daemon.url, timeout)
        self.error = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        if wait:
            until(lambda: self.error or self.daemon.engine.health == "ok", timeout)
        if self.error:
            raise self.error

    def _run(self):
        try:
            self.daemon.run()
        except MlxserveError as error:
            self.error = error

    @property
    def scheduler(self):
        return self.daemon.core.pool.models[0].scheduler

    @property
    def runner(self):
        return self.daemon.core.pool.models[0].runner

    @property
    def cache(self):
        return self.daemon.device.cache

    @property
    def spec(self):
        return next(iter(self.daemon.registry.frontends.values())).model

    @property
    def is_idle(self):
        """Nothing runs, waits or is still to be stored."""
        return not self.daemon.engine.replies and self.daemon.core.heartbeat is None

    def at_once(self, ask, count):
        """Call `ask` with each number, so that all its first requests reach the engine between two steps."""
        core, held = self.daemon.core, []
        with ThreadPoolExecutor(count) as pool:
            with mock.patch.object(self.daemon.engine, "_send_to_core", held.append):
                replies = [pool.submit(ask, number) for number in range(count)]
                until(lambda: len(self.daemon.engine.replies) == count == sum(map(_is_a_request, held)))
            go = threading.Event()
            with mock.patch.object(core, "_handle", lambda one: go.wait() and type(core)._handle(core, one)):
                for command in held:
                    core.send(command)
                go.set()
            return [reply.result() for reply in replies]

    def stop(self):
        self.daemon.stop()
        self._thread.join(60)
        assert not self._thread.is_alive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()


def _is_a_request(command):
    return isinstance(command, AddRequest) and not command.request.is_prewarm


class ServerProcess(Client):
    """For what needs a process of its own: signals, and memory as the system sees it."""

    def __init__(self, model, *flags, command=COMMAND, timeout=120, **options):
        port = free_port()
        super().__init__(f"http://127.0.0.1:{port}", timeout)
        words = [*command, "--model", model, "--port", port, *flags]
        self.process = subprocess.Popen(list(map(str, words)), stdin=subprocess.DEVNULL, **options)
        until(lambda: self.process.poll() is not None or self.is_healthy(), timeout)
        assert self.process.poll() is None, "the server exited"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.wait(60)


class Reply(dict):
    message = property(lambda self: self["choices"][0]["message"])
    content = property(lambda self: self.message["content"])
    reasoning = property(lambda self: self.message.get("reasoning_content") or "")
    finish_reason = property(lambda self: self["choices"][0]["finish_reason"])
    ended_by = property(lambda self: self["thinking"]["ended_by"])
    reasoning_tokens = property(lambda self: self["usage"]["completion_tokens_details"]["reasoning_tokens"])
    cached = property(lambda self: self["usage"]["prompt_tokens_details"]["cached_tokens"])
    prompt_tokens = property(lambda self: self["usage"]["prompt_tokens"])
    total_tokens = property(lambda self: self["usage"]["total_tokens"])

    @property
    def calls(self):
        functions = [call["function"] for call in self.message.get("tool_calls", [])]
        return [(function["name"], json.loads(function["arguments"])) for function in functions]

    @property
    def top_logprobs(self):
        tokens = self["choices"][0]["logprobs"]["content"]
        return [top["logprob"] for token in tokens for top in token["top_logprobs"]]


def trial_size(usual, full):
    return full if os.environ.get("STRESS") else usual


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_cli(*words, **options):
    return subprocess.run(
        [*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=120, **options
    )


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def prewarmed(server):
    """Whether some entry ends in the header of a user's turn that follows an answer."""
    piece = server.spec.vocabulary.piece
    nodes = list(server.runner.transfers.model_cache.tree._parts)
    endings = (b"".join(piece(key) for key in node.tokens.tolist() if key >= 0) for node in nodes)
    return any(ending.endswith(b"<|im_end|>\n<|im_start|>user") for ending in endings)


def deltas(chunks, field):
    found = (chunk["choices"][0]["delta"].get(field) for chunk in chunks if chunk.get("choices"))
    return [delta for delta in found if delta]


def first_thoughts(budget, strip=True):
    """The toy's reasoning cut at `budget`, and its length once a split character is finished."""
    while True:
        try:
            text = b"".join(toys.REASONING[:budget]).decode()
            return text.strip() if strip else text, budget
        except UnicodeDecodeError:
            budget += 1


def filler(tokens, tag=""):
    """Text of about this many toy tokens."""
    return (tag + " ".join(f"item {i * 7919 % 1000}" for i in range(tokens)))[:tokens]


@cache
def plain_model(folder):
    return mlx_lm.load(str(folder))


def plain_logprobs(model, tokenizer, prompt, answer):
    """The five best at each token of `answer`, from one pass through mlx-lm."""
    tokens = prompt + tokenizer.encode(answer, add_special_tokens=False)
    logits = model(mx.array([tokens]))[0, len(prompt) - 1 : -1].astype(mx.float32)
    return (
        (-mx.sort(mx.logsumexp(logits, axis=-1, keepdims=True) - logits, axis=-1))[:, :5].flatten().tolist()
    )


def assert_same_scores(reply, expected, tolerance=TOLERANCE):
    """A toy's text stays right even if its state is all zeros, so only this shows that a state was kept."""
    assert reply.top_logprobs == pytest.approx(expected.top_logprobs, abs=tolerance) and reply.top_logprobs


def assert_matches_mlx_lm(server, folder, messages, tolerance=TOLERANCE):
    """Compare the best log-probabilities at each answer token with one plain pass through mlx-lm."""
    reply = server.chat(messages, enable_thinking=False, logprobs=True, top_logprobs=5)
    model, tokenizer = plain_model(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    assert reply.prompt_tokens == len(prompt)
    assert reply.top_logprobs == pytest.approx(
        plain_logprobs(model, tokenizer, prompt, ANSWER), abs=tolerance
    )
    return reply
