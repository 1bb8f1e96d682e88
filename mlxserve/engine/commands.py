"""What crosses to the engine's thread and back: plain Python values, never an MLX array."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mlxserve.cache.folder import CacheFolder
from mlxserve.config.settings import Settings
from mlxserve.core.events import EndedBy, Event
from mlxserve.core.request import Purpose, Sampling
from mlxserve.errors import MlxserveError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.output.assembler import ReplyAssembler
from mlxserve.output.grammar.matcher import Matcher
from mlxserve.thinking.processor import ThinkingBudgetProcessor


@dataclass(frozen=True, eq=False)
class ModelSpec:
    checkpoint: Checkpoint
    settings: Settings
    vocabulary: Vocabulary
    cache_folder: CacheFolder | None
    draft: Checkpoint | None

    @property
    def name(self) -> str:
        return self.checkpoint.name


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    """A request that has passed every check. Once admitted, it belongs to the engine's thread."""

    id: str
    model: ModelSpec
    prompt: list[int]
    limit: int
    sampling: Sampling
    top_logprobs: int | None
    processor: ThinkingBudgetProcessor
    assembler: ReplyAssembler
    grammar: Matcher | None = None
    snapshot_points: Sequence[int] = ()
    """Places where a later prompt is likely to part from this one."""
    keeps_reasoning: bool = True
    """False if the template drops this reply's reasoning once the user writes again."""
    purpose: Purpose = "chat"
    is_prewarm: bool = False


@dataclass(frozen=True)
class Load:
    model: ModelSpec


@dataclass(frozen=True)
class Admit:
    job: GenerationRequest


@dataclass(frozen=True)
class Cancel:
    job_id: str


@dataclass(frozen=True)
class EndThinking:
    job_id: str
    cause: EndedBy


@dataclass(frozen=True)
class Save:
    """Things have been quiet for a while, so the disk cache may be written."""


@dataclass(frozen=True)
class Unload:
    """Nothing has happened for so long that the models should give their memory back."""


@dataclass(frozen=True)
class Stop:
    pass


Command = Load | Admit | Cancel | EndThinking | Save | Unload | Stop


@dataclass(slots=True)
class RequestEvent:
    job_id: str
    event: Event


@dataclass(frozen=True)
class LoadedModel:
    checkpoint: Checkpoint
    weight_bytes: int


@dataclass(frozen=True)
class EngineStatus:
    loaded: dict[str, LoadedModel] = field(default_factory=dict)
    memory_bytes: int = 0
    cache_bytes: int = 0
    capacity_bytes: int = 0


@dataclass(frozen=True)
class Died:
    """The engine can do no more."""

    error: MlxserveError


EngineOutput = RequestEvent | EngineStatus | Died
