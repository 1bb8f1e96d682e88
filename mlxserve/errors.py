"""Failures whose message is meant for the user."""


class MlxserveError(Exception):
    """Reported as one line that names the cause, with no traceback."""


class EngineFailure(MlxserveError):
    """The process cannot go on, but a new one might."""


class RequestError(MlxserveError):
    """Ends one request. Each API gives it its own shape."""

    def __init__(
        self, message: str, *, param: str | None = None, code: str = "invalid_request", status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class InvalidThinkingBudget(RequestError, ValueError):
    """The budget is not a token count, or leaves no room for an answer."""

    def __init__(self, message: str, param: str = "thinking_budget") -> None:
        super().__init__(message, param=param, code="invalid_thinking_budget")


class BudgetTooLarge(InvalidThinkingBudget):
    def __init__(self, message: str, least_max_tokens: int) -> None:
        super().__init__(message)
        self.least_max_tokens = least_max_tokens


class RequestFailed(RequestError):
    """The request was not at fault."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The request failed: {cause}", code="server_error", status=500)
        self.cause = cause


class FilesChanged(RequestError):
    """A model's file is no longer the one that it was opened with."""

    def __init__(self, file: object) -> None:
        message = f"{file} changed while its model was in use. Try again, which loads the model anew."
        super().__init__(message, param="model", code="model_changed", status=503)


class UnsupportedModel(RequestError):
    """The model cannot run. Clients retry a server error, so this is a refusal."""

    def __init__(self, message: str) -> None:
        super().__init__(message, param="model", code="unsupported_model")


class PromptTooLong(RequestError):
    def __init__(self, tokens: int, context: int, param: str = "messages") -> None:
        # Agents compact their history when they recognise the error. So it begins with Anthropic's wording,
        # and goes on with OpenAI's.
        super().__init__(
            f"prompt is too long: {tokens} tokens > {context - 1} maximum. This model's maximum context "
            f"length is {context} tokens, which must also hold a reply; shorten the conversation.",
            param=param,
            code="context_length_exceeded",
        )
        self.tokens = tokens
        self.context = context


def cancelled() -> RequestError:
    return RequestError("The request was cancelled.", code="request_cancelled", status=499)


def first_line(error: BaseException) -> str:
    """The first line of the error's message, and the second too if the first ends in a colon."""
    first, *others = str(error).strip().splitlines() or [type(error).__name__]
    if others and first.rstrip().endswith(":"):
        return f"{first.rstrip()} {others[0]}"
    return first


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    is_ours = isinstance(error, MlxserveError)
    return RequestFailed(str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}")
