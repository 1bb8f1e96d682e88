"""Helpers for reading a client's JSON Schema, in which any keyword may have a value of the wrong type."""

from typing import Any
from urllib.parse import unquote

from mlxserve.core.request import Json


def referenced(schema: Json, root: Json) -> Any:
    """What the schema's `$ref` points to within `root`, or None if it is missing or points elsewhere."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and step.isdecimal() and len(step) < 9:
            target = target[int(step)] if int(step) < len(target) else None
        else:
            target = target.get(step) if isinstance(target, dict) else None
    return target


def matches_nothing(schema: Any) -> bool:
    """Whether no value fits the schema. The zod library writes such a schema for `undefined`."""
    if not isinstance(schema, dict):
        return schema is False
    return schema.get("not") in (True, {}) or schema.get("allOf") == [False] or schema.get("enum") == []


def list_at(schema: Json, keyword: str) -> list[Any]:
    return values if isinstance(values := schema.get(keyword), list) else []


def object_at(schema: Json, keyword: str) -> Json:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def stated_types(schema: Json) -> list[str]:
    return [kind for kind in list_at(schema, "type") or [schema.get("type")] if isinstance(kind, str)]
