"""The `context` of /api/generate: the conversation so far, as a list of numbers that the client sends back.

Ollama's numbers are tokens. Ours spell the messages, so that the model's template renders them as a chat.
"""

from collections.abc import Sequence
from typing import Literal

from pydantic import TypeAdapter
from pydantic_core import to_json

from mlxserve.api.schemas.body import Items
from mlxserve.core.pictures import with_notes
from mlxserve.core.request import Message
from mlxserve.errors import RequestError

_Turn = tuple[Literal["system", "user", "assistant"], str, str | None]
_TURNS = TypeAdapter[list[_Turn]](Items[_Turn])
_BYTES_IN_A_NUMBER = (
    3  # so that there are about as many numbers as tokens, and each fits any client's integer
)
_PICTURE_NOTE = "[image omitted: it was in an earlier request]"


def to_context(messages: Sequence[Message]) -> list[int]:
    turns = [
        (
            each.role,
            with_notes(each.content, {picture.mark for picture in each.pictures}, _PICTURE_NOTE),
            each.reasoning,
        )
        for each in messages
    ]
    text, size = to_json(turns), _BYTES_IN_A_NUMBER
    return [int.from_bytes(text[at : at + size].ljust(size)) for at in range(0, len(text), size)]


def from_context(context: Sequence[int]) -> list[Message]:
    try:
        text = b"".join(number.to_bytes(_BYTES_IN_A_NUMBER) for number in context)
        return [Message(*turn) for turn in _TURNS.validate_json(text or b"[]")]
    except (OverflowError, ValueError):
        message = "context is not one that this server returned. Send that back unchanged, or leave it out."
        raise RequestError(message, param="context") from None
