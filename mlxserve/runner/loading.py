"""What mlx-lm reads of a checkpoint without making an array, so that any thread may ask."""

from pathlib import Path
from typing import Any

import jinja2
from mlx_lm.utils import _get_classes, load_tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, RequestError, first_line
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.system.host import decode_text
from mlxserve.thinking.protocols import PROTOCOLS


def read_tokenizer(checkpoint: Checkpoint, settings: Settings) -> Any:
    refuse_untrusted_code(checkpoint, settings)
    # Left unset, transformers would ask on standard input whether to run the model's code.
    options: Json = {"trust_remote_code": settings.trust_remote_code}
    if settings.chat_template:
        options |= {"chat_template": _read_template(settings.chat_template), "chat_template_type": None}
    try:
        tokenizer = load_tokenizer(checkpoint.folder, options, eos_token_ids=checkpoint.stop_tokens)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise _needs_trust(checkpoint) from error
        raise MlxserveError(f"Cannot load the tokenizer of {checkpoint.name}: {first_line(error)}") from error
    for protocol in PROTOCOLS:  # early checkpoints leave the end of a call out of their stop tokens
        if protocol.headers and protocol.headers.call_end in tokenizer.get_added_vocab():
            tokenizer.add_eos_token(protocol.headers.call_end)
    return tokenizer


def can_load(checkpoint: Checkpoint) -> bool:
    try:
        _get_classes(checkpoint.config)
    except Exception:
        return bool(checkpoint.config.get("model_file"))
    return True


def _read_template(file: Path) -> str:
    try:
        source = decode_text(file.read_bytes())
        render_jinja_template([], chat_template=source)  # compiles it, and renders nothing
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise MlxserveError(f"Cannot use --chat-template {file}{line}: {first_line(error)}") from None
    return source


def refuse_untrusted_code(checkpoint: Checkpoint, settings: Settings) -> None:
    if checkpoint.config.get("model_file") and not settings.trust_remote_code:
        raise _needs_trust(checkpoint)


def _needs_trust(checkpoint: Checkpoint) -> MlxserveError:
    message = f"{checkpoint.name} needs its own Python code; --trust-remote-code lets that run."
    return RequestError(message, param="model", code="untrusted_code")
