"""What crosses to the engine's thread and back: plain Python values, never an MLX array."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mlxserve.cache.folder import CacheFolder
from mlxserve.checkpoint import Checkpoint
from mlxserve.errors import MlxserveError
from mlxserve.events import EndedBy, Event
from mlxserve.reply.assembler import ReplyAssembler
from mlxserve.reply.matcher import Matcher
from mlxserve.request import Purpose, Sampling
from mlxserve.settings import Settings
from mlxserve.thinking.processor import ThinkingBudgetProcessor
from mlxserve.vocabulary import Vocabulary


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
class Job:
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
    forks: Sequence[int] = ()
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
    job: Job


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
class JobEvent:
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


Notice = JobEvent | EngineStatus | Died
