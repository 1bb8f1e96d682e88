"""`mlxserve inspect`."""

import json
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from mlxserve.cli.options import current_settings, given_flags, json_option, with_settings
from mlxserve.config.settings import Settings
from mlxserve.core.encoders import purpose_of
from mlxserve.core.request import Json
from mlxserve.models import catalog, hub
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters.choice import how_to_get_one
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.encoders.spec import EncoderSpec
from mlxserve.models.names import model_behind
from mlxserve.models.preview import preview
from mlxserve.models.spec import ModelSpec
from mlxserve.models.table import ModelTable
from mlxserve.models.vision import NoVision
from mlxserve.system.host import format_bytes

if TYPE_CHECKING:
    from mlxserve.cli.assessment import Assessment

_VERDICTS = {"fits": "fits", "needs_stream_experts": "too large to hold whole", "too_large": "too large"}


@with_settings(
    "adapter_path",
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
    "stream_experts",
    "speculate",
    "draft_model",
)
@click.command(short_help="Say whether a model fits, and what it can do.")
@click.argument("name", metavar="MODEL")
@json_option
def inspect(name: str, as_json: bool, **_flags: object) -> None:
    """Say whether a model fits, and how it reasons, calls tools and drafts. It need not be downloaded."""
    settings = current_settings()
    name = model_behind(hub.id_from_url(name), settings)
    source = catalog.source_of(name, settings)
    if found := catalog.read(source, settings) if source.folder else catalog.locate(name, settings):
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
    from mlxserve.runner.loading import obstacle_to_loading

    report: Json = {
        "name": found.name,
        "model_type": found.config.get("model_type"),
        "downloaded": is_downloaded,
        "folder": str(found.folder) if is_downloaded else None,
        "size_bytes": found.size,
    }
    if drafter := drafter_format(found.config):
        return report | {"kind": "drafter", "purpose": drafter.purpose}
    table = ModelTable(shared, obstacle_to_loading)
    spec = table.describe(found, _settings_for(found.name, table))
    if spec.encoder:
        return report | _encoder_report(spec, spec.encoder)
    return report | _chat_model_report(spec, is_downloaded=is_downloaded)


def _settings_for(name: str, table: ModelTable) -> Settings:
    """A drafter or an adapter in the config file is only the default model's, but a flag is for this one."""
    own = table.settings_for(name)
    kept = {key: getattr(own, key) for key in ("draft_model", "adapter_path") if key not in given_flags()}
    return table.settings.for_model(name).model_copy(update=kept)


def _chat_model_report(spec: ModelSpec, *, is_downloaded: bool) -> Json:
    from mlxserve.cli.assessment import assess

    found, settings, assessment = spec.checkpoint, spec.settings, assess(spec, is_downloaded=is_downloaded)
    model, template, sizes = assessment.model, assessment.frontend.template, assessment.sizes
    context = spec.context_length
    return {
        "kind": "model",
        "adapter": str(found.adapter.folder) if found.adapter else None,
        "has_chat_template": template.exists,
        "reasoning": _reasoning_report(assessment),
        "tools": {"format": template.tool_format.name, "in_template": template.facts.tools.lists_tools},
        "drafter": _drafter_report(found, settings, assessment),
        "vision": _vision_report(spec, assessment),
        "cache_layers": Counter(adapter.kind for adapter in model.example_state.adapters),
        "library": "mlx-vlm" if model.is_from_mlx_vlm else "mlx-lm",
        "has_own_cache_class": model.example_state.is_opaque,
        "context_length": context,
        "dtype": model.dtype,
        "weight_bytes": model.weight_bytes,
        "streamed_weight_bytes": assessment.streamed_weight_bytes,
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


def _encoder_report(model: ModelSpec, spec: EncoderSpec) -> Json:
    from mlxserve.cli.assessment import assess_encoder

    encoder, fit = assess_encoder(model, spec)
    return {
        "kind": "encoder",
        "task": spec.task,
        "pooling": spec.pooling,
        "dimensions": spec.dimensions,
        "context_length": spec.max_tokens,
        "dtype": str(encoder.dtype).rpartition(".")[2],
        "weight_bytes": encoder.sizes.weight_bytes,
        "fit": asdict(fit),
    }


def _vision_report(spec: ModelSpec, assessment: "Assessment") -> Json:
    from mlxserve.runner.vision.tower import checked

    vision, dtype = checked(spec.vision, assessment.frontend.model.vocabulary), assessment.model.dtype
    if isinstance(vision, NoVision):
        return {"sees": False, "weight_bytes": 0, "explanation": f"no: {vision.reason}"}
    size = vision.weight_bytes(4 if dtype == "float32" else 2)
    explanation = f"yes; its vision tower takes {format_bytes(size)} more, from the first picture on"
    return {"sees": True, "weight_bytes": size, "explanation": explanation}


def _lines(report: Json) -> dict[str, str]:
    lines = {"Model": f"{report['name']} ({report['model_type']})"}
    size = format_bytes(report["size_bytes"])
    if not report["downloaded"]:
        lines["Download"] = f"{size}, with: mlxserve pull {report['name']}"
    if report["kind"] == "drafter":
        return lines | {"Drafter": f"This is {report['purpose']}.", "Weights": size}
    if report["kind"] == "encoder":
        return lines | _encoder_lines(report)
    if report["adapter"]:
        lines["Adapter"] = report["adapter"]
    if not report["has_chat_template"]:
        lines["Chat template"] = "none, so it serves only /v1/completions; --chat-template gives it one"
    return lines | _reasoning_lines(report["reasoning"]) | _chat_model_lines(report)


def _chat_model_lines(report: Json) -> dict[str, str]:
    tool_format = report["tools"]["format"]
    if not report["tools"]["in_template"]:
        tool_format += ", described in the system message"
    weights = f"{format_bytes(report['weight_bytes'])} in {report['dtype']}"
    if streamed := report["streamed_weight_bytes"]:
        weights += f"; {format_bytes(streamed)} with its experts streamed"
    if report["drafter"]["kind"]:
        weights += f"; {format_bytes(report['drafter']['weight_bytes'])} more for the drafter"
    context = {name: format_bytes(size) for name, size in report["context_bytes"].items()}
    layers = ", ".join(f"{count} {kind}" for kind, count in report["cache_layers"].items())
    if report["has_own_cache_class"]:
        layers += ". Its own cache class means that requests take turns, with no drafts and no disk cache"
    return {
        "Runs with": report["library"],
        "Tool format": tool_format,
        "Drafter": report["drafter"]["explanation"],
        "Pictures": report["vision"]["explanation"],
        "Cache": layers,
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
