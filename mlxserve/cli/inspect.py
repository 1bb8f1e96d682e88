"""`mlxserve inspect`."""

import contextlib
from collections import Counter
from typing import Any

import click

from mlxserve.cli.options import current_settings, given_flags, with_settings
from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.context import context_length
from mlxserve.models.drafters.choice import choose_drafter, how_to_get_one
from mlxserve.models.drafters.fit import check_vocabulary
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.system.host import format_bytes


@with_settings(
    "chat_template",
    "chat_template_kwargs",
    "think_start",
    "think_end",
    "trust_remote_code",
    "dtype",
    "context_size",
    "speculate",
    "draft_model",
)
@click.command()
@click.argument("name", metavar="MODEL")
def inspect(name: str, **_flags: object) -> None:
    """Say how a model reasons, calls tools and drafts, and what memory it needs. No weights are loaded."""
    from mlxserve.chat.render.template import ChatTemplate
    from mlxserve.models.vocabulary import Vocabulary
    from mlxserve.runner.loading import read_tokenizer
    from mlxserve.runner.model import Model

    settings = current_settings()
    if not (found := catalog.locate(name, settings)):
        raise MlxserveError(f"{name} is not downloaded. Fetch it with: mlxserve pull {name}")
    lines = {"Model": f"{found.name} ({found.config.get('model_type')})"}
    if drafter := drafter_format(found.config):
        _print(lines | {"Drafter": f"This is {drafter.purpose}.", "Weights": format_bytes(found.size)})
        return
    settings = settings.for_model(found.name)
    tokenizer = read_tokenizer(found, settings)
    template = ChatTemplate(tokenizer, Vocabulary.of(tokenizer), settings)
    model = Model(found, settings.model_copy(update={"stream_experts": False}))
    facts, style = template.facts, template.facts.style.for_reply(may_call=False)
    protocol, switch = style.protocol, facts.switch
    kinds = Counter(adapter.kind for adapter in model.example_state.adapters)
    context = context_length(found, settings)
    streamed = model.bytes_if_streamed()

    default = "on" if facts.thinks_by_default else "off"
    fate = "kept" if facts.keeps_reasoning else "dropped at the next user message"
    if style.declared:
        lines |= {
            "Reasoning": f"{protocol.name}: {protocol.start} ... {protocol.end}",
            "Switch": f"{switch.name}, {default} by default"
            if switch
            else "none; off closes the block in the prompt",
            "Efforts": ", ".join(facts.efforts) or "not read by the template",
            "Forced tail": repr(style.closing if protocol.headers else style.before_end + protocol.end),
            "Earlier reasoning": f"{fate} (as {facts.echo})" if facts.echo else "never shown",
        }
    else:
        lines["Reasoning"] = f"none in the template; a {protocol.start} block would still be capped"
    lines |= {
        "Tool format": template.tool_format.name
        + ("" if facts.tools.lists_tools else ", described in the system message"),
        "Drafter": _drafter(found, tokenizer),
        "Cache": ", ".join(f"{count} {kind}" for kind, count in kinds.items()),
        "Context": f"{context:,} tokens",
        "Weights": f"{format_bytes(model.weight_bytes)} in {model.dtype}"
        + (f"; {format_bytes(streamed)} with --stream-experts" if streamed else ""),
        "Memory for context": f"{format_bytes(model.footprint.of(1000))} for 1,000 tokens, "
        f"{format_bytes(model.footprint.of(context))} when full",
    }
    _print(lines)


def _drafter(target: Checkpoint, tokenizer: Any) -> str:
    from mlxserve.runner.loading import read_tokenizer

    shared = current_settings()
    # The config file's draft_model is the default model's alone, but a flag here is meant for this one.
    is_default = "draft_model" in given_flags() or _is_default(target, shared)
    settings = shared.for_model(target.name, is_default=is_default)
    if not settings.wants_drafter:
        return f"none with --speculate {settings.speculation}"
    try:
        # Not held to --speculate model, since the advice is shown anyway.
        if drafter := choose_drafter(target, settings, is_default=False):
            check_vocabulary(drafter, target, tokenizer, lambda small: read_tokenizer(small, settings))
    except MlxserveError as error:
        return f"refused. {error}"
    return drafter.description if drafter else f"none. {how_to_get_one(target)}"


def _is_default(target: Checkpoint, settings: Settings) -> bool:
    with contextlib.suppress(MlxserveError):
        if default := catalog.locate(settings.model, settings):
            return default.folder.resolve() == target.folder.resolve()
    return False


def _print(lines: dict[str, str]) -> None:
    for label, text in lines.items():
        click.echo(f"{label:<20}{text}")
