"""`X-Thinking-Budget`: a budget for apps that can add a header to their requests, but no field."""

import re
from dataclasses import replace

from starlette.datastructures import Headers

from mlxserve.core.limits import MAX_COUNT
from mlxserve.core.request import ChatRequest
from mlxserve.errors import InvalidThinkingBudget

_NAME = "X-Thinking-Budget"
_COUNT = re.compile(r"[0-9]{1,10}")


def with_header_budget(request: ChatRequest, headers: Headers) -> ChatRequest:
    """The header never turns thinking on, since an agent also sends it for titles and summaries."""
    if _NAME not in headers:
        return request
    value = ", ".join(headers.getlist(_NAME))
    if not _COUNT.fullmatch(value) or int(value) > MAX_COUNT:
        message = f"The {_NAME} header must be one integer from 0 to {MAX_COUNT}, not {value[:40]!r}."
        raise InvalidThinkingBudget(message, _NAME)
    return replace(request, thinking=replace(request.thinking, default_budget=int(value)))
