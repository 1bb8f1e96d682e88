"""`mlxserve bench --sweep` reads its questions, and marks what the model answered."""

import json
from functools import partial

import pytest
from click.testing import CliRunner

from mlxserve.cli.app import mlxserve
from mlxserve.cli.bench.quiz import MAX_FILE_BYTES, SCORED, Question, read_questions
from mlxserve.cli.bench.sweep import Run, compare_when_sure, sweep
from mlxserve.cli.client import Client
from mlxserve.errors import MlxserveError
from support import toys

LINES = [{"question": "6 * 7?", "answer": "Forty two"}, {"question": "Größe\u2028?", "answer": [7, "sieben"]}]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


def test_a_users_own_questions(small_toy, cli, tmp_path):
    (file := tmp_path / "mine.jsonl").write_text(TEXT)
    flags = ["--sweep", "4,9", "--questions", file, "--reasoning-budget-message", "Stop"]
    run = cli("bench", "--model", small_toy("plain", "runaway"), *flags)
    report = json.loads(run.stdout)
    rows = [report["no_thinking"], *report["results"]]
    assert [(row["mode"], row["budget"], row["message"]) for row in rows] == [
        ("no thinking", None, ""),
        *((mode, n, message) for n in (4, 9) for mode, message in (("plain cut", ""), ("paced", "Stop"))),
    ]
    assert [(row["right"], row["finished_promptly"], row["unfinished"]) for row in rows[:2]] == [
        (1, 2, 0)
    ] * 2
    assert [row["tokens"] for row in rows[:2]] == [2 * (len(toys.ANSWER) + 1), 2 * (len(toys.ANSWER) + 8)]
    plain, paced = (row["replies"][0]["thought"] for row in rows[1:3])
    assert plain.startswith("Okay") and paced.startswith("Room is short") and paced.endswith("\nStop")
    assert "plain cut at 9" in run.stderr


def test_the_built_in_questions_are_two_separate_parts():
    parts = [read_questions(SCORED), read_questions(SCORED.with_name("tuning.jsonl"))]
    assert len({each.question for part in parts for each in part}) == sum(map(len, parts)) >= 48


@pytest.mark.parametrize(
    ("answer", "reply", "is_right"),
    [
        (1776, "1776", True),
        (1776, "Not 7, but **1,776**.", True),
        ("1776", "\\boxed{1776.0}", True),
        (1776, "1776.5", False),
        (1776, "1776, or rather 7", False),
        (1776, "No idea.", False),
        (-199, "144 - 343 = \N{MINUS SIGN}199", True),
        (-199, "199", False),
        (199, "343-199", True),
        (97, "还剩97个。", True),
        (-199, "答案是-199", True),
        (1776, "\\boxed{1{,}776}", True),
        (126, "126 m^2", True),
        ("(E)", "It is\n\\boxed{\\text{E}}", True),
        ("E", "\\boxed{E}", True),
        ("(E)", "\\boxed{A}", False),
        (0.5, "About .5", True),
        (12345678901, "12345678902", False),
        ("east", "north-east", False),
        ("да", "когда нет", False),
        ("on", "**On**.", True),
        ("on", "Only off", False),
        ("Zoe", "Max, Zoe, Eli.\n\nSo it is Max.\n$$", False),
        (["tungsten", "wolfram"], "Wolfram", True),
        ("北京", "是北京。", True),
    ],
)
def test_marking(answer, reply, is_right):
    assert Question(question="?", answer=answer).is_answered_by(reply) == is_right


@pytest.mark.parametrize(
    ("length", "finish_reason", "counts"),
    [
        (16, "stop", (1, 1, 1, 0)),
        (17, "stop", (0, 0, 1, 0)),
        (41, "stop", (0, 0, 0, 1)),
        (2, "length", (0, 0, 0, 1)),
    ],
)
def test_an_answer_must_end_to_count(length, finish_reason, counts):
    def chat(_body):
        choice = {"message": {"content": "7"}, "finish_reason": finish_reason}
        return {
            "choices": [choice | {"logprobs": {"content": [{}] * length}}],
            "usage": {"completion_tokens": 5},
            "thinking": {"tokens": 0, "ended_by": None},
            "timings": {},
        }

    [row] = sweep(chat, [Run("no thinking", None, {})], [Question(question="?", answer=7)], room=40)
    assert (row["right_promptly"], row["finished_promptly"], row["right"], row["unfinished"]) == counts


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"\n{TEXT} \n".replace("\n", "\r\n").encode(),
        TEXT[:-1].encode(),
    ],
    ids=["bom", "utf-16", "crlf and blank lines", "no last newline"],
)
def test_a_file_as_editors_save_it(tmp_path, saved):
    (file := tmp_path / "mine.jsonl").write_bytes(saved)
    assert read_questions(file) == [Question(**line) for line in LINES]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (TEXT + "\n{'question': 1}", "line 4: Invalid JSON"),
        (TEXT + '{"answer": 1}', "line 3: question: Field required"),
        ('{"question": "?"}', "line 1: answer: Field required"),
        ('{"question": " ", "answer": 1}', "line 1: question"),
        *(
            (f'{{"question": "?", "answer": {bad}}}', "line 1: answer must be")
            for bad in ("true", "[]", '""', "NaN", '"a\\nb"')
        ),
        (json.dumps(LINES), "line 1: Input should be an object"),
        ("\n", "has 0 questions"),
        (TEXT * 501, "has 1002 questions; give 1 to 1000"),
        (" " * (MAX_FILE_BYTES + 1), "over the limit of 2.0 MB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, complaint):
    (file := tmp_path / "mine.jsonl").write_text(content)
    with pytest.raises(MlxserveError, match=complaint):
        read_questions(file)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--questions", "a"], "needs --sweep"),
        (["--sweep", "x"], "commas"),
        (["--sweep", "4", "--questions", "a"], "Cannot read a"),
    ],
)
def test_bad_flags_are_refused_before_any_model_is_fetched(flags, complaint):
    with pytest.raises(MlxserveError, match=complaint):
        CliRunner().invoke(mlxserve, ["bench", *flags], catch_exceptions=False)


def test_stopping_when_sure_is_compared_with_a_plain_cut_of_the_same_cost(shared, small_toy):
    server, questions = shared(small_toy("plain", "sure")), [Question(**line) for line in LINES]
    chat = partial(Client(server.url).call, "/v1/chat/completions")
    whole, sure, cut = compare_when_sure(chat, 400, questions, room=16)
    assert [row["replies"][0]["ended_by"] for row in (whole, sure, cut)] == ["budget", "sure", "budget"]
    assert 800 == whole["thinking_tokens"] > sure["thinking_tokens"] == cut["thinking_tokens"]
    assert whole["right"] == sure["right"] == cut["right"] == 1
