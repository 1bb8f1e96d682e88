"""How long Ollama's clients ask a model to stay loaded."""

import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from mlxserve.api.schemas.body import Body
from mlxserve.config.values import Number
from mlxserve.core.limits import MAX_COUNT

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h|\Z)")
_LONGEST_DURATION = 64


def _seconds(given: Any) -> Any:
    """A text is a duration as Go writes it, such as 1h30m."""
    if not isinstance(given, str):
        return given
    if not (text := given.strip()):
        return None
    unsigned = text.lstrip("+-")
    if not unsigned or len(unsigned) > _LONGEST_DURATION or _PART.sub("", unsigned):
        raise ValueError("Input should be a number of seconds, or a duration such as 5m or 1h30m")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(unsigned))
    return -seconds if text.startswith("-") else seconds


def _for_ever_if_negative(seconds: float | None) -> float | None:
    return seconds if seconds is None or 0 <= seconds <= MAX_COUNT else math.inf


class KeepAlive(Body):
    keep_alive: Annotated[Number | None, BeforeValidator(_seconds), AfterValidator(_for_ever_if_negative)] = (
        None
    )
