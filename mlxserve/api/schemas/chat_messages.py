"""Messages as OpenAI's chat API and Ollama's both spell them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from mlxserve.api.schemas.body import Body, Items, at_most
from mlxserve.api.schemas.content import (
    ROLES,
    Content,
    flatten,
    joined,
    listed_pictures,
    newest_turn,
    reasoning_in,
)
from mlxserve.api.schemas.tools import CallEntry
from mlxserve.core.limits import MAX_MESSAGES
from mlxserve.core.request import Message

_Role = Literal["system", "developer", "user", "assistant", "tool", "function"]


class ChatMessage(Body):
    role: Annotated[_Role, BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role)]
    content: Content = Field(default_factory=list)
    images: list[Any] = Field(default_factory=list)
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Annotated[Items[CallEntry], at_most(MAX_MESSAGES)] = Field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = Field(None, validation_alias=AliasChoices("tool_name", "name"))

    def message(self, place: str, newest: bool) -> Message:
        param = f"{place}.content"
        listed = listed_pictures(self.images, param, f"{place}.images", newest=newest)
        content = joined([*listed, flatten(self.content, param, newest=newest)])
        said = Message(ROLES[self.role], content.text, pictures=content.pictures)
        if self.role != "assistant":
            return replace(said, tool_call_id=self.tool_call_id, name=self.name)
        echoes = [self.reasoning_content, self.reasoning, self.thinking, reasoning_in(self.content)]
        # Take the first that has text. An empty one still says that the turn had a thinking block.
        reasoning = max((echo for echo in echoes if echo is not None), key=bool, default=None)
        return replace(said, reasoning=reasoning, tool_calls=tuple(entry.call() for entry in self.tool_calls))


ChatMessages = Annotated[Items[ChatMessage], at_most(MAX_MESSAGES)]


def to_messages(given: Sequence[ChatMessage]) -> tuple[Message, ...]:
    newest = newest_turn([ROLES[message.role] for message in given])
    return tuple(message.message(f"messages[{i}]", i in newest) for i, message in enumerate(given))
