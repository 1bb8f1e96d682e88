"""Parses JSON, and tolerates the encoding mistakes that real clients make."""

import json
import math
from typing import Any

import pydantic_core

from mlxserve.core.limits import MAX_JSON_DEPTH
from mlxserve.errors import RequestError


def parse_json(raw: bytes) -> Any:
    """`raw` is UTF-8."""
    try:
        return _finite(pydantic_core.from_json(raw, allow_inf_nan=False))
    except ValueError as error:
        try:
            return _with_mended_text(raw)
        except (ValueError, RecursionError):
            cause = f"it nests more than {MAX_JSON_DEPTH} levels deep" if "recursion" in str(error) else error
            raise RequestError(f"The body is not valid JSON: {cause}.", code="invalid_json") from None


def as_utf8(raw: bytes) -> bytes:
    """Some Windows tools write UTF-16, or put a byte order mark first."""
    encoding = json.detect_encoding(raw)
    return raw if encoding == "utf-8" else raw.decode(encoding, "replace").encode()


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


def _with_mended_text(raw: bytes) -> Any:
    """JavaScript apps that cut a string inside an emoji send a lone surrogate. It becomes U+FFFD."""
    text = json.dumps(json.loads(raw.decode(errors="surrogatepass")), ensure_ascii=False, allow_nan=False)
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return pydantic_core.from_json(mended, allow_inf_nan=False)
