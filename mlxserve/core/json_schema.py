"""Walking a client's JSON Schema, in which any keyword may have a value of the wrong type."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mlxserve.core.request import Json

Types = frozenset[str]
ANY: Types = frozenset({"string", "number", "integer", "boolean", "null", "object", "array"})
_TYPES_OF_VALUES = {
    str: "string", float: "number", int: "integer", bool: "boolean", dict: "object", list: "array",
    type(None): "null",
}  # fmt: skip
COMPOSING_KEYWORDS = (
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "prefixItems",
    "patternProperties",
    "additionalItems",
)
_MOST_WRAPPERS = 16
_MOST_UNWRAPPED_REFERENCES = 200  # each makes a copy, which can hold more references


class SchemaWalker:
    """Questions about the parts of one schema, whose references may form cycles."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._known: dict[int, tuple[Json, Types]] = {}
        """By the id of each schema, which is kept so that no other can get that id."""
        self._references_left = _MOST_UNWRAPPED_REFERENCES

    def unwrapped(self, schema: Any) -> Json:
        """The schema with its wrappers removed: a `$ref`, an `allOf` of one, or a choice of it or null."""
        if not isinstance(schema, dict):
            return {}
        for _ in range(_MOST_WRAPPERS):
            target = referenced(schema, self._root)
            if isinstance(target, dict) and self._references_left:
                self._references_left -= 1
                keyword, inner = "$ref", target
            elif only := _only_option(schema):
                keyword, inner = only
            else:
                break
            schema = _merged(inner, {key: value for key, value in schema.items() if key != keyword})
        return dict(schema)

    def alternatives(self, schema: Any) -> Iterator[Json]:
        """The schema, and all the schemas that it refers to or combines."""
        pending, seen = [schema], set()
        while pending:
            if isinstance(each := pending.pop(), dict) and id(each) not in seen:
                seen.add(id(each))
                yield each
                pending += [
                    referenced(each, self._root),
                    *(s for key in ("allOf", "anyOf", "oneOf") for s in list_at(each, key)),
                ]

    def types(self, schema: Any, depth: int = 0) -> Types:
        if matches_nothing(schema):
            return frozenset()
        if not isinstance(schema, dict) or depth > 100:
            return ANY
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, frozenset()  # a cycle adds nothing
            self._known[id(schema)] = schema, self._find_types(schema, depth + 1)
        return self._known[id(schema)][1]

    def _find_types(self, schema: Json, depth: int) -> Types:
        types = ANY & set(stated_types(schema)) or ANY
        types |= {"integer"} if "number" in types else set()
        if values := [schema["const"]] if "const" in schema else list_at(schema, "enum"):
            types &= {_TYPES_OF_VALUES[type(value)] for value in values}
        for key in ("anyOf", "oneOf"):
            if options := list_at(schema, key):
                types &= frozenset().union(*(self.types(option, depth) for option in options))
        for part in (referenced(schema, self._root), *list_at(schema, "allOf")):
            types &= self.types(part, depth)
        return types | {"null"} if schema.get("nullable") is True else types


def subschemas(root: Json) -> Iterator[tuple[str, Json]]:
    """The subschemas that a grammar would follow, with their places. Unused definitions are left out."""
    pending: list[tuple[str, Any]] = [("#", root)]
    seen: set[int] = set()
    while pending:
        place, schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield place, schema
        pending.append((str(schema.get("$ref")), referenced(schema, root)))
        for keyword in ("items", "additionalItems", "additionalProperties"):
            pending.append((f"{place}/{keyword}", schema.get(keyword)))
        for keyword in ("anyOf", "oneOf", "allOf", "prefixItems", "items"):
            pending += [(f"{place}/{keyword}/{n}", each) for n, each in enumerate(list_at(schema, keyword))]
        for keyword in ("properties", "patternProperties"):
            pending += [
                (f"{place}/{keyword}/{key[:100]}", each) for key, each in object_at(schema, keyword).items()
            ]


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


def non_null_options(schema: Json, keyword: str = "anyOf") -> list[Any]:
    options = (option for option in list_at(schema, keyword) if not matches_nothing(option))
    return [option for option in options if not (isinstance(option, dict) and option.get("type") == "null")]


def _merged(base: Json, own: Json) -> Json:
    merged = base | own
    if "properties" in base and "properties" in own:
        merged["properties"] = object_at(base, "properties") | object_at(own, "properties")
    if "required" in base and "required" in own:
        inherited = list_at(base, "required")
        merged["required"] = inherited + [name for name in list_at(own, "required") if name not in inherited]
    if shared := [key for key in COMPOSING_KEYWORDS if key in base and key in own]:
        merged["allOf"] = [{key: side[key] for key in shared} for side in (base, own)]
    return merged


def _only_option(schema: Json) -> tuple[str, Json] | None:
    for keyword in ("allOf", "anyOf", "oneOf"):
        options, kept = list_at(schema, keyword), non_null_options(schema, keyword)
        if len(kept) == 1 and isinstance(kept[0], dict):
            return keyword, kept[0] | ({"nullable": True} if len(options) > 1 else {})
    return None
