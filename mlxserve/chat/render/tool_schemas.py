"""A tool's schema, for a template that spells parameters out in a notation of its own.

Such templates know one type for each value, and perhaps fields and items. So references are followed and
optional values unwrapped. A parameter that still holds more than the template shows gets its schema, as JSON,
in its description.
"""

import json
from dataclasses import replace
from typing import Any

from mlxserve.chat.probe.tools import ToolFacts
from mlxserve.core.json_schema import list_at, matches_nothing, object_at, referenced, stated_types
from mlxserve.core.request import Json, Tool

_MAX_DEPTH = 16
_MOST_REFERENCES = 200  # followed for one tool: each is a copy, and copies can hold references
_DEFINITIONS = ("$defs", "definitions")
_KEYWORDS = {"description", "type", "properties", "required", "nullable"}
"""A template may take a field of such a name for the keyword."""
_NEVER_SHOWN = ("anyOf", "oneOf", "allOf", "$ref", "prefixItems", "patternProperties", "additionalItems")


def fit_schema(tool: Tool, facts: ToolFacts) -> Tool:
    if facts.shows_whole_schemas:
        return tool
    root, simplifier, notes = tool.parameters, _Simplifier(tool.parameters, facts), []
    top = simplifier.unwrapped(root)
    plain: Json = {"type": "object"} | {key: value for key, value in top.items() if key not in _NEVER_SHOWN}
    plain |= {"type": "object", "properties": {}}
    for name, schema in object_at(top, "properties").items():
        simplifier.has_lost = False
        parameter = plain["properties"][name] = simplifier.simplified(schema)
        if simplifier.has_lost:
            rules = {key: value for key, value in schema.items() if key != "description"}
            notes.append(_note(rules))
            parameter["description"] = f"{parameter.get('description', '')} {notes[-1]}".lstrip()
    unshown = {key: top[key] for key in _NEVER_SHOWN if key in top}
    if not facts.shows_fields and (taken := _KEYWORDS & plain["properties"].keys()):
        unshown["properties"] = {name: plain["properties"][name] for name in sorted(taken)}
    if any('"$ref"' in note for note in (*notes, json.dumps(unshown))):
        unshown |= {key: root[key] for key in _DEFINITIONS if key in root}
    description = f"{tool.description} {_note(unshown)}".lstrip() if unshown else tool.description
    return replace(tool, description=description, parameters=plain)


class _Simplifier:
    def __init__(self, root: Json, facts: ToolFacts) -> None:
        self.has_lost = False
        self._root, self._facts = root, facts
        self._references_left = _MOST_REFERENCES

    def unwrapped(self, schema: Any) -> Json:
        """Without a `$ref`, an `allOf` of one, or a choice between one schema and null."""
        if not isinstance(schema, dict):
            return {}
        for _ in range(_MAX_DEPTH):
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

    def simplified(self, original: Any, within: tuple[int, ...] = ()) -> Json:
        """`within` has the ids of the fields around it, at which a recursive schema stops."""
        schema = self.unwrapped(original)
        self._to_one_type(schema)
        fields, items = object_at(schema, "properties"), schema.get("items")
        is_recursive = id(original) in within or len(within) > _MAX_DEPTH
        unshown = [key for key in _NEVER_SHOWN if key in schema]
        unshown += ["additionalProperties"] * bool(object_at(schema, "additionalProperties"))
        unshown += ["items"] * (isinstance(items, list) or (is_recursive and items is not None))
        unshown += ["properties"] * (is_recursive and bool(fields))
        self.has_lost |= bool(unshown) or (bool(fields) and not self._facts.shows_fields)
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
        if "enum" in schema and not isinstance(schema.get("default", ""), str):  # it is joined to text
            schema["default"] = json.dumps(schema["default"])
        types = (
            types
            or [kind for key, kind in (("properties", "object"), ("items", "array")) if key in schema][:1]
        )
        if len(types) == 1:
            schema["type"] = types[0]
        elif schema.pop("type", None):
            self.has_lost = True


def _merged(base: Json, own: Json) -> Json:
    merged = base | own
    if "properties" in base and "properties" in own:
        merged["properties"] = object_at(base, "properties") | object_at(own, "properties")
    if "required" in base and "required" in own:
        inherited = list_at(base, "required")
        merged["required"] = inherited + [name for name in list_at(own, "required") if name not in inherited]
    if shared := [key for key in _NEVER_SHOWN if key in base and key in own]:
        merged["allOf"] = [{key: side[key] for key in shared} for side in (base, own)]
    return merged


def _only_option(schema: Json) -> tuple[str, Json] | None:
    for keyword in ("allOf", "anyOf", "oneOf"):
        options = list_at(schema, keyword)
        kept = [
            option for option in options if not (isinstance(option, dict) and option.get("type") == "null")
        ]
        kept = [option for option in kept if not matches_nothing(option)]
        if len(kept) == 1 and isinstance(kept[0], dict):
            return keyword, kept[0] | ({"nullable": True} if len(options) > 1 else {})
    return None


def _note(schema: Json) -> str:
    return f"JSON Schema: {json.dumps(schema, ensure_ascii=False)}"
