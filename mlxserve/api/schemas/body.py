"""From the bytes of a request to a checked model, or a 400 that names the field."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails
from starlette.requests import Request

from mlxserve.api.limits import receive_body
from mlxserve.api.schemas.parsing import parse_json
from mlxserve.api.schemas.pdfs import HoldsPdf, with_pdfs
from mlxserve.core.request import Json
from mlxserve.errors import RequestError
from mlxserve.server.threads import off_the_loop

_LONGEST_BODY_ON_THE_LOOP = 2**14


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


class Body(BaseModel):
    """Unknown fields are ignored, and a null is the same as leaving the field out."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return without_nulls(data) if isinstance(data, dict) else data


B = TypeVar("B", bound=Body)
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that stops at its first bad item: an error for each could take gigabytes."""


def at_most(limit: int) -> BeforeValidator:
    """Limit a list's length. Unlike `max_length`, this refuses a long list before any item is validated."""

    def check(items: Any) -> Any:
        if isinstance(items, list) and len(items) > limit:
            raise ValueError(f"There are {len(items)}; the limit is {limit}")
        return items

    return BeforeValidator(check)


async def read_body(request: Request, shape: type[B], translate: Callable[[B], T]) -> T:
    """Receive, parse and validate a body, and return what `translate` makes of it.

    All work that grows with the body belongs in `translate`, which runs in a thread unless the body is small.
    """
    raw = await receive_body(request)

    def work() -> T:
        return translate(validate(parse_json(raw), shape))

    try:
        if len(raw) <= _LONGEST_BODY_ON_THE_LOOP:
            return work()
        return await off_the_loop(work, is_large=request.scope["arrival"].is_large)
    except HoldsPdf:
        pass  # leaving the handler frees what the first attempt parsed
    return await with_pdfs(work)


def validate(data: Any, shape: type[B], within: str = "") -> B:
    """`within` is the path of `data` in the body, for the error message."""
    try:
        return shape.model_validate(data)
    except ValidationError as failure:
        error = _most_relevant(failure.errors(include_url=False, include_input=False))
        param = _field_path(within, error["loc"])
        problem = "Input should be a JSON object" if error["type"] == "model_type" else error["msg"]
        problem = problem.removeprefix("Value error, ")
        raise RequestError(f"{param or 'The body'}: {problem}.", param=param or None) from None


def _most_relevant(errors: list[ErrorDetails]) -> ErrorDetails:
    """The deepest error in the first bad field.

    Each member of a union reports an error. The one that got furthest is the one that the client meant.
    """
    first_field = errors[0]["loc"][:1]
    in_first_field = [error for error in errors if error["loc"][:1] == first_field]
    return max(in_first_field, key=lambda error: len(error["loc"]))


def _field_path(within: str, location: tuple[int | str, ...]) -> str:
    """A path such as `messages[0].role`, without the names of union members that pydantic puts in it."""
    path = within
    for step in location:
        if isinstance(step, int):
            path += f"[{step}]"
        elif not _names_a_type(step):
            path += f".{step}"
    return path.lstrip(".")


def _names_a_type(step: str) -> bool:
    return "[" in step or step.startswith(("constrained-", "_")) or step in ("str", "int", "float", "bool")


def unsupported(param: str, fix: str, what: str = "") -> RequestError:
    return RequestError(f"{what or param} is not supported. {fix}", param=param, code="unsupported_parameter")
