"""Writes docs/settings.md from the `Settings` class. A test checks that the page is current."""

import itertools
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

A flag's key in the [config file](configuration.md) is its name with underscores, and its variable is
`MLXSERVE_` and the key in capitals. A `SIZE` is like `4GB`, and a `DURATION` like `90s` or `15m`. A switch is
turned off with `no-`, as in `--no-prewarm`, or with `false`. In a variable, commas separate repeated values.

A model's section can hold any setting but those marked \\*, which are for the whole server."""


def render_page() -> str:
    parts = [_INTRODUCTION, _default_model_note()]
    for heading, names in itertools.groupby(ORDERED_NAMES, key=lambda name: option_for(name).heading):
        parts += [f"## {heading}", "\n".join(map(_setting_line, names))]
    parts += ["## Only in a model's section", "\n".join(map(_section_key_line, SECTION_ONLY))]
    return "\n\n".join(parts) + "\n"


def _default_model_note() -> str:
    *others, last = (f"`{flag_name(name)}`" for name in DEFAULT_MODEL_ONLY)
    return (
        f"{', '.join(others)} and {last}\n"
        "apply only to the default model. To give one to another model, set it in that model's section."
    )


def _setting_line(name: str) -> str:
    mark, default = "\\*" * (name in SERVER_WIDE), _default(name)
    return f"- {_flag(name)}{mark}: {_description(name)}" + (f" Default: {default}." if default else "")


def _section_key_line(name: str) -> str:
    values = ", ".join(f'`"{choice}"`' for choice in choices_of(name)) or "a list"
    return f"- `{name}` ({values}): {_description(name)}"


def _flag(name: str) -> str:
    metavar = option_for(name).metavar
    return f"`{flag_name(name)} {metavar}`" if metavar else f"`{flag_name(name)}`"


def _default(name: str) -> str:
    if name == "model":  # its default depends on the machine, and the page must not
        return f"`{DEFAULT_MODEL_ON_APPLE_SILICON}` on Apple Silicon, `{DEFAULT_MODEL_ELSEWHERE}` elsewhere"
    default = Settings.model_fields[name].get_default(call_default_factory=True)
    is_described = isinstance(default, bool) or default in (None, "", (), {}, 0)
    return "" if is_described else f"`{default}`"


def _description(name: str) -> str:
    """Markdown would take <think> for an HTML tag."""
    return str(Settings.model_fields[name].description).replace("<", "&lt;")


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
