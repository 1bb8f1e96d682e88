"""What a tool's schema says of each parameter's type, for the formats that write strings without quotes."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mlxserve.core.request import Json
from mlxserve.output.tools.literals import WORDS, whole_value

Types = frozenset[str]
ANY: Types = frozenset({"string", "number", "integer", "boolean", "null", "object", "array"})
_TYPES_OF_VALUES = {
    str: "string", float: "number", int: "integer", bool: "boolean", dict: "object", list: "array",
    type(None): "null",
}  # fmt: skip
_TYPES_BY_FIRST_BYTE = {
    b"{": "object", b"[": "array", b"(": "array", b"t": "boolean", b"f": "boolean",
    b"n": "null", b'"': "string",
}  # fmt: skip
_WHOLE_NUMBER = re.compile(rb"(-?\d+)(?:\.0+)?")
_START_OF_A_NUMBER = re.compile(rb"-?[\d.eE+-]*")


class Parameters:
    def __init__(self, schema: Json) -> None:
        self._root = schema
        self._known: dict[int, Types] = {}
        self._objects = list(self._alternatives(schema))

    @property
    def names(self) -> list[str]:
        return [name for each in self._objects for name in _properties(each)]

    def types_of(self, name: str) -> Types:
        schemas = [_properties(each)[name] for each in self._objects if name in _properties(each)]
        schemas = schemas or [each["additionalProperties"] for each in self._objects if _has_a_rest(each)]
        return frozenset().union(*map(self._types, schemas)) or ANY

    def _alternatives(self, schema: Any) -> Iterator[Json]:
        """It, and all the schemas that it is made of."""
        pending, seen = [schema], set()
        while pending:
            if isinstance(each := pending.pop(), dict) and id(each) not in seen:
                seen.add(id(each))
                yield each
                pending += [
                    self._target(each),
                    *(s for key in ("allOf", "anyOf", "oneOf") for s in _list(each, key)),
                ]

    def _types(self, schema: Any, depth: int = 0) -> Types:
        if not isinstance(schema, dict) or depth > 100:
            return ANY
        if id(schema) not in self._known:
            self._known[id(schema)] = frozenset()  # a cycle adds nothing
            self._known[id(schema)] = self._find_types(schema, depth + 1)
        return self._known[id(schema)]

    def _find_types(self, schema: Json, depth: int) -> Types:
        stated = _list(schema, "type") or [schema.get("type")]
        types = frozenset(kind for kind in stated if isinstance(kind, str) and kind in ANY) or ANY
        types |= {"integer"} if "number" in types else set()
        if values := [schema["const"]] if "const" in schema else _list(schema, "enum"):
            types &= {_TYPES_OF_VALUES[type(value)] for value in values}
        for key in ("anyOf", "oneOf"):
            if options := _list(schema, key):
                types &= frozenset().union(*(self._types(option, depth) for option in options))
        for part in (self._target(schema), *_list(schema, "allOf")):
            types &= self._types(part, depth)
        return types | {"null"} if schema.get("nullable") is True else types

    def _target(self, schema: Json) -> Any:
        if not isinstance(reference := schema.get("$ref"), str) or not reference.startswith("#"):
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list):
                target = dict(zip(map(str, range(len(target))), target, strict=True))
            target = target.get(step) if isinstance(target, dict) else None
        return target


def typed(text: bytes, types: Types) -> bytes | None:
    """As JSON of one of `types`, unless that is a string. Where both would fit, it is not a string."""
    if types == {"string"} or not (value := whole_value(text)):
        return None
    if "string" in types and text != text.strip() and value[:1] not in b"{[":
        return None  # only a string has white space of its own
    if kind := _TYPES_BY_FIRST_BYTE.get(value[:1]):
        return value if kind in types - {"string"} else None
    if "number" in types:
        return value
    whole = _WHOLE_NUMBER.fullmatch(value)
    return whole[1] if whole and "integer" in types else None


def may_become_typed(start: bytes, types: Types) -> bool:
    if types == {"string"}:
        return False
    if not (start := start.strip()) or any(word.startswith(start) for word in WORDS):
        return True
    if _START_OF_A_NUMBER.fullmatch(start):
        return bool(types & {"number", "integer"})
    return start[:1] in b"{[(" and _TYPES_BY_FIRST_BYTE[start[:1]] in types


def _properties(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _has_a_rest(schema: Json) -> bool:
    return isinstance(schema.get("additionalProperties"), dict)


def _list(schema: Json, key: str) -> list[Any]:
    return values if isinstance(values := schema.get(key), list) else []
