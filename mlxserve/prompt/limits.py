"""Quick refusals, so that an absurd prompt costs neither seconds nor gigabytes."""

from mlxserve.errors import PromptTooLong, RequestError
from mlxserve.request import MAX_MESSAGES, ChatRequest
from mlxserve.vocabulary import Vocabulary

MAX_SCHEMA_CHARACTERS = 2**20
MAX_CHARACTERS_PER_TOKEN = 32  # ordinary text has about four
_CHARACTERS_WORTH_SAMPLING = 6  # for each token of context
_SAMPLE = 50_000


def check_size(request: ChatRequest, vocabulary: Vocabulary, context: int) -> None:
    calls = [call for message in request.messages for call in message.tool_calls]
    if (count := len(request.messages) + len(calls)) > MAX_MESSAGES:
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


def check_length(text: str, vocabulary: Vocabulary, context: int, param: str) -> None:
    """Tokenising takes about 200 bytes for each token, so stop counting once the answer is beyond doubt."""
    if len(text) <= max(_SAMPLE, _CHARACTERS_WORTH_SAMPLING * context):
        return
    tokens = 0
    for start in range(0, len(text), _SAMPLE):
        tokens += len(vocabulary.encode(text[start : start + _SAMPLE]))
        if tokens > 2 * context:
            raise PromptTooLong(tokens * len(text) // min(len(text), start + _SAMPLE), context, param)
