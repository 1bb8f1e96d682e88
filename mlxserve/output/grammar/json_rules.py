"""Rules for JSON values, in llguidance's Lark syntax.

llguidance's own rule for a schema fixes the order of an object's properties. A model that writes a later one
first could then never add an optional earlier one. So in a call, objects are spelled out here, and llguidance
gets only the values within them.
"""

import json
from collections.abc import Sequence
from typing import Any

from mlxserve.core.json_schema import (
    ANY,
    SchemaWalker,
    list_at,
    matches_nothing,
    object_at,
    referenced,
    stated_types,
)
from mlxserve.core.request import Json

# Fixed separators, or a model that would rather say something else fills its limit with white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_TRACKED_MEMBERS = 64  # the bits in a rule's parameter
_ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt])*": /'
_MOST_COPIED = 100_000
"""In bytes. Each value with a reference that is left to llguidance brings a copy of the whole schema."""
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_CONSTRAINTS = _OBJECT_KEYWORDS | _ARRAY_KEYWORDS | {
    "$ref", "allOf", "anyOf", "oneOf", "not", "const", "enum", "patternProperties", "minProperties",
    "maxProperties", "prefixItems", "additionalItems", "pattern", "format", "minLength", "maxLength",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
}  # fmt: skip


class TooManyReferences(Exception):
    pass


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
        self._copied = 0
        self._walker = SchemaWalker(root)

    def name_for(self, schema: Json | bool) -> str:
        if isinstance(schema, bool):
            schema = {} if schema else {"allOf": [False]}
        schema = {key: value for key, value in schema.items() if key in _CONSTRAINTS}
        if (text := json.dumps(schema)) not in self._names:
            self._names[text] = f"{self._prefix}_json{len(self._names)}"
            self._undefined.append((self._names[text], schema))
        return self._names[text]

    def definitions(self) -> list[str]:
        """The rules of all the names that were asked for."""
        rules = []
        while self._undefined:
            name, schema = self._undefined.pop()
            rules += self._spell_out(name, schema) or [
                f"{name}: {schema_rule(self._with_root_embedded(schema), is_strict=self._is_strict)}"
            ]
        return rules

    def _spell_out(self, name: str, schema: Json) -> list[str] | None:
        if schema.keys() == {"$ref"} and _is_schema(target := referenced(schema, self._root)):
            return [f"{name}: {self.name_for(target)}"]
        if (options := _options(schema)) and self._differ_at_once(options):
            return [f"{name}: {' | '.join(map(self.name_for, options))}"]
        if _is_plain_array(schema):
            item, least, most = self.name_for(schema["items"]), schema.get("minItems"), schema.get("maxItems")
            items = f'{item} (", " {item}){{{(least or 1) - 1},{most - 1 if most else ""}}}'
            return [f'{name}: "[" ({items}){"" if least else "?"} "]"']
        return self._define_object(name, schema) if _is_plain_object(schema) else None

    def _differ_at_once(self, options: list[Any]) -> bool:
        """If a rule of ours and one of llguidance's begin alike, its lexer follows only ours."""
        types = [self._walker.types(option) for option in options]
        return all(sum(kind in each for each in types) <= 1 for kind in ("object", "array"))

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
        text = json.dumps(schema | {"$defs": {"root": whole}})
        if self._copied > _MOST_COPIED:
            raise TooManyReferences
        self._copied += len(text)
        moved: Json = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return moved


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _has_values(schema: Any) -> bool:
    return _is_schema(schema) and not matches_nothing(schema)


def _options(schema: Json) -> list[Any]:
    """The alternatives of a union, or of a container that may also be of another type."""
    if schema.keys() in ({"anyOf"}, {"oneOf"}):
        options = list_at(schema, "anyOf") or list_at(schema, "oneOf")
        return list(filter(_has_values, options)) if all(map(_is_schema, options)) else []
    types = stated_types(schema) or sorted(ANY)
    for kind, is_plain in (("object", _is_plain_object), ("array", _is_plain_array)):
        if kind in types and len(types) > 1 and is_plain(schema | {"type": kind}):
            return [schema | {"type": kind}, {"type": [other for other in types if other != kind]}]
    return []


def _is_plain_array(schema: Json) -> bool:
    least, most = schema.get("minItems", 0), schema.get("maxItems", 2**31)
    return (
        schema.get("type") == "array"
        and schema.keys() <= _ARRAY_KEYWORDS
        and _has_values(schema.get("items"))
        and type(least) is type(most) is int
        and 0 <= least <= most > 0
    )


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
