"""The guards on a parsed request, so that an absurd prompt costs neither minutes nor gigabytes."""

from collections.abc import Iterable
from typing import Any

from mlxserve.core.limits import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_MESSAGES,
    MAX_SCHEMA_CHARACTERS,
    MAX_SPECIAL_TOKEN_LENGTH,
    MAX_TEMPLATE_DEPTH,
)
from mlxserve.core.request import ChatRequest
from mlxserve.errors import PromptTooLong, RequestError
from mlxserve.models.vocabulary import Vocabulary

# A text with fewer characters than this for each token of context is tokenised without an estimate first.
_CHARACTERS_WORTH_SAMPLING = 6
_SAMPLE_CHARACTERS = 50_000


def check_size(request: ChatRequest, vocabulary: Vocabulary, context: int) -> None:
    if (count := request.length) > MAX_MESSAGES:
        raise RequestError(
            f"There are {count} messages and calls; the limit is {MAX_MESSAGES}.", param="messages"
        )
    if request.constraint and len(str(request.constraint)) > MAX_SCHEMA_CHARACTERS:
        param = request.constraint.param
        message = f"The schema in {param} is over {MAX_SCHEMA_CHARACTERS} characters."
        raise RequestError(message, param=param, code="invalid_schema")
    _check_characters(request, vocabulary, context)
    if isinstance(request.raw_prompt, str):
        check_length(request.raw_prompt + request.suffix, vocabulary, context, "prompt")
    _check_special_tokens(request)
    _check_depth(request)


def _check_characters(request: ChatRequest, vocabulary: Vocabulary, context: int) -> None:
    """Refuse a request that is far too long before rendering it. A sample gives its length in tokens."""
    calls = [call for message in request.messages for call in message.tool_calls]
    texts = [message.content + (message.reasoning or "") for message in request.messages]
    texts += [*(call.name + call.arguments for call in calls), str(request.template_kwargs)]
    texts += [str(tool.as_function()) for tool in request.tool_use.tools]
    texts += [request.raw_prompt, request.suffix] if isinstance(request.raw_prompt, str) else []
    if (characters := sum(map(len, texts))) > MAX_CHARACTERS_PER_TOKEN * context:
        sample = "".join(text[:_SAMPLE_CHARACTERS] for text in texts)[:_SAMPLE_CHARACTERS]
        estimate = max(context, characters * len(vocabulary.encode(sample)) // len(sample))
        raise PromptTooLong(estimate, context, "messages" if request.messages else "prompt")


def _check_special_tokens(request: ChatRequest) -> None:
    """A template writes variables such as `eos_token` once for every turn, which multiplies their length."""
    for name, value in request.template_kwargs.items():
        if name.endswith("_token") and len(str(value)) > MAX_SPECIAL_TOKEN_LENGTH:
            message = f"chat_template_kwargs.{name[:60]} is over {MAX_SPECIAL_TOKEN_LENGTH} characters."
            raise RequestError(message, param="chat_template_kwargs")


def _check_depth(request: ChatRequest) -> None:
    level: list[Any] = [request.template_kwargs, *(tool.parameters for tool in request.tool_use.tools)]
    level += [call.arguments_object for message in request.messages for call in message.tool_calls]
    for _ in range(MAX_TEMPLATE_DEPTH):
        level = [inner for value in level for inner in _values_in(value)]
    if level:
        raise RequestError(
            f"A tool, a call or a template variable is too deeply nested; the limit is {MAX_TEMPLATE_DEPTH}."
        )


def _values_in(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def check_length(text: str, vocabulary: Vocabulary, context: int, param: str) -> None:
    """Refuse a text that is clearly longer than the context, without tokenising all of it.

    Tokenising takes about 200 bytes for each token, so this counts in slices and stops early.
    """
    if len(text) <= max(_SAMPLE_CHARACTERS, _CHARACTERS_WORTH_SAMPLING * context):
        return
    tokens = 0
    for start in range(0, len(text), _SAMPLE_CHARACTERS):
        tokens += len(vocabulary.encode(text[start : start + _SAMPLE_CHARACTERS]))
        if tokens > 2 * context:
            raise PromptTooLong(
                tokens * len(text) // min(len(text), start + _SAMPLE_CHARACTERS), context, param
            )
