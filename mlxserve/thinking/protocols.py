"""How each family of models marks its reasoning. A new family is a new row."""

from dataclasses import astuple, dataclass, replace


@dataclass(frozen=True)
class Headers:
    """For a protocol in which every part of a reply has a header that names its channel."""

    turn: str
    answer: str
    end: str
    reasoning_word: str
    call_word: str = ""
    """The word that makes a header the start of a call, in protocols that have one."""
    call_end: str = ""
    call: str = ""
    """In other protocols, the header for the tool `{name}`. The call then has delimiters of its own."""


@dataclass(frozen=True)
class Frame:
    """For a protocol that puts delimiters around the answer too, even an empty one. Calls come after it."""

    answer_start: str
    answer_end: str
    message_end: str


@dataclass(frozen=True)
class ReasoningProtocol:
    name: str
    start: str
    end: str
    headers: Headers | None = None
    frame: Frame | None = None
    unique_prefix: str = ""
    """Where other markup begins as `start` does, the shortest beginning that can only be a thought's."""

    @property
    def answer_markup(self) -> tuple[str, ...]:
        return astuple(self.frame) if self.frame else ()

    def appears_in(self, text: str) -> bool:
        # With headers, the end delimiter closes every message, and other families use it too.
        return self.start in text or (self.end in text and not self.headers)


@dataclass(frozen=True)
class BlockStyle:
    """A protocol, and the text that one template puts around it."""

    protocol: ReasoningProtocol
    after_start: str = "\n"
    before_end: str = "\n"
    separator: str = "\n\n"
    declared: bool = True
    """False if the template shows no sign of reasoning: a block is then capped but never expected."""
    has_space_before_answer: bool = False
    """The model writes a space that is the template's, as in "Assistant: Hello"."""

    def opened(self, reasoning: str = "") -> str:
        return self.protocol.start + self.after_start + reasoning

    @property
    def closing(self) -> str:
        return self.before_end + self.protocol.end + self.separator

    def for_reply(self, *, may_call: bool) -> "BlockStyle":
        """The style for a generated reply. With headers, the answer's is forced unless a call may follow."""
        if headers := self.protocol.headers:
            separator = headers.turn + ("" if may_call else headers.answer)
        elif frame := self.protocol.frame:
            separator = frame.answer_start
        else:
            return self
        return replace(self, after_start="", before_end="", separator=separator)


THINK = ReasoningProtocol("think tags", "<think>", "</think>")
HARMONY = ReasoningProtocol(
    "harmony channels",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    Headers(
        "<|start|>assistant", "<|channel|>final<|message|>", "<|message|>", "analysis", "to=", "<|call|>"
    ),
    unique_prefix="<|channel|>a",
)
RECIPIENTS = ReasoningProtocol(
    "messages to self",
    " to=self<|message|>",
    "<|eom|>",
    Headers(
        "<|start|>assistant",
        " to=user<|message|>",
        "<|message|>",
        "to=self<|message|>",
        call=" to={name}<|message|>",
    ),
    unique_prefix=" to=self",
)
XTML = ReasoningProtocol(
    "XTML elements",
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    frame=Frame("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    unique_prefix="<|open|>th",
)

PROTOCOLS = (
    HARMONY,
    RECIPIENTS,
    XTML,
    ReasoningProtocol("Solar think tokens", "<|think:start|>", "<|think:end|>"),
    ReasoningProtocol("Gemma thought channel", "<|channel>thought", "<channel|>"),
    ReasoningProtocol("Mistral think tokens", "[THINK]", "[/THINK]"),
    ReasoningProtocol("Seed think tags", "<seed:think>", "</seed:think>"),
    ReasoningProtocol("LongCat think tags", "<longcat_think>", "</longcat_think>"),
    THINK,
)
