"""The texts to embed, as OpenAI's and Ollama's routes both take them."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from mlxserve.api.schemas.body import Items
from mlxserve.core.limits import MAX_TEXTS


def within_limit(texts: Any) -> Any:
    if isinstance(texts, list) and len(texts) > MAX_TEXTS:
        raise ValueError(
            f"There are {len(texts)} texts; the limit is {MAX_TEXTS}. Send them in several requests"
        )
    return texts


def _holds_token_ids(given: Any) -> bool:
    """OpenAI also takes a list of token ids, or a list of such lists."""
    first = given[0] if isinstance(given, list) and given else None
    if isinstance(first, list) and first:
        first = first[0]
    return type(first) is int


def _as_list(given: Any) -> Any:
    if isinstance(given, str):
        return [given] if given else []
    if _holds_token_ids(given):
        raise ValueError(
            "Send text, since token ids belong to another model's vocabulary. "
            "In LangChain, set check_embedding_ctx_length=False"
        )
    return within_limit(given)


Texts = Annotated[Items[str], BeforeValidator(_as_list)]
