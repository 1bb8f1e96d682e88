"""What a tool's schema says of each parameter's type, for the formats that write strings without quotes."""

import re
from typing import Any

from mlxserve.core.json_schema import (
    ANY,
    SchemaWalker,
    Types,
    list_at,
    object_at,
)
from mlxserve.core.request import Json
from mlxserve.output.tools.literals import WORDS, whole_value

_TYPES_BY_FIRST_BYTE = {
    b"{": "object", b"[": "array", b"(": "array", b"t": "boolean", b"f": "boolean",
    b"n": "null", b'"': "string",
}  # fmt: skip
_WHOLE_NUMBER = re.compile(rb"(-?\d+)(?:\.0+)?")
_START_OF_A_NUMBER = re.compile(rb"-?[\d.eE+-]*")


class Parameters:
    def __init__(self, schema: Json) -> None:
        self._walker = SchemaWalker(schema)
        self._objects = list(self._walker.alternatives(schema))

    @property
    def names(self) -> list[str]:
        return [name for each in self._objects for name in object_at(each, "properties")]

    def types_of(self, name: str) -> Types:
        return frozenset().union(*map(self._walker.types, self._schemas_of(name))) or ANY

    def strings_of(self, name: str) -> set[str]:
        """The strings that an `enum` or a `const` names. They stay strings even if they look like numbers."""
        parts = (part for schema in self._schemas_of(name) for part in self._walker.alternatives(schema))
        values = (value for part in parts for value in (*list_at(part, "enum"), part.get("const")))
        return {value for value in values if isinstance(value, str)}

    def _schemas_of(self, name: str) -> list[Any]:
        schemas = [
            object_at(each, "properties")[name]
            for each in self._objects
            if name in object_at(each, "properties")
        ]
        return schemas or [
            each["additionalProperties"] for each in self._objects if object_at(each, "additionalProperties")
        ]


def typed(text: bytes, types: Types) -> bytes | None:
    """A bare value as JSON of one of `types`, or None if it is to be a string.

    A value that could be either a string or another of the types is given the other type.
    """
    if types == {"string"} or not (value := whole_value(text)):
        return None
    if "string" in types and (text.startswith(b"(") or (text != text.strip() and value[:1] not in b"{[")):
        return None  # such brackets or white space are likelier a string's own
    if kind := _TYPES_BY_FIRST_BYTE.get(value[:1]):
        return value if kind in types - {"string"} else None
    if "number" in types:
        return value
    whole = _WHOLE_NUMBER.fullmatch(value)
    return whole[1] if whole and "integer" in types else None


def may_become_typed(start: bytes, types: Types) -> bool:
    """Whether a bare value that begins with `start` could still be something other than a string."""
    if types == {"string"}:
        return False
    if not (start := start.strip()) or any(word.startswith(start) for word in WORDS):
        return True
    if _START_OF_A_NUMBER.fullmatch(start):
        return bool(types & {"number", "integer"})
    return start[:1] in b"{[(" and _TYPES_BY_FIRST_BYTE[start[:1]] in types
