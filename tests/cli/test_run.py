"""`mlxserve run`, and `chat` without a terminal."""

import shutil

import httpx
import pytest
from click.testing import CliRunner

from mlxserve.cli.app import mlxserve
from mlxserve.cli.client import Client
from mlxserve.config.sources import config_file
from mlxserve.errors import MlxserveError, RequestError
from support.harness import ANSWER, first_thoughts, run_cli
from support.pdfs import pdf
from support.pdfs import words as line
from support.vision_toys import picture, user


@pytest.fixture
def asked(shared_thinker, monkeypatch):
    """The requests that reach the server, whose port the commands use."""
    monkeypatch.setenv("MLXSERVE_PORT", str(httpx.URL(shared_thinker.url).port))
    requests, submit = [], shared_thinker.daemon.engine.submit
    monkeypatch.setattr(
        shared_thinker.daemon.engine,
        "submit",
        lambda reply: requests.append(reply.asked) or submit(reply),
    )
    return requests


def said(request):
    return [(message.role, message.content) for message in request.messages]


def test_the_prompt_and_all_input_are_one_message(asked, cli):
    piped = "one\n\n/usr/bin is a path\nthree\n"
    result = cli("run", "--system", "Be brief.", "--thinking-budget", 4, "Sum", "up.", typed=piped)
    assert (result.stdout, result.stderr.strip()) == (f"{ANSWER}\n", first_thoughts(4)[0])
    assert list(map(said, asked)) == [[("system", "Be brief."), ("user", f"Sum up.\n\n{piped}")]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_input_as_editors_save_it(asked, cli, encoding):
    result = cli("run", "--no-thinking", typed="café".encode(encoding))
    assert (said(asked[0]), result.stderr) == ([("user", "café")], "")


@pytest.mark.parametrize(
    ("words", "piped", "cause"),
    [
        (["Hi"], b"caf\xe9", "not UTF-8"),
        (["Hi", "--no-thinking", "--max-tokens", "2"], b"", "not whole"),
        (["Hi", "--thinking-budget", "64", "--max-tokens", "8"], b"", "max_tokens"),
        (["Hi", "--model", "team/absent"], b"", "team/absent"),
        (["team/absent-model", "Hi"], b"", "team/absent-model"),
    ],
)
def test_a_failure_names_its_cause(asked, words, piped, cause):
    result = CliRunner().invoke(mlxserve, ["run", *words], piped)
    assert isinstance(result.exception, MlxserveError) and cause in str(result.exception)


@pytest.mark.parametrize("prompt", [["Which?"], []])
def test_pictures_go_before_the_text(serve, seer, cli, tmp_path, monkeypatch, prompt):
    monkeypatch.setenv("MLXSERVE_PORT", str(httpx.URL(serve(seer()).url).port))
    bodies, stream = [], Client.stream
    monkeypatch.setattr(Client, "stream", lambda client, body: bodies.append(body) or stream(client, body))
    files = [tmp_path / "a.png", tmp_path / "b"]
    for seed, file in enumerate(files):
        file.write_bytes(picture(seed))
    assert cli("run", "--no-thinking", "--image", files[0], "--image", files[1], *prompt).stdout
    assert bodies[0]["messages"] == [user(picture(0), picture(1), *prompt)]


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF", "AVIF", "TIFF", "BMP"])
def test_each_kind_of_picture_reaches_a_model_that_then_refuses(asked, tmp_path, file_format):
    (file := tmp_path / "picture").write_bytes(picture(1, file_format=file_format))
    result = CliRunner().invoke(mlxserve, ["run", "--image", str(file)])
    assert isinstance(result.exception, MlxserveError) and "Could not process image" in str(result.exception)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["absent.png"], "Cannot read absent.png: No such file"),
        (["."], "Is a directory"),
        (["notes.png"], "notes.png is not a PNG"),
        (["large.png"] * 2, "large.png is too large"),
        (["large.png"] * 101, "the limit is 100"),
    ],
)
def test_a_bad_picture_is_named_before_a_server_starts(tmp_path, monkeypatch, names, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("mlxserve.cli.run.running_or_own_server")
    (tmp_path / "notes.png").write_text("Notes")
    (tmp_path / "large.png").write_bytes(picture(1) + bytes(25 * 2**20))
    result = CliRunner().invoke(mlxserve, ["run", *(f"--image={name}" for name in names)])
    assert isinstance(result.exception, MlxserveError) and cause in str(result.exception)


def test_a_pdf_is_named_or_piped(asked, cli, tmp_path):
    (file := tmp_path / "bill.pdf").write_bytes(pdf(line("Total: 12")))
    cli("run", "--no-thinking", "--file", file, "Sum?", typed=pdf(line("Total: 30")))
    assert asked[-1].messages[0].content == "bill.pdf\n[Page 1]\nTotal: 12\n[Page 1]\nTotal: 30\nSum?"


def test_nothing_to_ask_is_a_usage_error(asked):
    result = CliRunner().invoke(mlxserve, ["run"], " \n")
    assert result.exit_code == 2 and "mlxserve chat" in result.stderr and not asked


def test_an_unknown_name_is_refused(asked, cli, small_toy):
    for words in (["--model", "llama3"], ["llama3:8b"]):
        with pytest.raises(MlxserveError, match=f"no model llama3.*{small_toy().name}"):
            cli("run", *words, "Hi")


def test_the_first_word_is_the_model_if_it_names_one(asked, cli, small_toy):
    named, unnamed = (cli("run", "--no-thinking", first, "Hi you") for first in (small_toy().name, "Well"))
    assert list(map(said, asked)) == [[("user", "Hi you")], [("user", "Well Hi you")]]
    assert "is taken as the model" in named.stderr and "Well names no model" in unnamed.stderr


@pytest.mark.parametrize("words", [["我的密码安全吗"], ["hunter2", "is", "my", "password"]])
def test_no_word_of_a_prompt_reaches_the_log(asked, cli, caplog, words):
    caplog.set_level("INFO", "mlxserve")
    cli("run", "--no-thinking", *words)
    assert said(asked[0]) == [("user", " ".join(words))]
    assert not any(words[0] in line for name, _, line in caplog.record_tuples if name.startswith("mlxserve"))


def test_a_prompt_that_lacks_the_key_stays_out_of_the_log(serve, small_toy, cli, caplog):
    with pytest.raises(MlxserveError):
        cli("run", "--port", httpx.URL(serve(small_toy(), api_key="key").url).port, "hunter2")
    refusals = [line for line in caplog.messages if line.startswith("Refused")]
    assert refusals and not any("hunter2" in line for line in refusals)


@pytest.mark.parametrize("name", ["llama3.2", "mistral", "deepseek-r1"])
def test_another_model_does_not_answer_for_one_that_is_missing(asked, cli, name):
    with pytest.raises(RequestError, match=f"no model {name}"):
        cli("run", name, "Hi")
    assert not asked


def test_a_running_server_keeps_its_own_image_tokens(asked, cli):
    result = cli("run", "--image-tokens", 100, "--no-thinking", "Hi")
    assert result.stdout == f"{ANSWER}\n" and result.stderr.startswith("--image-tokens is not used")


def test_with_no_server_it_starts_its_own(small_toy, tmp_path):
    models = tmp_path / "models, old"
    shutil.copytree(small_toy(), models / "team" / "Second")
    config_file().parent.mkdir(parents=True, exist_ok=True)
    config_file().write_text('adapter_path = "only-for-the-default-model"')
    words = ["--models-dir", models, "run", "--port", 0, "--model", "other/second", "--no-thinking"]
    run = run_cli(*words, input="Hi")
    assert (run.returncode, run.stdout) == (0, f"{ANSWER}\n") and "team/Second is loaded" in run.stderr


def test_chat_has_a_system_message_and_a_thinking_switch(asked, cli):
    lines = [
        "/think off",
        "/usr/bin is a path",
        "/system Be brief.",
        "/think low",
        "Two",
        "/system",
        "/think",
    ]
    result = cli("chat", typed="\n".join([*lines, "/new", "Three", "/bye", "Four"]))
    assert "mlxserve run" in result.stderr
    first = [("user", "/usr/bin is a path")]
    assert list(map(said, asked)) == [
        first,
        [("system", "Be brief."), *first, ("assistant", ANSWER), ("user", "Two")],
        [("user", "Three")],
    ]
    thinking = [(request.thinking.enabled, request.thinking.effort) for request in asked]
    assert thinking == [(False, None), (True, "low"), (None, None)]


def test_a_piped_chat_that_failed_says_so_in_its_status(asked):
    result = CliRunner().invoke(mlxserve, ["chat", "--no-thinking"], "/model absent\nHi\n")
    assert result.exit_code == 1 and "no model absent" in result.stderr and ANSWER in result.stdout


def test_a_key_need_not_be_ascii(serve, small_toy, cli):
    port = httpx.URL(serve(small_toy(), api_key="pässword").url).port
    assert cli("run", "--port", port, "--api-key", "pässword", "--no-thinking", "Hi").stdout == f"{ANSWER}\n"
