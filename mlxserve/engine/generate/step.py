"""What the scheduler asks of the runner, and what it hears back. All of it is plain data."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from mlxserve.core.pictures import PlacedPicture
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.output.processor import Logprobs
from mlxserve.thinking.processor import TokenMask


@dataclass(frozen=True)
class Abilities:
    """What a loaded model's passes can do. The defaults are those of most models."""

    batches: bool = True
    ragged: bool = True
    """The rows of a pass may have different numbers of tokens."""
    grouped: bool = True
    """Rows may have separate attention caches. Otherwise all share one, padded to the longest."""
    rollback: Literal["token", "pass", "none"] = "token"
    """How finely the last pass can be taken back."""
    streams_experts: bool = False
    """A pass waits for the disk in every layer, and a wide one reads all the experts however wide it is."""
    runs_ahead: bool = True
    """A pass may take a token that nobody has read yet. In a cluster it may not: the ranks need it first."""
    needs_snapshots: bool = False
    """The prompt cache can resume only where a snapshot was taken."""
    max_draft_depth: int = 0
    """The deepest draft that is worth asking its drafter for. 0 if it has none."""
    drafts_from_hidden: bool = False
    """Its drafter reads the hidden state before the last token, so only that token may be pending."""

    @property
    def drawbacks(self) -> list[str]:
        """What it does worse than most models, in a user's words."""
        drawbacks = []
        if not self.batches:
            drawbacks.append("its requests take turns, since its caches cannot be batched")
        elif not self.grouped:
            drawbacks.append("a batch pads every request to the longest")
        if self.batches and not self.ragged:
            drawbacks.append("only requests with equally many new tokens share a pass")
        if self.rollback == "none":
            drawbacks.append("it cannot check drafts")
        elif self.rollback == "pass":
            drawbacks.append("a rejected draft undoes its whole pass")
        return drawbacks


@dataclass(slots=True)
class Store:
    """Put a sequence's first `length` tokens in the prompt cache."""

    id: str
    length: int
    snapshot: bool = False


@dataclass(slots=True)
class Restore:
    """Give a sequence a state, with as many of `tokens` in it as the prompt cache has."""

    request: GenerationRequest
    tokens: tuple[int, ...]
    reserved: int
    """How many tokens its buffers are made for."""


@dataclass(slots=True)
class Encode:
    """A slice of the work of turning a sequence's next picture into features."""

    id: str
    picture: PlacedPicture


@dataclass(slots=True)
class Draw:
    """Sample from a sequence's last pass: a token after its known ones, and one after each drafted token."""

    id: str
    mask: TokenMask | None = None
    grammar_masks: tuple[bytes, ...] = ()
    """One mask for each position, in place of `mask`. Positions past the last mask are not drawn."""
    is_trial: bool = False
    """Take the likeliest token instead, with log-probabilities."""


@dataclass(slots=True)
class Chunk:
    """One sequence's row of a forward pass."""

    id: str
    tokens: tuple[int, ...] = ()
    """If empty, the row is the token that this very step draws, which nobody has read yet."""
    draft: tuple[int, ...] = ()
    draft_depth: int = 0
    """How many tokens the drafter is to add."""
    shows_draft: bool = False
    """The drafter's tokens are read at once, so that a grammar can find their masks while the pass runs."""
    snapshot: bool = False
    reserved: int = 0
    """How many tokens its buffers may grow to, if they are full."""
    marks: bool = False
    """It begins a trial, so the state from before it is kept until the sequence rewinds."""

    @property
    def width(self) -> int:
        return max(1, len(self.tokens)) + len(self.draft) + self.draft_depth


@dataclass(slots=True)
class Step:
    """The runner does a step's parts in this order. All the chunks are one forward pass."""

    rollbacks: dict[str, int] = field(default_factory=dict)
    """How many positions of the last pass each sequence takes back."""
    rewinds: list[str] = field(default_factory=list)
    """The sequences that return to their marks."""
    stores: list[Store] = field(default_factory=list)
    frees: list[str] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)
    encode: Encode | None = None
    draws: list[Draw] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    is_prefill: bool = False
    """The pass makes no logits, and is waited for."""

    @property
    def may_be_slow(self) -> bool:
        return self.is_prefill or bool(self.stores or self.restores or self.encode)

    @property
    def request_ids(self) -> set[str]:
        """The sequences that the step works on, apart from those that it only rolls back or rewinds."""
        ids = {draw.id for draw in self.draws} | {chunk.id for chunk in self.chunks}
        ids |= {store.id for store in self.stores} | {restore.request.id for restore in self.restores}
        ids |= {self.encode.id} if self.encode else set()
        return ids | set(self.frees)


@dataclass(slots=True)
class CacheHit:
    num_cached: int
    num_shared: int
    """How many tokens match the nearest entry. Without a snapshot there, `num_cached` is less."""


@dataclass(slots=True)
class Drawn:
    tokens: list[int]
    draft: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)


@dataclass(slots=True)
class StepResult:
    drawn: dict[str, Drawn] = field(default_factory=dict)
    num_drafted: dict[str, int] = field(default_factory=dict)
    """How many tokens each row drafted in this step's pass. A drafter that has failed gives none."""
    shown_drafts: dict[str, list[int]] = field(default_factory=dict)
    is_interrupted: bool = False
    """The pass was given up, and its sequences are as they were before."""
    is_encoded: bool = False
    """The step's `encode` was the picture's last slice."""
    expert_counts: Counter[str] | None = None
    """With streamed experts, this pass's `tokens`, `hits`, `misses` and `bytes_read`."""
