"""The values that we read from a model's config files, checked so that a wrong one is named at the start."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mlxserve.core.request import Json
from mlxserve.errors import UnsupportedModel
from mlxserve.models.checkpoint import Checkpoint

M = TypeVar("M", bound=BaseModel)


class _Values(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    eos_token_id: int | list[int] | None = None


class _RopeScaling(BaseModel):
    """People add this block by hand, so mistakes are likely."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    factor: float | None = None
    original_max_position_embeddings: float | None = None


class _Config(_Values):
    max_position_embeddings: Annotated[float, Field(gt=0)] | None = None
    vocab_size: int | None = None
    quantization: dict[str, object] | None = None
    rope_scaling: _RopeScaling | None = None
    rope_parameters: _RopeScaling | None = None


class _GenerationConfig(_Values):
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: float | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


def check_config(checkpoint: Checkpoint) -> None:
    for file, shape, values in (
        ("config.json", _Config, checkpoint.config),
        ("config.json", _Config, checkpoint.text_config),
        ("generation_config.json", _GenerationConfig, checkpoint.generation_config),
    ):
        validated(shape, values, str(checkpoint.folder / file))


def validated(shape: type[M], values: Json, file: str) -> M:
    try:
        return shape.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[0]
        # For a union, pydantic adds the name of the member that failed, which is not a key of the file.
        key = ".".join(str(step) for step in error["loc"] if step != "int")
        expected = "Input should be a JSON object" if error["type"] == "model_type" else error["msg"]
        problem = (
            f"{key} is missing"
            if error["type"] == "missing"
            else f"{key} is {error['input']!r:.60}. {expected}"
        )
        raise UnsupportedModel(f"Cannot use {file}: {problem if key else error['ctx']['error']}.") from None
