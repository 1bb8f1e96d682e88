"""`mlxserve inspect`."""

import contextlib
import json
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from mlxserve.cli.options import current_settings, given_flags, json_option, with_settings
from mlxserve.config.settings import Settings
from mlxserve.core.encoders import EncoderTask, purpose_of
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog, hub
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.context import context_length
from mlxserve.models.drafters.choice import how_to_get_one
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.encoders.task import task_of
from mlxserve.models.preview import preview
from mlxserve.models.vision import NoVision, find_vision
from mlxserve.system.host import format_bytes

if TYPE_CHECKING:
    from mlxserve.cli.assessment import Assessment

_VERDICTS = {"fits": "fits", "needs_stream_experts": "needs --stream-experts", "too_large": "too large"}


@with_settings(
    "models_dir",
    "embedding_model",
    "rerank_model",
    "chat_template",
    "chat_template_kwargs",
    "think_start",
    "think_end",
    "trust_remote_code",
    "dtype",
    "kv_bits",
    "context_size",
    "memory_limit",
    "speculate",
    "draft_model",
)
@click.command(short_help="Say whether a model fits, and what it can do.")
@click.argument("name", metavar="MODEL")
@json_option
def inspect(name: str, as_json: bool, **_flags: object) -> None:
    """Say whether a model fits, and how it reasons, calls tools and drafts. It need not be downloaded."""
    name, settings = hub.id_from_url(name), current_settings()
    if found := catalog.locate(name, settings):
        report = _report(found, settings, is_downloaded=True)
    else:
        with_code = settings.for_model(name).trust_remote_code
        with preview(hub.fetch_listing(name), with_code=with_code) as remote:
            report = _report(remote, settings, is_downloaded=False)
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    for label, text in _lines(report).items():
        click.echo(f"{label:<20}{text}")


def _report(found: Checkpoint, shared: Settings, *, is_downloaded: bool) -> Json:
    """What --json prints. The text is made from it too."""
    report: Json = {
        "name": found.name,
        "model_type": found.config.get("model_type"),
        "downloaded": is_downloaded,
        "folder": str(found.folder) if is_downloaded else None,
        "size_bytes": found.size,
    }
    if drafter := drafter_format(found.config):
        return report | {"kind": "drafter", "purpose": drafter.purpose}
    if task := task_of(found, shared):
        return report | _encoder_report(found, task, shared.for_model(found.name, is_default=False))
    return report | _chat_model_report(found, _settings_for(found, shared), is_downloaded=is_downloaded)


def _settings_for(found: Checkpoint, shared: Settings) -> Settings:
    """A draft_model in the config file is only the default model's, but the flag is meant for this one."""
    is_default = "draft_model" in given_flags() or _is_default(found, shared)
    draft_model = shared.for_model(found.name, is_default=is_default).draft_model
    return shared.for_model(found.name).model_copy(update={"draft_model": draft_model})


def _chat_model_report(found: Checkpoint, settings: Settings, *, is_downloaded: bool) -> Json:
    from mlxserve.cli.assessment import assess

    assessment = assess(found, settings, is_downloaded=is_downloaded)
    model, template, sizes = assessment.model, assessment.frontend.template, assessment.sizes
    context = context_length(found, settings)
    return {
        "kind": "model",
        "has_chat_template": template.exists,
        "reasoning": _reasoning_report(assessment),
        "tools": {"format": template.tool_format.name, "in_template": template.facts.tools.lists_tools},
        "drafter": _drafter_report(found, settings, assessment),
        "vision": _vision_report(found, settings, model.dtype),
        "cache_layers": Counter(adapter.kind for adapter in model.example_state.adapters),
        "context_length": context,
        "dtype": model.dtype,
        "weight_bytes": model.weight_bytes,
        "streamed_weight_bytes": model.bytes_if_streamed(),
        "context_bytes": {"per_1000_tokens": sizes.context.of(1000), "full": sizes.context.of(context)},
        "fit": asdict(assessment.fit),
    }


def _reasoning_report(assessment: "Assessment") -> Json:
    facts = assessment.frontend.template.facts
    style = facts.style.for_reply(may_call=False)
    protocol = style.protocol
    return {
        "in_template": style.declared,
        "protocol": protocol.name,
        "start": protocol.start,
        "end": protocol.end,
        "switch": facts.switch.name if facts.switch else None,
        "on_by_default": facts.thinks_by_default,
        "efforts": list(facts.efforts),
        "forced_tail": style.closing if protocol.headers else style.before_end + protocol.end,
        "history_field": facts.echo or None,
        "kept_in_history": facts.keeps_reasoning,
    }


def _drafter_report(found: Checkpoint, settings: Settings, assessment: "Assessment") -> Json:
    in_use = None if assessment.drafter_refusal else assessment.drafter
    if assessment.drafter_refusal:
        explanation = f"refused. {assessment.drafter_refusal}"
    elif not settings.wants_drafter:
        explanation = f"none with --speculate {settings.speculation}"
    else:
        explanation = in_use.description if in_use else f"none. {how_to_get_one(found)}"
    return {
        "kind": in_use.kind if in_use else None,
        "name": in_use.checkpoint.name if in_use else None,
        "weight_bytes": assessment.sizes.weight_bytes - assessment.model.weight_bytes,
        "explanation": explanation,
    }


def _encoder_report(checkpoint: Checkpoint, task: EncoderTask, settings: Settings) -> Json:
    from mlxserve.cli.assessment import assess_encoder

    spec, encoder, fit = assess_encoder(checkpoint, task, settings)
    return {
        "kind": "encoder",
        "task": task,
        "pooling": spec.pooling,
        "dimensions": spec.dimensions,
        "context_length": spec.max_tokens,
        "dtype": str(encoder.dtype).rpartition(".")[2],
        "weight_bytes": encoder.sizes.weight_bytes,
        "fit": asdict(fit),
    }


def _vision_report(checkpoint: Checkpoint, settings: Settings, dtype: str) -> Json:
    vision = find_vision(checkpoint, settings)
    if isinstance(vision, NoVision):
        return {"sees": False, "weight_bytes": 0, "explanation": f"no: {vision.reason}"}
    size = vision.weight_bytes(4 if dtype == "float32" else 2)
    explanation = f"yes; its vision tower takes {format_bytes(size)} more, from the first picture on"
    return {"sees": True, "weight_bytes": size, "explanation": explanation}


def _is_default(target: Checkpoint, settings: Settings) -> bool:
    with contextlib.suppress(MlxserveError):
        if default := catalog.locate(settings.model, settings):
            return default.folder.resolve() == target.folder.resolve()
    return target.name == settings.model


def _lines(report: Json) -> dict[str, str]:
    lines = {"Model": f"{report['name']} ({report['model_type']})"}
    size = format_bytes(report["size_bytes"])
    if not report["downloaded"]:
        lines["Download"] = f"{size}, with: mlxserve pull {report['name']}"
    if report["kind"] == "drafter":
        return lines | {"Drafter": f"This is {report['purpose']}.", "Weights": size}
    if report["kind"] == "encoder":
        return lines | _encoder_lines(report)
    if not report["has_chat_template"]:
        lines["Chat template"] = "none, so it serves only /v1/completions; --chat-template gives it one"
    return lines | _reasoning_lines(report["reasoning"]) | _chat_model_lines(report)


def _chat_model_lines(report: Json) -> dict[str, str]:
    tool_format = report["tools"]["format"]
    if not report["tools"]["in_template"]:
        tool_format += ", described in the system message"
    weights = f"{format_bytes(report['weight_bytes'])} in {report['dtype']}"
    if streamed := report["streamed_weight_bytes"]:
        weights += f"; {format_bytes(streamed)} with --stream-experts"
    if report["drafter"]["kind"]:
        weights += f"; {format_bytes(report['drafter']['weight_bytes'])} more for the drafter"
    context = {name: format_bytes(size) for name, size in report["context_bytes"].items()}
    return {
        "Tool format": tool_format,
        "Drafter": report["drafter"]["explanation"],
        "Pictures": report["vision"]["explanation"],
        "Cache": ", ".join(f"{count} {kind}" for kind, count in report["cache_layers"].items()),
        "Context": f"{report['context_length']:,} tokens",
        "Weights": weights,
        "Memory for context": f"{context['per_1000_tokens']} for 1,000 tokens, {context['full']} when full",
        "On this machine": _fit_line(report["fit"]),
    }


def _fit_line(fit: Json) -> str:
    return f"{_VERDICTS[fit['verdict']]}. {fit['explanation']}"


def _encoder_lines(report: Json) -> dict[str, str]:
    vectors = f"{report['dimensions']} dimensions, by {report['pooling']} pooling"
    return {
        "Task": f"This is {purpose_of(report['task'])}.",
        **({"Vectors": vectors} if report["pooling"] else {}),
        "Context": f"{report['context_length']:,} tokens",
        "Weights": f"{format_bytes(report['weight_bytes'])} in {report['dtype']}",
        "On this machine": _fit_line(report["fit"]),
    }


def _reasoning_lines(reasoning: Json) -> dict[str, str]:
    if not reasoning["in_template"]:
        return {"Reasoning": f"none in the template; a {reasoning['start']} block would still be capped"}
    switch, field = reasoning["switch"], reasoning["history_field"]
    default = "on" if reasoning["on_by_default"] else "off"
    fate = "kept" if reasoning["kept_in_history"] else "dropped at the next user message"
    return {
        "Reasoning": f"{reasoning['protocol']}: {reasoning['start']} ... {reasoning['end']}",
        "Switch": f"{switch}, {default} by default" if switch else "none; off closes the block in the prompt",
        "Efforts": ", ".join(reasoning["efforts"]) or "not read by the template",
        "Forced tail": repr(reasoning["forced_tail"]),
        "Earlier reasoning": f"{fate} (as {field})" if field else "never shown",
    }
