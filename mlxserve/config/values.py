"""The checked types that settings and request fields share."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

from mlxserve.core.limits import MAX_COUNT


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (parts := re.fullmatch(r"\s*(\d+\.?\d*)\s*([smh]?)\s*", value)):
        raise ValueError("Input should be a duration such as 90s, 15m or 2h")
    return float(parts[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[parts[2]]


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _absolute(path: Path) -> Path:
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise ValueError("There is no such user; a path in your home starts with ~/") from None


def _parse_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _bits_as_number(value: Any) -> Any:
    """A flag's value is text, which pydantic does not convert for a Literal."""
    return {"4": 4, "8": 8}.get(str(value), value)


Integer = Annotated[int, BeforeValidator(_not_a_boolean)]
Number = Annotated[float, BeforeValidator(_not_a_boolean)]
Count = Annotated[Integer, Field(ge=0, le=MAX_COUNT)]
PositiveCount = Annotated[Integer, Field(ge=1, le=MAX_COUNT)]
Size = Annotated[ByteSize, Field(ge=0), BeforeValidator(_not_a_boolean)]
Duration = Annotated[Number, Field(ge=0, le=MAX_COUNT), BeforeValidator(_seconds)]
Location = Annotated[Path, AfterValidator(_absolute)]
Variables = Annotated[dict[str, Any], BeforeValidator(_parse_json)]
Bits = Annotated[Literal[4, 8], BeforeValidator(_bits_as_number)]

Temperature = Annotated[Number, Field(ge=0, le=100)]
Probability = Annotated[Number, Field(ge=0, le=1)]
RepetitionPenalty = Annotated[Number, Field(ge=0.01, le=100)]
Penalty = Annotated[Number, Field(ge=-2, le=2)]
