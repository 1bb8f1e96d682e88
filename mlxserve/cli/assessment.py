"""Whether a model can run on this machine, by the engine's rules. `inspect` and `pull` share it.

It imports MLX, so commands import it only when they run.
"""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, Literal

from mlxserve.config.settings import Settings
from mlxserve.engine.reservations import least_capacity
from mlxserve.engine.sizes import ModelSizes
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog, hub
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.config_check import check_config
from mlxserve.models.drafters import DrafterSpec, mtp
from mlxserve.models.drafters.choice import choose_drafter, named_drafter
from mlxserve.models.drafters.download import published_companion
from mlxserve.models.drafters.fit import check_vocabulary
from mlxserve.models.encoders.spec import EncoderSpec
from mlxserve.models.preview import preview
from mlxserve.models.spec import ModelSpec
from mlxserve.runner import memory
from mlxserve.runner.drafters.drafting import Drafting
from mlxserve.runner.drafters.opening import open_drafter
from mlxserve.runner.encoders.runner import MlxEncoder
from mlxserve.runner.loading import read_encoder_tokenizer, read_tokenizer
from mlxserve.runner.model import Model
from mlxserve.runner.opening import open_model
from mlxserve.runner.sizing import bytes_if_streamed, check_fit, sizes_of
from mlxserve.runner.vision.families import open_family
from mlxserve.server.encoder_frontend import EncoderFrontend
from mlxserve.server.frontend import Frontend
from mlxserve.system.host import format_bytes


@dataclass(frozen=True)
class Fit:
    verdict: Literal["fits", "needs_stream_experts", "too_large"]
    needed_bytes: int
    """The least memory with which the model and its drafter can answer."""
    streamed_bytes: int | None
    """The same with all its experts streamed. None for a model without experts."""
    available_bytes: int
    explanation: str


@dataclass(frozen=True)
class Assessment:
    model: Model
    streamed_weight_bytes: int | None
    frontend: Frontend
    drafter: DrafterSpec | None
    drafter_refusal: str | None
    sizes: ModelSizes
    fit: Fit


def assess(spec: ModelSpec, *, is_downloaded: bool) -> Assessment:
    """Raises if no amount of memory would let the model load."""
    checkpoint = spec.checkpoint
    check_config(checkpoint)
    # `_fit` works out what streaming would save, so the model itself is opened without it.
    settings = spec.settings.model_copy(update={"stream_experts": False})
    tokenizer = read_tokenizer(checkpoint, settings)
    frontend, model = (
        Frontend(replace(spec, settings=settings), tokenizer, open_family),
        Model(checkpoint, settings),
    )
    streamed_weight_bytes = bytes_if_streamed(model)
    served = open_model(checkpoint, spec.settings) if streamed_weight_bytes else model
    drafter, drafting, refusal = None, None, None
    with contextlib.ExitStack() as previews:
        try:
            drafter = _choose_drafter(checkpoint, settings, previews)
            if not drafter and not is_downloaded and settings.wants_drafter:
                drafter = _published_head(checkpoint, previews)
            if drafter:
                drafting = _open_checked_drafter(drafter, frontend, model, tokenizer)
        except MlxserveError as error:
            refusal = str(error)
        if drafter and drafting and not drafter.is_required:
            try:
                check_fit(served, settings, drafting)
            except MlxserveError:
                drafting, refusal = None, f"There is no memory for {drafter.description}."
        sizes = sizes_of(model, drafting)
        fit = _fit(model, served, drafting, sizes, spec.settings)
        return Assessment(model, streamed_weight_bytes, frontend, drafter, refusal, sizes, fit)


def assess_encoder(model: ModelSpec, spec: EncoderSpec) -> tuple[MlxEncoder, Fit]:
    """Raises if the encoder cannot run."""
    encoder, settings = MlxEncoder(EncoderFrontend(model, read_encoder_tokenizer(spec)).model), model.settings
    weights, available = encoder.sizes.weight_bytes, memory.capacity(settings)
    pass_bytes = encoder.sizes.pass_bytes(spec.max_tokens, spec.max_tokens)
    explanation = (
        f"It needs {format_bytes(weights)} of memory beside the chat model, and {format_bytes(pass_bytes)} "
        f"more for a text of full length. {format_bytes(available)} can be used."
    )
    fit = Fit("fits" if weights < available else "too_large", weights, None, available, explanation)
    return encoder, fit


def _choose_drafter(
    target: Checkpoint, settings: Settings, previews: contextlib.ExitStack
) -> DrafterSpec | None:
    """A draft model that is not downloaded counts too, since the server would fetch it."""
    name = settings.draft_model
    if not name or not settings.wants_drafter or catalog.locate(name, settings):
        return choose_drafter(target, settings, is_default=False)
    remote = previews.enter_context(preview(hub.fetch_listing(name), with_code=settings.trust_remote_code))
    return named_drafter(remote, target, settings)


def _published_head(target: Checkpoint, previews: contextlib.ExitStack) -> DrafterSpec | None:
    """The MTP head that would be downloaded with the model."""
    if not (name := mtp.declares_head(target) and published_companion(target)):
        return None
    head = previews.enter_context(preview(hub.fetch_listing(name)))
    return DrafterSpec("mtp", head, tuple(head.weight_files), is_required=False)


def _open_checked_drafter(drafter: DrafterSpec, frontend: Frontend, model: Model, tokenizer: Any) -> Drafting:
    spec = frontend.model
    check_vocabulary(drafter, spec.checkpoint, tokenizer, lambda small: read_tokenizer(small, spec.settings))
    if model.example_state.is_opaque:
        raise MlxserveError(f"The cache of {spec.name} cannot take a wrong draft back.")
    return open_drafter(drafter, spec, model)


def _fit(
    model: Model, served: Model, drafting: Drafting | None, sizes: ModelSizes, settings: Settings
) -> Fit:
    """`model` is whole, and `served` is as the server would open it."""
    needed, available = least_capacity(sizes, settings), memory.capacity(settings)
    resident = bytes_if_streamed(model)
    streamed = needed - model.weight_bytes + resident if resident else None
    explanation = f"It needs {format_bytes(needed)} of memory, and {format_bytes(available)} can be used."
    try:
        check_fit(served, settings, drafting)
    except MlxserveError as refusal:
        # Unless it is forbidden, a model that could be streamed has been.
        if settings.stream_experts is not False or not streamed or streamed > available:
            return Fit("too_large", needed, streamed, available, str(refusal))
        return Fit("needs_stream_experts", needed, streamed, available, str(refusal))
    explanation += f" It will stream {served.streamed_part}." if served.experts else ""
    return Fit(
        "fits" if needed <= available else "needs_stream_experts", needed, streamed, available, explanation
    )
