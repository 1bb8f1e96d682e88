"""Generated bad input. `make stress` runs it at full size, and SEED picks another sample."""

import random
from collections import Counter

import pytest

from mlxserve.config.sources import config_file, load_configuration
from mlxserve.core.request import Tool
from mlxserve.errors import MlxserveError
from mlxserve.models.tensorfile import read_header
from mlxserve.output.assembler import ReplyAssembler
from mlxserve.output.tools.reader import ToolSyntax
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.plan import Allowance
from mlxserve.thinking.processor import AnswerRules, ThinkingBudgetProcessor
from mlxserve.thinking.protocols import HARMONY, BlockStyle, ReasoningProtocol
from support.apis import APIS
from support.generated import ROUTES, SEED, assert_survives_mutations, mutated
from support.harness import ANSWER, CITY, QUESTION, trial_size
from support.scripted import FORMATS_BY_NAME, Pieces, answer_to, play

ROME = ("f", {"city": "Rome", "days": [1, 2]})


def test_no_request_gets_a_5xx_or_hangs(serve, toy):
    server = serve(
        toy("hybrid", max_position_embeddings=1024, num_hidden_layers=2),
        max_tokens=16,
        max_concurrency=8,
        cache_size="50MB",
    )
    outcomes = assert_survives_mutations(server, ROUTES, trial_size(300, 10_000))
    assert outcomes[200] > 0.15 * (outcomes.total() - outcomes[404])  # a 404 is for a mutated model name
    assert server.chat(thinking_budget=3).content == ANSWER


@pytest.mark.parametrize("api", APIS)
def test_any_pacing_keeps_the_budget_and_leaves_an_answer(shared_runaway, api):
    chance, client, num_served = random.Random(f"{SEED} {api.path}"), api(shared_runaway), 0
    parts = ["", " ", "\n", "Go.", "{budget}", "{", "{0}", "%s", "\0", "🤔", "\ufdd1", "word " * 20]
    parts += ["<think>", "</think>", "<tool_call>", "<|im_end|>"]

    def message():
        return chance.choice([None, "".join(chance.choices(parts, k=chance.randint(1, 3)))])

    def ask(**fields):
        try:
            return client.ask(QUESTION, **fields)
        except api.error as error:
            assert getattr(error, "status_code", None) == 400, fields
            return None

    for _ in range(trial_size(5, 60)):
        budget = chance.choice([0, 1, 2, 7, 15, 30])
        fields = {
            "thinking_budget": budget,
            "limit": budget + chance.choice([2, 12, 60, 300]),
            "thinking_opening_message": message(),
            "reasoning_budget_message": message(),
            "thinking_cut": chance.choice([None, "exact", "sentence"]),
            "thinking_seconds": chance.choice([None, None, 0, 1e-9, 0.01]),
            "stream": chance.random() < 0.5,
            "tools": chance.random() < 0.2,
        }
        if turn := ask(**fields, pace_thinking=True):
            num_served += 1
            assert turn.report["tokens"] <= budget + 3, fields  # a character is finished
            assert turn.content and ANSWER.startswith(turn.content) and not turn.calls, fields
        else:
            assert not ask(**fields), f"pacing caused a refusal of {fields}"
    assert num_served


def test_no_path_or_header_gets_a_5xx(shared_thinker):
    chance, statuses = random.Random(SEED), set()
    paths = ["/", "/static/", "/v1/models/", "/v1/requests/", "/api/", "/health", "/metrics", "/v1/status"]
    paths += ["/v1/responses/", "/v1/embeddings", "/v2/rerank", "/v1/models?task="]
    parts = [
        "",
        "%00",
        "%ff%fe",
        "..%2f..%2fcli.py",
        "a/b",
        "x" * 5000,
        "/answer-now",
        "[",
        "]",
        ":",
        "://",
        "null",
    ]
    for _ in range(trial_size(200, 2000)):
        path = chance.choice(paths) + "".join(chance.choices(parts, k=chance.randrange(3)))
        name = chance.choice(["Host", "Origin", "Accept", "Authorization", "Access-Control-Request-Method"])
        headers = {
            name: chance.choice(["http://", "localhost", "é"]).encode() + chance.choice(parts).encode()
        }
        method = chance.choice(["GET", "GET", "HEAD", "POST", "DELETE", "OPTIONS"])
        statuses.add(
            shared_thinker.http.request(method, shared_thinker.url + path, headers=headers).status_code
        )
    assert {200, 403, 404} <= statuses and max(statuses) < 500


@pytest.mark.parametrize("name", FORMATS_BY_NAME)
def test_any_split_of_any_stream_gives_the_same_reply(name):
    chance, tool_format = random.Random(SEED), FORMATS_BY_NAME[name]
    protocol = HARMONY if name == "harmony" else ReasoningProtocol("spelled", "<muse>", "</muse>")
    reader, call = (
        ToolSyntax(tool_format, [Tool("f", "", CITY)]),
        tool_format.write([("f", {"city": "Zürich"})]),
    )
    words = [protocol.start, protocol.end, tool_format.start, tool_format.end, call, call[:-9], "STOP", "STO"]
    words += [" ", "\n", "a b", "🤔", "<", "{", '"', "```", tool_format.head]
    if protocol.headers:  # what follows the end of a block is forced, not chosen
        words = [HARMONY.headers.answer, *words[2:]]

    def reply_to(data, cuts):
        vocabulary = Pieces()
        machine = ThinkingBudgetProcessor(
            vocabulary, BlockStyle(protocol), Opening.UNOPENED, Allowance(), "", AnswerRules(reader)
        )
        reply = play(
            machine,
            vocabulary,
            vocabulary.split(data, cuts),
            assembler=ReplyAssembler(["STOP"], may_call=True),
        )
        return (
            reply.reasoning or "",
            reply.content,
            [(call.name, call.arguments) for call in reply.tool_calls],
        )

    for _ in range(trial_size(100, 600)):
        data = (chance.choice(["", protocol.start]) + "".join(chance.choices(words, k=6)) + ".").encode()
        expected = reply_to(data, range(1, len(data)))
        for count in (0, 3, len(data) // 3):
            assert (
                reply_to(data, chance.sample(range(1, len(data)), min(count, len(data) - 1))) == expected
            ), data


def damaged(call, tool_format, chance):
    fragments = ["", '"', "{", "}", "[" * 2000, "<", ">", "\n", "NaN", "\\ud800"]
    return mutated(call, chance, [*fragments, tool_format.head, tool_format.foot])


@pytest.mark.parametrize("name", FORMATS_BY_NAME)
def test_a_damaged_call_is_a_call_or_comes_back_whole(name):
    chance, tool_format = random.Random(SEED), FORMATS_BY_NAME[name]
    outcomes = Counter()
    for _ in range(trial_size(150, 3000)):
        text = damaged(tool_format.write([ROME]), tool_format, chance)
        whole, split = (answer_to(text, tool_format, [Tool("f", "", CITY)], each) for each in (None, chance))
        assert [(c.name, c.arguments) for c in whole.tool_calls] == [
            (c.name, c.arguments) for c in split.tool_calls
        ]
        assert whole.tool_calls or tool_format.has_header or whole.content == text.lstrip(), text
        outcomes[bool(whole.tool_calls)] += 1
    assert len(outcomes) == 2


def test_damaged_files_are_read_or_refused_by_name(toy, tmp_path):
    chance, outcomes = random.Random(SEED), Counter()
    weights = (toy(num_hidden_layers=1) / "model.safetensors").read_bytes()
    config = b'version = 1\nport = 1\nmodels_dir = ["~/a"]\ncache_size = "4GB"\n'
    config += b'[models."a/b"]\naliases = ["x"]\ntop_k = 3\n'
    fragments = [
        b"",
        b'"',
        b"[",
        b"]",
        b"{}",
        b"-",
        b"1e999",
        b"\xff",
        b"\\u0000",
        b"\n",
        b".",
        b"null",
        b"inf",
    ]
    config_file().parent.mkdir()
    for _ in range(trial_size(150, 3000)):
        (tmp_path / "weights").write_bytes(
            mutated(weights[:600], chance, [bytes([chance.randrange(256)])]) + weights[600:]
        )
        config_file().write_bytes(mutated(config, chance, fragments))
        with (tmp_path / "weights").open("rb") as file:
            for read, expected in (
                (lambda: read_header(file), ValueError),
                (lambda: load_configuration({}), MlxserveError),
            ):
                try:
                    outcomes[bool(read())] += 1
                except expected as error:
                    outcomes[bool(str(error)) and "refused"] += 1
    assert set(outcomes) == {True, "refused"}
