"""The guards on a parsed request, so that an absurd prompt costs neither minutes nor gigabytes."""

import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from mlxserve.core.limits import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_MESSAGES,
    MAX_SCHEMA_CHARACTERS,
    MAX_SPECIAL_TOKEN_LENGTH,
    MAX_TOTAL_DEPTH,
    RENDER_SECONDS,
)
from mlxserve.core.request import ChatRequest
from mlxserve.errors import PromptTooLong, RequestError
from mlxserve.models.vocabulary import Vocabulary

_CHARACTERS_WORTH_SAMPLING = 6  # for each token of context
_LONGEST_UNTIMED = 1000  # tracing slows a template, and even a quadratic one does this many in seconds
_SAMPLE = 50_000


def check_size(request: ChatRequest, vocabulary: Vocabulary, context: int) -> None:
    calls = [call for message in request.messages for call in message.tool_calls]
    if (count := request.length) > MAX_MESSAGES:
        raise RequestError(
            f"There are {count} messages and calls; the limit is {MAX_MESSAGES}.", param="messages"
        )
    if len(str(request.schema)) > MAX_SCHEMA_CHARACTERS:
        message = f"The schema is over {MAX_SCHEMA_CHARACTERS} characters."
        raise RequestError(message, param="response_format", code="invalid_schema")
    texts = [message.content + (message.reasoning or "") for message in request.messages]
    texts += [*(call.name + call.arguments for call in calls), str(request.template_kwargs)]
    texts += [str(tool.as_function()) for tool in request.tool_use.tools]
    texts += [request.raw_prompt] if isinstance(request.raw_prompt, str) else []
    if (characters := sum(map(len, texts))) > MAX_CHARACTERS_PER_TOKEN * context:
        sample = "".join(text[:_SAMPLE] for text in texts)[:_SAMPLE]
        estimate = max(context, characters * len(vocabulary.encode(sample)) // len(sample))
        raise PromptTooLong(estimate, context, "messages" if request.messages else "prompt")
    _check_what_templates_multiply(request)


def _check_what_templates_multiply(request: ChatRequest) -> None:
    """They write a special token for every turn, and indent every JSON value by its depth."""
    for name, value in request.template_kwargs.items():
        if name.endswith("_token") and len(str(value)) > MAX_SPECIAL_TOKEN_LENGTH:
            message = f"chat_template_kwargs.{name[:60]} is over {MAX_SPECIAL_TOKEN_LENGTH} characters."
            raise RequestError(message, param="chat_template_kwargs")
    level: list[Any] = [request.template_kwargs, *(tool.parameters for tool in request.tool_use.tools)]
    level += [call.arguments_object for message in request.messages for call in message.tool_calls]
    depth = total = 0
    while level := [inner for value in level for inner in _values_in(value)]:
        depth += 1
        if (total := total + depth * len(level)) > MAX_TOTAL_DEPTH:
            raise RequestError(
                "The tools, calls and template variables hold too many deeply nested values: "
                f"their depths add up to over {MAX_TOTAL_DEPTH}."
            )


def _values_in(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def check_length(text: str, vocabulary: Vocabulary, context: int, param: str) -> None:
    """Tokenising takes about 200 bytes for each token, so stop counting once the answer is beyond doubt."""
    if len(text) <= max(_SAMPLE, _CHARACTERS_WORTH_SAMPLING * context):
        return
    tokens = 0
    for start in range(0, len(text), _SAMPLE):
        tokens += len(vocabulary.encode(text[start : start + _SAMPLE]))
        if tokens > 2 * context:
            raise PromptTooLong(tokens * len(text) // min(len(text), start + _SAMPLE), context, param)


@contextmanager
def render_deadline(request: ChatRequest) -> Iterator[None]:
    """Jinja has no time limit, so a trace function looks at the clock.

    No object of ours could: transformers keeps its sandbox to itself, and gives a template only plain copies.
    """
    if request.length <= _LONGEST_UNTIMED:
        yield
        return
    deadline, calls, earlier = time.thread_time() + RENDER_SECONDS, itertools.count(), sys.gettrace()

    def check_clock(*_: object) -> None:
        if next(calls) % 1024 == 0 and time.thread_time() > deadline:
            raise _OutOfTime

    try:
        sys.settrace(check_clock)
        yield
    except _OutOfTime:
        raise TimeoutError(f"it took over {RENDER_SECONDS} seconds. Send fewer of them.") from None
    finally:
        sys.settrace(earlier)


class _OutOfTime(BaseException):
    """It is raised once, so no `except Exception` on its way may swallow it."""
