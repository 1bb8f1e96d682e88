"""The keywords of a schema that a grammar cannot enforce, and a copy of the schema without them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlxserve.core.json_schema import (
    matches_nothing,
    object_at,
    stated_types,
    subschemas,
)
from mlxserve.core.request import Json

CanCompile = Callable[[Sequence[Json]], Sequence[bool]]

# Each keyword has the JSON type that it applies to, or None if it is not tied to one.
_NEVER_ENFORCED = {
    "uniqueItems": "array", "contains": "array", "minContains": "array", "maxContains": "array",
    "unevaluatedItems": "array", "propertyNames": "object", "unevaluatedProperties": "object",
    "dependencies": "object", "dependentRequired": "object", "dependentSchemas": "object",
    "not": None, "if": None, "then": None, "else": None, "$dynamicRef": None,
}  # fmt: skip
_SOMETIMES_ENFORCED = {
    "pattern": "string", "format": "string",
    "patternProperties": "object", "minProperties": "object", "maxProperties": "object",
    "minimum": None, "maximum": None, "exclusiveMinimum": None, "exclusiveMaximum": None, "multipleOf": None,
}  # fmt: skip
_APPLIES_TO = _NEVER_ENFORCED | _SOMETIMES_ENFORCED
# Each of these has no effect unless one of its companions stands beside it.
_COMPANIONS = {
    "if": ("then", "else"), "then": ("if",), "else": ("if",),
    "minContains": ("contains",), "maxContains": ("contains",),
}  # fmt: skip
_TAKE_A_SCHEMA = ("propertyNames", "unevaluatedItems", "unevaluatedProperties")
_STANDARD_FORMATS = {
    "date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6",
    "uri", "uri-reference", "iri", "iri-reference", "uuid", "uri-template", "json-pointer",
    "relative-json-pointer", "regex",
}  # fmt: skip
_LONGEST_PATTERN_TRIED = 10_000
_ANNOTATIONS = {"title", "description", "$comment", "examples", "default"}


@dataclass(frozen=True)
class Unenforced:
    keyword: str
    place: str
    """Where the keyword stands in its schema, as a JSON pointer."""


def enforceable(schemas: Sequence[Json], can_compile: CanCompile) -> list[tuple[Json, list[Unenforced]]]:
    """Each schema, and what was left out of it. Keywords that constrain nothing are not reported."""
    results: list[tuple[Json, list[Unenforced]]] = [(copy.deepcopy(schema), []) for schema in schemas]
    doubtful = []
    for root, left_out in results:
        for place, schema in subschemas(root):
            _simplify(schema)
            keywords = [keyword for keyword in schema if _is_doubtful(keyword, schema[keyword])]
            doubtful += [(schema, Unenforced(keyword, place), left_out) for keyword in keywords]
    tried = [(schema, found.keyword) for schema, found, _ in doubtful if found.keyword in _SOMETIMES_ENFORCED]
    verdicts = iter(
        can_compile([_trial_schema(keyword, schema) for schema, keyword in tried]) if tried else ()
    )
    for schema, found, left_out in doubtful:
        if found.keyword in _NEVER_ENFORCED or not next(verdicts):
            left_out.append(found)
            del schema[found.keyword]
            if found.keyword == "patternProperties":  # or the keys that it allowed would be forbidden
                schema["additionalProperties"] = True
    return results


def _simplify(schema: Json) -> None:
    """Remove, in place, the keywords that llguidance might refuse although they constrain nothing."""
    if matches_nothing(schema):
        schema.clear()
        schema["allOf"] = [False]
    schema.pop("$dynamicAnchor", None)
    doubtful = [keyword for keyword in schema if _is_doubtful(keyword, schema[keyword])]
    for keyword in [keyword for keyword in doubtful if _constrains_nothing(keyword, schema)]:
        del schema[keyword]


def _is_doubtful(keyword: str, value: Any) -> bool:
    """Whether llguidance might be unable to enforce a keyword.

    Whole-number bounds of a usual size always work. A huge pattern is not tried alone: either it works, or
    the whole schema is refused.
    """
    if keyword == "pattern" and len(str(value)) > _LONGEST_PATTERN_TRIED:
        return False
    is_of_numbers = keyword in _SOMETIMES_ENFORCED and not _APPLIES_TO[keyword]
    return keyword in _APPLIES_TO and not (is_of_numbers and isinstance(value, int) and abs(value) < 2**31)


def _constrains_nothing(keyword: str, schema: Json) -> bool:
    value, types = schema[keyword], stated_types(schema)
    if _APPLIES_TO[keyword] and types and _APPLIES_TO[keyword] not in types:
        return True
    if keyword in _COMPANIONS:
        return _is_inert(keyword, schema)
    if keyword in _TAKE_A_SCHEMA and isinstance(value, dict):
        rules = {key: each for key, each in value.items() if key not in _ANNOTATIONS}
        return not rules or (keyword == "propertyNames" and rules == {"type": "string"})
    if keyword == "format":
        return not isinstance(value, str) or value not in _STANDARD_FORMATS
    if keyword == "contains":
        return schema.get("minContains") == 0 and "maxContains" not in schema
    if keyword in _TAKE_A_SCHEMA:
        return value is True
    if keyword == "not":
        return value is False
    return not value and keyword != "maxProperties" and _APPLIES_TO[keyword] is not None


def _is_inert(keyword: str, schema: Json) -> bool:
    """True if the keyword has no companion, or is part of a condition whose branch allows everything."""
    companions = [schema[other] for other in _COMPANIONS[keyword] if other in schema]
    if not companions:
        return True
    if keyword == "if":
        return all(branch in ({}, True) for branch in companions)
    return keyword in ("then", "else") and schema[keyword] in ({}, True)


def _trial_schema(keyword: str, schema: Json) -> Json:
    """A small schema that compiles if this keyword can be enforced where it stands."""
    if _APPLIES_TO[keyword] != "object":
        return {"type": _APPLIES_TO[keyword] or schema.get("type", "number"), keyword: schema[keyword]}
    value = schema[keyword]
    if keyword == "patternProperties":
        value = dict.fromkeys(object_at(schema, keyword), True)
    return {
        "type": "object",
        "properties": dict.fromkeys(object_at(schema, "properties"), True),
        "required": schema.get("required", []),
        keyword: value,
    }
