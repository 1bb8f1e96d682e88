"""What mlx-lm reads of a checkpoint without making an array, so that any thread may ask."""

import dataclasses
import importlib
from typing import Any, get_args

from mlx_lm.utils import load_tokenizer
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from mlxserve.chat.render.template import stops_of_template
from mlxserve.chat.template_files import given_template, overlooked_template
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, RequestError, UnsupportedModel, first_line
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.encoders.spec import EncoderSpec
from mlxserve.runner.patches.architectures import model_classes
from mlxserve.runner.patches.mlx_vlm import obstacle_in_mlx_vlm
from mlxserve.system import extras
from mlxserve.thinking.protocols import PROTOCOLS


def read_tokenizer(checkpoint: Checkpoint, settings: Settings) -> Any:
    refuse_untrusted_code(checkpoint, settings)
    # Left unset, transformers would ask on standard input whether to run the model's code.
    options: Json = {"trust_remote_code": settings.trust_remote_code}
    if settings.chat_template:
        options |= {"chat_template": given_template(settings.chat_template), "chat_template_type": None}
    elif template := overlooked_template(checkpoint.folder):
        options["chat_template"] = template
    try:  # with no stop tokens given, mlx-lm supplies those that it knows for the architecture
        tokenizer = load_tokenizer(checkpoint.folder, options, eos_token_ids=checkpoint.stop_tokens or None)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise _needs_trust(checkpoint) from error
        raise MlxserveError(f"Cannot load the tokenizer of {checkpoint.name}: {first_line(error)}") from error
    # Some checkpoints leave the end of a turn, or of a tool call, out of their stop tokens.
    call_ends = {protocol.headers.call_end for protocol in PROTOCOLS if protocol.headers}
    for stop in (stops_of_template(tokenizer, settings) | call_ends) & tokenizer.get_added_vocab().keys():
        tokenizer.add_eos_token(stop)
    return tokenizer


def read_encoder_tokenizer(spec: EncoderSpec) -> Tokenizer:
    """This also imports mlx-vlm, which on the engine's thread would hold up every stream for a second."""
    if extras.lacks_mlx_vlm():
        message = (
            f"{spec.name} needs mlxserve's embeddings extra. "
            f"Run `{extras.mlx_vlm_install_command()}`, and restart the server."
        )
        raise RequestError(message, param="model", code="unsupported_model")
    importlib.import_module("mlx_vlm.models.pooling")
    try:
        tokenizer = AutoTokenizer.from_pretrained(spec.checkpoint.folder, trust_remote_code=False)
        return tokenizer.backend_tokenizer
    except Exception as error:
        raise MlxserveError(f"Cannot load the tokenizer of {spec.name}: {first_line(error)}") from error


def is_in_mlx_lm(checkpoint: Checkpoint) -> bool:
    """True also for a model that brings its own code, which mlx-lm runs."""
    try:
        model_classes(checkpoint.config)
    except Exception:
        return bool(checkpoint.config.get("model_file"))
    return True


def obstacle_to_loading(checkpoint: Checkpoint) -> str | None:
    if is_in_mlx_lm(checkpoint):
        return None
    if checkpoint.adapter:
        return "an adapter needs an architecture that mlx-lm has. Merge it into its model, and serve that"
    return obstacle_in_mlx_vlm(checkpoint.config)


def check_architecture_config(checkpoint: Checkpoint) -> None:
    """mlx-lm checks no types, so a number in quotes would fail deep in a layer, without naming its key."""
    if checkpoint.config.get("model_file"):
        return
    for config in (checkpoint.config, checkpoint.text_config):
        try:
            _, arguments = model_classes(config)
        except Exception:  # loading says that the architecture is unknown
            continue
        for field in dataclasses.fields(arguments):
            types = set(get_args(field.type) or [field.type]) - {type(None)}
            if isinstance(value := config.get(field.name), str) and types <= {int, float, bool}:
                file = checkpoint.folder / "config.json"
                raise UnsupportedModel(f"Cannot use {file}: {field.name} is {value!r}. It must not be text.")


def refuse_untrusted_code(checkpoint: Checkpoint, settings: Settings) -> None:
    if checkpoint.config.get("model_file") and not settings.trust_remote_code:
        raise _needs_trust(checkpoint)


def _needs_trust(checkpoint: Checkpoint) -> MlxserveError:
    message = f"{checkpoint.name} needs its own Python code; --trust-remote-code lets that run."
    return RequestError(message, param="model", code="untrusted_code")
