"""Parses JSON, and tolerates the encoding mistakes that real clients make."""

import json
import math
from typing import Any

import pydantic_core

from mlxserve.core.limits import MAX_JSON_DEPTH
from mlxserve.errors import RequestError


def parse_json(raw: bytes) -> Any:
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogatepass")
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    try:
        return _finite(pydantic_core.from_json(text, allow_inf_nan=False))
    except (ValueError, TypeError) as error:
        try:
            return _with_mended_text(text)
        except (ValueError, RecursionError):
            cause = f"it nests more than {MAX_JSON_DEPTH} levels deep" if "recursion" in str(error) else error
            raise RequestError(f"The body is not valid JSON: {cause}.", code="invalid_json") from None


def _finite(data: Any) -> Any:
    """A number such as 1e999 parses to infinity, which could not be written back as JSON."""
    unseen = [data]
    while unseen:
        value = unseen.pop()
        if isinstance(value, dict):
            unseen += value.values()
        elif isinstance(value, list):
            unseen += value
        elif isinstance(value, float) and math.isinf(value):
            raise ValueError("a number is out of range")
    return data


def _with_mended_text(text: str) -> Any:
    """JavaScript apps that cut a string inside an emoji send a lone surrogate. It becomes U+FFFD."""
    text = json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False)
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return pydantic_core.from_json(mended, allow_inf_nan=False)
