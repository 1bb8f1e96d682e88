"""A null is the same as leaving a field out, also in the objects that no pydantic model reads."""

import pytest

from mlxserve.api.openai.responses.items import to_messages
from mlxserve.api.schemas.constraints import format_constraint
from mlxserve.api.schemas.tools import tool_use
from mlxserve.core.request import Constraint, Tool
from mlxserve.errors import RequestError


def test_an_input_item_with_a_null_role_is_the_users_question():
    with pytest.raises(RequestError, match="audio content"):
        to_messages([{"role": None, "content": [{"type": "input_audio"}]}])


def test_a_response_format_with_a_null_type_is_text():
    assert format_constraint({"type": None}, "response_format") is None


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_null_json_schema_does_not_hide_the_schema_beside_it(kind):
    given = {"type": kind, "schema": {"type": "array"}, "strict": True, "json_schema": None}
    assert format_constraint(given, "format") == Constraint("format", {"type": "array"}, is_strict=True)


def test_a_null_allowed_tools_does_not_hide_the_tools_beside_it():
    choice = {"type": "allowed_tools", "tools": [{"name": "b"}], "allowed_tools": None}
    assert tool_use([Tool("a", "", {}), Tool("b", "", {})], choice).only == ("b",)
