"""Finds the text of a model's chat template, where transformers would not find it by itself."""

import json
import logging
from pathlib import Path

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from mlxserve.errors import MlxserveError, first_line
from mlxserve.models.checkpoint import read_json
from mlxserve.system.host import decode_text

log = logging.getLogger(__name__)


def given_template(file: Path) -> str:
    """The template in the file that `--chat-template` names."""
    name = f"--chat-template {file}"
    return _checked(_read(file, name), name)


def overlooked_template(folder: Path) -> str | None:
    """The model's template if transformers would miss it, and otherwise None.

    transformers ignores `chat_template.json`, and lets an empty `chat_template.jinja` hide any other copy.
    """
    jinja_file, json_file = folder / "chat_template.jinja", folder / "chat_template.json"
    if jinja_file.exists() and _read(jinja_file, str(jinja_file)).strip():
        return None
    config = read_json(folder / "tokenizer_config.json")
    stated = config.get("chat_template")
    if config.get("chat_template_type") or (stated and not jinja_file.exists()):
        return None
    if isinstance(stated, str) and stated.strip():
        source = stated
    elif json_file.exists():
        source = _checked(_read_from_json(json_file), str(json_file))
    elif jinja_file.exists():
        raise MlxserveError(f"Cannot use {jinja_file}: it is empty. Delete it, or give --chat-template.")
    else:
        return None
    if jinja_file.exists():
        log.warning("%s is empty, so the model's other copy of its template is used.", jinja_file)
    return source


def _read(file: Path, name: str) -> str:
    try:
        return decode_text(file.read_bytes())
    except (OSError, UnicodeError) as error:
        raise MlxserveError(f"Cannot use {name}: {first_line(error)}") from None


def _read_from_json(file: Path) -> str:
    text = _read(file, str(file))
    try:
        content = json.loads(text) if text.strip() else {"chat_template": ""}
    except ValueError as error:
        raise MlxserveError(f"Cannot use {file}: {first_line(error)}") from None
    source = content.get("chat_template") if isinstance(content, dict) else None
    if not isinstance(source, str):
        raise MlxserveError(f"Cannot use {file}: it has no text under chat_template.")
    return source


def _checked(source: str, name: str) -> str:
    if not source.strip():
        raise MlxserveError(f"Cannot use {name}: it is empty.")
    try:
        render_jinja_template([], chat_template=source)  # compiles it, and renders nothing
    except jinja2.TemplateSyntaxError as error:
        raise MlxserveError(f"Cannot use {name}, line {error.lineno}: {first_line(error)}") from None
    return source
