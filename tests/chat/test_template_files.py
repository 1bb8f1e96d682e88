"""Templates as checkpoints really carry them, and what they say that no config does."""

import contextvars
import json
import shutil

import pytest

from mlxserve.chat.probe.template import probe
from mlxserve.config.settings import Settings
from mlxserve.core.request import ChatRequest, Message, ThinkingOptions
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.spec import describe
from mlxserve.runner.loading import read_tokenizer
from mlxserve.runner.vision.families import open_family
from mlxserve.server import request_log
from mlxserve.server.frontend import Frontend

TURNS = "{% for m in messages %}[{{ m.role }}]BODY{% endfor %}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}<|im_end|>")
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>AFTER{% endif %}"


@pytest.fixture
def folder(toy, tmp_path):
    folder = shutil.copytree(toy(), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    return folder


def frontend_of(folder, template=None, **settings):
    if template:
        (folder / "chat_template.jinja").write_text(template)
    checkpoint, settings = Checkpoint.read("toy", folder), Settings(**settings)
    return Frontend(describe(checkpoint, settings), read_tokenizer(checkpoint, settings), open_family)


def prompt_of(frontend, **thinking):
    request = ChatRequest((Message("user", "Hi"),), thinking=ThinkingOptions(**thinking))
    tokens = frontend.build("id", request)[0].prompt
    return b"".join(map(frontend.model.vocabulary.piece, tokens)).decode()


def test_chat_template_json_serves_where_there_is_no_other(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN + "{# [TOOL_CALLS] #}"}))
    frontend = frontend_of(folder)
    assert (prompt_of(frontend), frontend.template.tool_format.name) == ("[user]Hi<|im_end|>", "mistral")
    assert prompt_of(frontend_of(folder, "own" + PLAIN)).startswith("own")


@pytest.mark.parametrize("other", ["chat_template.json", "tokenizer_config.json"])
def test_an_empty_file_does_not_hide_another_copy(folder, other, caplog):
    content = json.loads((folder / other).read_text()) if (folder / other).exists() else {}
    (folder / other).write_text(json.dumps(content | {"chat_template": PLAIN}))
    assert prompt_of(frontend_of(folder, "\n")) == "[user]Hi<|im_end|>"
    assert "chat_template.jinja is empty" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat_template.jinja", "", "it is empty"),
        ("chat_template.json", "", "it is empty"),
        ("chat_template.json", '{"chat_template": " "}', "it is empty"),
        ("chat_template.json", "[]", "no text under chat_template"),
        ("chat_template.json", "{", "Expecting"),
        ("chat_template.json", '{"chat_template": "{% if %}"}', "line 1"),
    ],
)
def test_a_models_useless_template_is_named(folder, tmp_path, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(MlxserveError, match=f"{name}.*{cause}"):
        frontend_of(folder)
    (given := tmp_path / "given.jinja").write_text(PLAIN)
    assert prompt_of(frontend_of(folder, chat_template=given)) == "[user]Hi<|im_end|>"


@pytest.mark.parametrize("content", ["", " \n"])
def test_an_empty_given_template_is_named(folder, tmp_path, content):
    (given := tmp_path / "given.jinja").write_text(content)
    with pytest.raises(MlxserveError, match=r"--chat-template .*given\.jinja: it is empty"):
        frontend_of(folder, PLAIN, chat_template=given)


@pytest.mark.parametrize(
    ("body", "is_a_stop"),
    [
        ("{{ m.content }}<|im_start|>\n", True),
        ("{{ m.content }}<|im_start|>{{ eos_token if loop.last }}", True),
        ("{{ m.content }}{{ '<|im_start|>' if not loop.last }}", True),
        (THOUGHT.replace("AFTER", "") + "{{ m.content }}<|im_start|>", True),
        (THOUGHT.replace("AFTER", "<|im_start|>") + "{{ m.content }}<|im_start|>", False),
        ("{{ m.content }}<|im_start|>{% for c in m.tool_calls or [] %}{{ c | tojson }}{% endfor %}", False),
        ("{{ m.content }}<|im_end|><|im_start|>", False),
        ("{{ m.content }}</tool_call>", False),
    ],
)
def test_a_token_that_only_ends_a_turn_is_a_stop(folder, body, is_a_stop):
    vocabulary = frontend_of(folder, TURNS.replace("BODY", body)).model.vocabulary
    stops = set(map(vocabulary.piece, vocabulary.stop_tokens))
    assert stops == {b"<|im_end|>", *[b"<|im_start|>"] * is_a_stop}


def test_the_end_of_a_thought_is_never_a_stop(folder):
    template = TURNS.replace("BODY", "{{ m.content }}<|im_start|>")
    vocabulary = frontend_of(
        folder, template, think_start="<think>", think_end="<|im_start|>"
    ).model.vocabulary
    assert set(map(vocabulary.piece, vocabulary.stop_tokens)) == {b"<|im_end|>"}


@pytest.mark.parametrize("variable", ["reasoning_effort", "reasoning_strength", "thinking_effort"])
def test_an_effort_reaches_the_variable_that_the_template_reads(folder, variable):
    assert prompt_of(frontend_of(folder, "{{ " + variable + " }}" + PLAIN), effort="max").startswith("high[")


def test_a_template_written_in_python_shows_its_efforts_by_refusing_others():
    def render(messages, thinking_effort="max", **_):
        return {"low": "brief", "high": "long", "max": "longest"}[thinking_effort] + str(messages)

    facts = probe(render, "", set(), None)
    assert (facts.effort_variable, facts.efforts) == ("thinking_effort", ("low", "high", "max"))


@pytest.mark.parametrize(
    ("template", "settings", "budget", "warnings"),
    [
        (PLAIN, {}, 8, 1),
        (PLAIN, {"thinking_budget": 8}, None, 1),
        (PLAIN + "{{ '<muse>' if enable_thinking }}", {}, 8, 1),
        (PLAIN, {}, None, 0),
        (PLAIN + "<think>", {}, 8, 0),
        (PLAIN, {"think_start": "<muse>", "think_end": "</muse>"}, 8, 0),
    ],
)
def test_a_budget_without_a_known_protocol_warns_once(folder, caplog, template, settings, budget, warnings):
    frontend = frontend_of(folder, template, **settings)
    one_server = contextvars.Context()
    one_server.run(request_log.current.set, request_log.RequestLog())
    for _ in range(2):
        one_server.run(prompt_of, frontend, budget=budget)
    assert caplog.text.count("toy shows no known reasoning protocol") == warnings
