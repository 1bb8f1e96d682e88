"""Rules for JSON values, in llguidance's Lark syntax.

llguidance's own rule for a schema fixes the order of an object's properties. A model that writes a later one
first could then never add an optional earlier one. So in a call, objects are spelled out here, and llguidance
gets only the values within them.
"""

import json
from collections.abc import Sequence
from typing import Any

from mlxserve.core.json_schema import list_at, matches_nothing, object_at, referenced
from mlxserve.core.request import Json

# Fixed separators, or a model that would rather say something else fills its limit with white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_TRACKED_MEMBERS = 64  # the bits in a rule's parameter
_ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt])*": /'
_NOT_CONSTRAINTS = {
    "title", "description", "default", "examples", "$comment", "deprecated", "$schema", "$defs",
    "definitions",
}  # fmt: skip
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


def schema_rule(schema: Json, *, is_strict: bool) -> str:
    """llguidance's rule for a schema. Unless it is strict, keywords that fail together may be ignored."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not is_strict}})


def in_any_order(
    name: str,
    required: Sequence[str],
    optional: Sequence[str],
    separator: str = "",
    repeated: Sequence[str] = (),
) -> list[str]:
    """A rule for all the `required` members and any of the others. Only `repeated` ones may come twice.

    A parameter has a bit for each member that was written. Members past its last bit may be left out or
    repeated.
    """
    members = [*required, *optional]
    tracked, untracked = members[:_TRACKED_MEMBERS], [*members[_TRACKED_MEMBERS:], *repeated]
    first = [f"{member} {name}_rest::{1 << bit:#x}" for bit, member in enumerate(tracked)]
    first += [f"{member} {name}_rest::0x0" for member in untracked] + ([] if required else ['""'])
    rest = [
        f"{separator} {member} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
        for bit, member in enumerate(tracked)
    ]
    rest += [f"{separator} {member} {name}_rest::_" for member in untracked]
    rest.append(f'"" %if is_ones([0:{min(len(required), _TRACKED_MEMBERS)}])' if required else '""')
    return [f"{name}: {' | '.join(first)}", *([f"{name}_rest::_: {' | '.join(rest)}"] if members else [])]


def offered_properties(schema: Json) -> Json:
    """The properties that can have a value."""
    return {
        key: value for key, value in object_at(schema, "properties").items() if not matches_nothing(value)
    }


class ArgumentRules:
    """The rules for the JSON values of one tool, in which properties may come in any order."""

    def __init__(self, prefix: str, root: Json, *, is_strict: bool) -> None:
        self._prefix, self._root, self._is_strict = prefix, root, is_strict
        self._names: dict[str, str] = {}
        self._undefined: list[tuple[str, Json]] = []

    def name_for(self, schema: Json | bool) -> str:
        if isinstance(schema, bool):
            schema = {} if schema else {"allOf": [False]}
        schema = {key: value for key, value in schema.items() if key not in _NOT_CONSTRAINTS}
        if (text := json.dumps(schema)) not in self._names:
            self._names[text] = f"{self._prefix}_json{len(self._names)}"
            self._undefined.append((self._names[text], schema))
        return self._names[text]

    def definitions(self) -> list[str]:
        """The rules of all the names that were asked for."""
        rules = []
        while self._undefined:
            rules += self._define(*self._undefined.pop())
        return rules

    def _define(self, name: str, schema: Json) -> list[str]:
        keywords, options = schema.keys(), list_at(schema, "anyOf")
        if keywords == {"$ref"} and _is_schema(target := referenced(schema, self._root)):
            return [f"{name}: {self.name_for(target)}"]
        if keywords == {"anyOf"} and all(map(_is_schema, options)):
            possible = [option for option in options if not matches_nothing(option)]
            if possible:
                return [f"{name}: {' | '.join(map(self.name_for, possible))}"]
        if schema.get("type") == "array" and keywords == {"type", "items"} and _has_values(schema["items"]):
            item = self.name_for(schema["items"])
            return [f'{name}: "[" ({item} (", " {item})*)? "]"']
        if _is_plain_object(schema):
            return self._define_object(name, schema)
        return [f"{name}: {schema_rule(self._with_root_embedded(schema), is_strict=self._is_strict)}"]

    def _define_object(self, name: str, schema: Json) -> list[str]:
        keys = {key: json.dumps(f"{json.dumps(key, ensure_ascii=False)}: ") for key in schema["properties"]}
        members = {
            key: f"{keys[key]} {self.name_for(value)}" for key, value in offered_properties(schema).items()
        }
        required = [members.pop(key) for key in dict.fromkeys(list_at(schema, "required"))]
        rules, others = [f'{name}: "{{" {name}_members "}}"'], []
        if _has_values(additional := schema.get("additionalProperties", True)):
            rules.append(f"{name.upper()}_KEY: {_ANY_KEY} & ~({' | '.join(keys.values())})")
            others.append(f"{name.upper()}_KEY {self.name_for(additional)}")
        return [*rules, *in_any_order(f"{name}_members", required, list(members.values()), '", "', others)]

    def _with_root_embedded(self, schema: Json) -> Json:
        """A part of the root, whose references still lead where they did."""
        if '"$ref"' not in json.dumps(schema):
            return schema
        whole = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
        moved: Json = json.loads(
            json.dumps(schema | {"$defs": {"root": whole}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
        )
        return moved


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _has_values(schema: Any) -> bool:
    return _is_schema(schema) and not matches_nothing(schema)


def _is_plain_object(schema: Json) -> bool:
    properties, required = offered_properties(schema), schema.get("required", [])
    return (
        schema.get("type") == "object"
        and schema.keys() <= _OBJECT_KEYWORDS
        and bool(properties)
        and all(map(_is_schema, [*properties.values(), schema.get("additionalProperties", True)]))
        and isinstance(required, list)
        and len(required) <= _TRACKED_MEMBERS
        and all(isinstance(key, str) and key in properties for key in required)
    )
