"""Writes docs/settings.md from the `Settings` class. A test checks that the page is current."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlxserve.cli.options import ORDERED_NAMES, choices_of, option_for
from mlxserve.config.settings import (
    DEFAULT_MODEL_ELSEWHERE,
    DEFAULT_MODEL_ON_APPLE_SILICON,
    DEFAULT_MODEL_ONLY,
    SECTION_ONLY,
    SERVER_WIDE,
    Settings,
    flag_name,
)

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"

_INTRODUCTION = """\
# Settings

<!-- Generated from mlxserve/config/settings.py. To update it, run: python scripts/settings_reference.py -->

Each of these lines gives the server a thinking budget of 64 tokens:

```sh
mlxserve --thinking-budget 64           # a flag
MLXSERVE_THINKING_BUDGET=64 mlxserve    # an environment variable
```

So does the line `thinking_budget = 64` in the config file. Every flag below can be given in these three ways.
Its key in the file is its name with underscores, and its variable is `MLXSERVE_` and the key in capitals.
[Configuration](configuration.md) says where the file is, and which of the three wins.

- **Per model** says whether a model's own section of the config file can set the key.
- A `SIZE` is a number of bytes, or has a unit, as in `500MB`, `4GB` or `4GiB`.
- A `DURATION` is a number of seconds, or has a unit, as in `90s`, `15m` or `2h`.
- A flag that takes no value is `true` or `false` in a variable or the file. To turn one off on the command
  line, put `no-` before its name, as in `--no-pace-thinking`. `--no-vision` has no such opposite."""


def render_page() -> str:
    parts = [_INTRODUCTION, _default_model_note()]
    for heading, names in itertools.groupby(ORDERED_NAMES, key=lambda name: option_for(name).heading):
        columns = ("Flag", "Key", "Default", "Per model", "Description")
        parts += [f"## {heading}", _table(columns, map(_setting_row, names))]
    parts += [
        "## Only in a model's section",
        "These keys have no flag or variable.",
        _table(("Key", "Values", "Description"), map(_section_key_row, SECTION_ONLY)),
    ]
    return "\n\n".join(parts) + "\n"


def _default_model_note() -> str:
    *others, last = (f"`{flag_name(name)}`" for name in DEFAULT_MODEL_ONLY)
    return (
        f"{', '.join(others)} and {last}\n"
        "apply only to the default model. To give one to another model, set it in that model's section."
    )


def _setting_row(name: str) -> Sequence[str]:
    per_model = "no" if name in SERVER_WIDE else "yes"
    return _flag(name), f"`{name}`", _default(name), per_model, _description(name)


def _section_key_row(name: str) -> Sequence[str]:
    values = ", ".join(f'`"{choice}"`' for choice in choices_of(name)) or "A list of names"
    return f"`{name}`", values, _description(name)


def _flag(name: str) -> str:
    metavar = option_for(name).metavar
    return f"`{flag_name(name)} {metavar}`" if metavar else f"`{flag_name(name)}`"


def _default(name: str) -> str:
    if name == "model":  # its default depends on the machine, and the page must not
        return f"`{DEFAULT_MODEL_ON_APPLE_SILICON}` on Apple Silicon, `{DEFAULT_MODEL_ELSEWHERE}` elsewhere"
    default = Settings.model_fields[name].get_default(call_default_factory=True)
    if isinstance(default, bool):
        return "on" if default else "off"
    return "unset" if default in (None, "", (), {}) else f"`{default}`"


def _description(name: str) -> str:
    """Markdown would take <think> for an HTML tag."""
    return str(Settings.model_fields[name].description).replace("<", "&lt;")


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([_table_line(columns), "|---" * len(columns) + "|", *map(_table_line, rows)])


def _table_line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
