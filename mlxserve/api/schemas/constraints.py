"""What an answer must be, under OpenAI's, vLLM's and llama.cpp's names. Every API takes them all."""

from typing import Annotated

from pydantic import ConfigDict, Field

from mlxserve.api.schemas.body import Body, Items, unsupported, without_nulls
from mlxserve.config.values import Variables
from mlxserve.core.request import Constraint, Json
from mlxserve.errors import RequestError

ANY_OBJECT: Json = {"type": "object"}

_Choices = Annotated[Items[str], Field(min_length=1)]


class _StructuredOutputs(Body):
    model_config = ConfigDict(extra="allow")

    schema_: Variables | None = Field(None, alias="json")
    json_object: bool = False
    choice: _Choices | None = None
    regex: str | None = None
    disable_any_whitespace: bool = True  # the grammar never allows any


class ConstraintFields(Body):
    response_format: Json = Field(default_factory=dict)
    json_schema: Variables | None = None
    guided_json: Variables | None = None
    guided_choice: _Choices | None = None
    guided_regex: str | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    def constraint(self, own: Constraint | None = None) -> Constraint | None:
        """`own` is from a field that only one API has."""
        nested = self.structured_outputs
        if unknown := next((name for name, value in (nested.model_extra or {}).items() if value), None):
            raise unsupported(f"structured_outputs.{unknown[:60]}", "Use json, choice or regex.")
        candidates = [
            own,
            format_constraint(self.response_format, "response_format"),
            Constraint("json_schema", self.json_schema),
            Constraint("guided_json", self.guided_json),
            Constraint("guided_choice", choices=tuple(self.guided_choice or ())),
            Constraint("guided_regex", pattern=self.guided_regex or None),
            Constraint("structured_outputs.json", nested.schema_),
            Constraint("structured_outputs.json_object", ANY_OBJECT if nested.json_object else None),
            Constraint("structured_outputs.choice", choices=tuple(nested.choice or ())),
            Constraint("structured_outputs.regex", pattern=nested.regex or None),
        ]
        given = [each for each in candidates if each and each != Constraint(each.param)]
        if len(given) > 1:
            message = f"{given[0].param} and {given[1].param} both say what the answer must be. Send one."
            raise RequestError(message, param=given[1].param)
        return given[0] if given else None


def format_constraint(response_format: Json, param: str) -> Constraint | None:
    given = without_nulls(response_format)
    if (kind := given.get("type", "text")) == "text":
        return None
    # Chat completions nest `schema` and `strict` in `json_schema`. The other APIs do not.
    fields = nested if isinstance(nested := given.get("json_schema", given), dict) else {}
    schema = fields.get("schema")
    if kind == "json_object" and schema is None:
        schema = ANY_OBJECT
    if kind not in ("json_object", "json_schema") or not isinstance(schema, dict):
        message = f"{param} must have the type text or json_object, or json_schema with a schema object."
        raise RequestError(message, param=param, code="invalid_schema")
    return Constraint(param, schema, is_strict=fields.get("strict") is True)
