"""From the bytes of a request to a checked model, or a 400 that names the field."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request

from mlxserve.api.limits import check_values, is_large, receive_body
from mlxserve.api.schemas.parsing import as_utf8, parse_json
from mlxserve.errors import RequestError
from mlxserve.server.threads import off_the_loop

_LONGEST_BODY_ON_THE_LOOP = 2**14


class Body(BaseModel):
    """Unknown fields are ignored, and a null is the same as leaving the field out."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


B = TypeVar("B", bound=Body)
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that stops at its first bad item: an error for each could take gigabytes."""


def at_most(limit: int) -> BeforeValidator:
    """For a list. Unlike `max_length`, it refuses before any item is checked."""

    def check(items: Any) -> Any:
        if isinstance(items, list) and len(items) > limit:
            raise ValueError(f"There are {len(items)}; the limit is {limit}")
        return items

    return BeforeValidator(check)


async def read_body(request: Request, shape: type[B], translate: Callable[[B], T]) -> T:
    """All work that grows with the body belongs in `translate`, which a large one does off the loop."""
    raw = await receive_body(request)

    def work() -> T:
        text = as_utf8(raw)
        check_values(text, request.scope)
        return translate(validate(parse_json(text), shape))

    if len(raw) <= _LONGEST_BODY_ON_THE_LOOP:
        return work()
    return await off_the_loop(work, is_large=is_large(request.scope))


def validate(data: Any, shape: type[B], within: str = "") -> B:
    try:
        return shape.model_validate(data)
    except ValidationError as failure:
        errors = failure.errors(include_url=False, include_input=False)
        # Each member of a union complains. The one that got furthest is the one that was meant.
        error = max((e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"]))
        steps = [step for step in error["loc"] if isinstance(step, int) or not _names_a_type(step)]
        param = (within + "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps)).lstrip(".")
        problem = "Input should be a JSON object" if error["type"] == "model_type" else error["msg"]
        problem = problem.removeprefix("Value error, ")
        raise RequestError(f"{param or 'The body'}: {problem}.", param=param or None) from None


def _names_a_type(step: str) -> bool:
    return "[" in step or step.startswith(("constrained-", "_")) or step in ("str", "int", "float", "bool")


def unsupported(param: str, fix: str, what: str = "") -> RequestError:
    return RequestError(f"{what or param} is not supported. {fix}", param=param, code="unsupported_parameter")
