"""Flags over variables over the file, and files as people save them."""

import pytest

from mlxserve.config.sources import config_file, load_configuration, save_settings
from mlxserve.errors import MlxserveError

FILE = """version = 1
# It’s mine.
thinking_budget = 10
reasoning-budget-message = "Time’s up."
idle_unload = "15m"
cache_size = "4GB"

[models."team/other"]
thinking_budget = 20
temperature = 0.2
aliases = ["small"]
"""


def write(content):
    config_file().parent.mkdir(parents=True, exist_ok=True)
    config_file().write_bytes(content if isinstance(content, bytes) else content.encode())


def budgets(**flags):
    settings = load_configuration(flags).settings
    return settings.thinking_budget, settings.for_model("team/other", is_default=False).thinking_budget


def test_precedence_and_sources(monkeypatch, cli):
    write(FILE)
    assert budgets() == (10, 20)
    monkeypatch.setenv("MLXSERVE_THINKING_BUDGET", "30")
    monkeypatch.setenv("MLXSERVE_API_KEY", "sesame")
    assert (budgets(), budgets(thinking_budget="40")) == ((30, 30), (40, 40))
    shown = " ".join(cli("config", "--port", 1).stdout.split())
    for line in (
        "thinking_budget = 30 # MLXSERVE_THINKING_BUDGET",
        "port = 1 # --port",
        "prewarm = true # default",
    ):
        assert line in shown
    assert f"idle_unload = 900.0 # {config_file()}, line 5" in shown and "sesame" not in shown


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        FILE.replace('= "', "= “").replace('"\n', "”\n").replace('"team/other"', "“team/other”"),
        FILE.replace('"15m"', "‘15m’").replace(" = 10", "\xa0= 10"),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "curly", "single curly"],
)
def test_files_as_editors_save_them(saved):
    write(saved)
    settings = load_configuration({}).settings
    assert (settings.reasoning_budget_message, settings.idle_unload, settings.cache_size) == (
        "Time’s up.",
        900,
        4e9,
    )
    assert budgets() == (10, 20)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "port = 1\nthinking_buget = 4",
            "line 2: there is no key thinking_buget. Did you mean thinking_budget?",
        ),
        (FILE.replace("= 20", "= -1"), "line 9: thinking_budget -1"),
        (FILE + "port = 1", "line 12: port belongs above"),
        ("\nidle_unload = 15m", "line 2"),
        ('idle_unload = "soon"', "such as 90s"),
        ("thinking_budget = true", "should be a number"),
        ('cache_dir = "~nobody-at-all"\nport = -1', "line 2: port"),
        ('thinking-budget = 1\nthinking = "maybe"', "line 2: thinking maybe"),
        ("version = 2", "format version 2"),
        (b'\nmodel = "caf\xe9"', "line 2: this is not UTF-8"),
        (b"{\\rtf1", "Make Plain Text"),
    ],
)
def test_a_bad_file_gets_its_line_and_cause(content, message):
    write(content)
    with pytest.raises(MlxserveError) as error:
        load_configuration({})
    assert message in str(error.value)


def test_saving_keeps_the_rest_and_makes_paths_absolute(tmp_path, monkeypatch):
    write(FILE)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    flags = {"model": "mine", "reasoning_budget_message": "Go.", "port": "9", "disk_cache_size": "1GB"}
    flags |= {
        "allow_host": ("a", "b"),
        "chat_template_kwargs": '{"x": null}',
        "api_key": "123",
        "thinking_budget": "7",
    }
    save_settings(flags, load_configuration(flags).settings, "team/other")
    settings = load_configuration({}).settings
    assert (settings.model, settings.reasoning_budget_message, settings.port) == (
        str(tmp_path / "mine"),
        "Go.",
        9,
    )
    assert (settings.allow_host, settings.chat_template_kwargs) == (("a", "b"), {"x": None})
    assert budgets() == (10, 7) and "# It’s mine." in config_file().read_text()
    assert (
        'disk_cache_size = "1GB"' in config_file().read_text()
        and settings.api_key.get_secret_value() == "123"
    )


def test_a_size_is_saved_with_its_unit():
    flags = {"memory_limit": "24GB", "cache_size": "4096"}
    save_settings(flags, load_configuration(flags).settings, "team/model")
    assert config_file().read_text() == 'version = 1\nmemory_limit = "24GB"\ncache_size = 4096\n'


def test_a_flag_for_the_default_model_leaves_another_models_section_alone():
    write('[models."a/big"]\nstream_experts = true\n[models."a/first"]\nstream_experts = false\n')
    settings = load_configuration({"model": "first", "stream_experts": True}).settings
    assert settings.for_model("a/big", is_default=False).stream_experts
    assert settings.for_model("a/first").stream_experts
    assert not settings.for_model("a/small", is_default=False).stream_experts


def test_the_version_may_be_in_quotes():
    config_file().parent.mkdir()
    config_file().write_text('version = "1"\nthinking_budget = 7')
    assert load_configuration({}).settings.thinking_budget == 7
