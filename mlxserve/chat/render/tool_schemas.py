"""A tool's schema, for a template that spells parameters out in a notation of its own.

Such templates know one type for each value, and perhaps fields and items. So references are followed and
optional values unwrapped. A parameter that still holds more than the template shows gets its schema, as JSON,
in its description.
"""

import json
from dataclasses import replace
from typing import Any

from mlxserve.chat.probe.tools import ToolFacts
from mlxserve.core.json_schema import (
    COMPOSING_KEYWORDS,
    SchemaWalker,
    list_at,
    object_at,
    stated_types,
)
from mlxserve.core.request import Json, Tool

_MAX_DEPTH = 16
_DEFINITIONS = ("$defs", "definitions")
_KEYWORDS = {"description", "type", "properties", "required", "nullable"}
"""A template may mistake a field with one of these names for the schema keyword."""


def fit_schema(tool: Tool, facts: ToolFacts) -> Tool:
    if facts.shows_whole_schemas:
        return tool
    root, simplifier = tool.parameters, _Simplifier(tool.parameters, facts)
    top = simplifier.unwrapped(root)
    plain: Json = {"type": "object"} | {
        key: value for key, value in top.items() if key not in COMPOSING_KEYWORDS
    }
    properties, notes = _simplified_parameters(object_at(top, "properties"), simplifier)
    plain |= {"type": "object", "properties": properties}
    unshown = {key: top[key] for key in COMPOSING_KEYWORDS if key in top}
    if not facts.shows_fields and (taken := _KEYWORDS & properties.keys()):
        unshown["properties"] = {name: properties[name] for name in sorted(taken)}
    if any('"$ref"' in note for note in (*notes, json.dumps(unshown))):
        unshown |= {key: root[key] for key in _DEFINITIONS if key in root}
    description = f"{tool.description} {_note(unshown)}".lstrip() if unshown else tool.description
    return replace(tool, description=description, parameters=plain)


def _simplified_parameters(schemas: Json, simplifier: "_Simplifier") -> tuple[Json, list[str]]:
    """The parameters, and the notes that were added to the descriptions of those that lost something."""
    parameters, notes = {}, []
    for name, schema in schemas.items():
        simplifier.has_lost = False
        parameter = parameters[name] = simplifier.simplified(schema)
        if simplifier.has_lost:
            note = _note({key: value for key, value in schema.items() if key != "description"})
            parameter["description"] = f"{parameter.get('description', '')} {note}".lstrip()
            notes.append(note)
    return parameters, notes


class _Simplifier(SchemaWalker):
    def __init__(self, root: Json, facts: ToolFacts) -> None:
        super().__init__(root)
        self.has_lost = False
        """Set when a schema holds something that the template will not show."""
        self._facts = facts

    def simplified(self, original: Any, within: tuple[int, ...] = ()) -> Json:
        """`within` holds the ids of the enclosing schemas, so that a recursive one is expanded only once."""
        schema = self.unwrapped(original)
        self._to_one_type(schema)
        unshown = _unshown_keywords(schema, is_recursive=id(original) in within or len(within) > _MAX_DEPTH)
        hides_fields = bool(object_at(schema, "properties")) and not self._facts.shows_fields
        self.has_lost |= bool(unshown) or hides_fields
        schema = {key: value for key, value in schema.items() if key not in unshown}
        within = (*within, id(original))
        if schema.get("type") == "object":
            fields = object_at(schema, "properties")
            schema["properties"] = {name: self.simplified(field, within) for name, field in fields.items()}
        elif schema.get("type") == "array":
            schema["items"] = self.simplified(schema.get("items"), within)
            has_fields = schema["items"].get("type") in ("object", "array")
            self.has_lost |= has_fields and not self._facts.shows_fields_of_items
        return schema

    def _to_one_type(self, schema: Json) -> None:
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        types, options = stated_types(schema), list_at(schema, "enum")
        if "null" in types and len(types) > 1:
            types, schema["nullable"] = [kind for kind in types if kind != "null"], True
        if options and all(isinstance(option, str | None) for option in options):
            schema["enum"], types = [option for option in options if option is not None], types or ["string"]
        elif options:
            self.has_lost = True
        # Templates concatenate the default of an enum with text, so it must be a string.
        if "enum" in schema and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])
        types = types or _implied_types(schema)
        if len(types) == 1:
            schema["type"] = types[0]
        elif schema.pop("type", None):
            self.has_lost = True


def _unshown_keywords(schema: Json, *, is_recursive: bool) -> list[str]:
    unshown = [key for key in COMPOSING_KEYWORDS if key in schema]
    if object_at(schema, "additionalProperties"):
        unshown.append("additionalProperties")
    items = schema.get("items")
    if isinstance(items, list) or (is_recursive and items is not None):
        unshown.append("items")
    if is_recursive and object_at(schema, "properties"):
        unshown.append("properties")
    return unshown


def _implied_types(schema: Json) -> list[str]:
    if "properties" in schema:
        return ["object"]
    return ["array"] if "items" in schema else []


def _note(schema: Json) -> str:
    return f"JSON Schema: {json.dumps(schema, ensure_ascii=False)}"
