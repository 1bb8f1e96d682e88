"""What a client asks for, whichever API it came through."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from mlxserve.core.pictures import Picture

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
Cut = Literal["exact", "sentence"]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    is_strict: bool = False
    """A required call must then fit every keyword of its schema, or the request is refused."""

    def as_function(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text."""

    @property
    def is_whole(self) -> bool:
        return bool(self.arguments) and isinstance(self._value, dict)

    @property
    def arguments_object(self) -> Json:
        """The arguments as an object. Anything else is wrapped in one, so that the model still sees it."""
        return value if isinstance(value := self._value, dict) else {"input": value}

    @property
    def _value(self) -> object:
        try:
            return from_json(self.arguments or "{}", allow_inf_nan=False)
        except ValueError:
            return self.arguments


def function_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """A tool call in OpenAI's format, which chat templates read too."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True)
class ToolUse:
    tools: tuple[Tool, ...] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    only: tuple[str, ...] | None = None
    parallel: bool = True

    @property
    def callable(self) -> list[Tool]:
        """The tools that the model may call. The others stay in the prompt, so that the cache still hits."""
        return [
            tool
            for tool in self.tools
            if self.choice != "none" and (self.only is None or tool.name in self.only)
        ]


@dataclass(frozen=True)
class Constraint:
    """What the answer must be: JSON that fits `schema`, one of `choices`, or a match of `pattern`."""

    param: str
    """The field of the request that asked for it."""
    schema: Json | None = None
    choices: tuple[str, ...] = ()
    pattern: str | None = None
    is_strict: bool = False
    """If so, a schema with a keyword that cannot be enforced is refused."""


@dataclass(frozen=True)
class Grammar:
    source: str
    """In llguidance's Lark syntax."""
    param: str
    """The field of the request that it was made from."""


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    """In a tool message, the name of the tool that gave the result."""
    closed: bool = False
    """The reasoning is over, even if no content follows."""
    pictures: tuple[Picture, ...] = ()
    """`content` holds a mark for each of them, at the place where it appears."""

    @property
    def picture_bytes(self) -> int:
        return sum(len(picture.data) for picture in self.pictures)

    @property
    def can_be_continued(self) -> bool:
        """If a conversation ends with such a message, the reply continues it and starts no new turn."""
        return self.role == "assistant" and not self.tool_calls


@dataclass(frozen=True)
class Sampling:
    """None leaves a value to the server's settings, then to the model's defaults."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None


@dataclass(frozen=True)
class ThinkingOptions:
    enabled: bool | None = None
    budget: int | None = None
    """A budget that the user chose. The request is refused if it does not fit the token limit."""
    ceiling: int | None = None
    """A budget that an app filled in by itself. It is lowered if it does not fit the token limit."""
    default_budget: int | None = None
    """The `X-Thinking-Budget` header, which an app sends with all its requests.

    It replaces the server's budget and the effort's, and is lowered if it does not fit the token limit.
    """
    effort: str | None = None
    seconds: float | None = None
    message: str | None = None
    """The wrap-up message, which is written into a thought that is cut short."""
    opening_message: str | None = None
    cut: Cut | None = None
    is_paced: bool | None = None
    stops_when_sure: bool | None = None
    off_unless_asked: bool = False
    """If neither the request nor the server says, thinking is off, whatever the template does."""


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[Message, ...] = ()
    raw_prompt: str | tuple[int, ...] | None = None
    """Text or tokens to continue as they are, in place of `messages`."""
    suffix: str = ""
    """The text that is to follow the reply. The model then fills in the middle."""
    may_truncate: bool | None = None
    """Whether the oldest turns are dropped if the prompt is too long. None leaves it to the settings."""
    model: str | None = None
    max_tokens: int | None = None
    max_tokens_name: str = "max_tokens"
    """The name of that field in the client's API, for error messages."""
    sampling: Sampling = Sampling()
    thinking: ThinkingOptions = ThinkingOptions()
    tool_use: ToolUse = ToolUse()
    constraint: Constraint | None = None
    stop: tuple[str, ...] = ()
    top_logprobs: int | None = None
    """None asks for no log-probabilities, and 0 for the chosen token's alone."""
    template_kwargs: Json = field(default_factory=dict)
    keep_alive: float | None = None
    """The seconds for which the model is to stay loaded after the reply."""

    @property
    def length(self) -> int:
        """The number of messages plus the number of tool calls in them."""
        return sum(1 + len(message.tool_calls) for message in self.messages)

    @property
    def pictures(self) -> list[Picture]:
        return [picture for message in self.messages for picture in message.pictures]

    @property
    def has_grammar(self) -> bool:
        return self.constraint is not None or self.tool_use.choice == "required"
