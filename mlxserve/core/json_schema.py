"""Finding one's way in a JSON Schema that a client wrote, and that may hold anything."""

from typing import Any
from urllib.parse import unquote

from mlxserve.core.request import Json


def referenced(schema: Json, root: Json) -> Any:
    """What its `$ref` leads to within `root`, or None."""
    if not isinstance(reference := schema.get("$ref"), str) or not reference.startswith("#"):
        return None
    if reference != "#" and not reference.startswith("#/"):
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
    """zod writes `undefined` so."""
    return schema is False or (
        isinstance(schema, dict) and (schema.get("not") is True or schema.get("not") == {})
    )


def list_at(schema: Json, keyword: str) -> list[Any]:
    return values if isinstance(values := schema.get(keyword), list) else []


def object_at(schema: Json, keyword: str) -> Json:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def stated_types(schema: Json) -> list[str]:
    return [kind for kind in list_at(schema, "type") or [schema.get("type")] if isinstance(kind, str)]
