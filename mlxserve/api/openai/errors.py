"""An error, as OpenAI's clients expect it."""

from mlxserve.core.request import Json
from mlxserve.errors import BudgetTooLarge, PromptTooLong, RequestError


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    details: Json = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, PromptTooLong):
        details |= {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
    if isinstance(error, BudgetTooLarge):
        details["least_max_tokens"] = error.least_max_tokens
    return {"error": details}
