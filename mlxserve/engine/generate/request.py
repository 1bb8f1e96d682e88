"""What the engine is asked to generate, and with which model."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mlxserve.cache.folder import CacheFolder
from mlxserve.core.pictures import PlacedPicture
from mlxserve.core.request import Grammar, Sampling, ToolUse
from mlxserve.models.drafters import DrafterSpec
from mlxserve.models.spec import OpenModel
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.output.assembler import ReplyAssembler
from mlxserve.output.grammar.matcher import Matchers
from mlxserve.output.processor import OutputProcessor
from mlxserve.output.tools.formats import ToolFormat
from mlxserve.output.tools.reader import ToolSyntax
from mlxserve.thinking.plan import ThinkingPlan
from mlxserve.thinking.processor import AnswerRules, ThinkingBudgetProcessor


@dataclass(frozen=True)
class GenerationRequest:
    """A request that has passed every check. It is plain data, and can be written as JSON."""

    id: str
    model: str
    prompt: tuple[int, ...]
    max_tokens: int
    """With 0, nothing is generated and the request only fills the prompt cache."""
    thinking: ThinkingPlan
    sampling: Sampling = field(default_factory=Sampling)
    """The defaults are filled in, and a seed is drawn if the client gave none."""
    top_logprobs: int | None = None
    stops: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    """Besides the model's own."""
    tool_use: ToolUse = field(default_factory=ToolUse)
    grammar: Grammar | None = None
    verbatim: bool = False
    """Everything goes in the answer, delimiters and all, as in a text completion."""
    snapshot_points: tuple[int, ...] = ()
    """The positions at which a later prompt is likely to diverge from this one."""
    keeps_reasoning: bool = True
    """False if the template drops this reply's reasoning once the user writes again."""
    is_prewarm: bool = False
    cursor: int | None = None
    """For an editor's autocomplete, how many tokens come before the cursor. Only those will be sent again."""
    pictures: tuple[PlacedPicture, ...] = ()

    def keys(self, tokens: Iterable[int]) -> list[int]:
        """The prompt cache's keys for this request's first `tokens`. They differ only within pictures."""
        keys = list(tokens)
        for picture in self.pictures:
            keys[picture.start : picture.end] = picture.keys[: max(0, len(keys) - picture.start)]
        return keys

    @property
    def is_autocomplete(self) -> bool:
        return self.cursor is not None

    @property
    def max_snapshots(self) -> int:
        """Besides `snapshot_points`, one snapshot is taken where the prompt diverges from a cached one."""
        return len(self.snapshot_points) + 1

    @property
    def makes_trials(self) -> bool:
        return self.thinking.allowance.stops_when_sure and self.thinking.opening.may_think


@dataclass(frozen=True, eq=False)
class LanguageModel(OpenModel):
    vocabulary: Vocabulary
    tool_format: ToolFormat
    matchers: Matchers
    cache_folder: CacheFolder | None
    drafter: DrafterSpec | None


def output_processor_for(
    request: GenerationRequest, vocabulary: Vocabulary, tool_format: ToolFormat
) -> OutputProcessor:
    plan, tool_use = request.thinking, request.tool_use
    has_grammar = request.grammar is not None
    # Under a grammar, an answer in JSON is an answer, whatever its keys are.
    calls = ToolSyntax(tool_format, tool_use.callable, reads_bare_json=not has_grammar)
    rules = AnswerRules(
        calls=calls if tool_use.callable else None,
        banned_opener=tool_format.start if tool_use.tools and not tool_use.callable else "",
        has_grammar=has_grammar,
        verbatim=request.verbatim,
    )
    return OutputProcessor(
        vocabulary,
        ThinkingBudgetProcessor(
            vocabulary, plan.style, plan.opening, plan.allowance, plan.message, rules, plan.pacing
        ),
        ReplyAssembler(
            request.stops,
            may_call=bool(tool_use.callable),
            parallel=tool_use.parallel,
            verbatim=request.verbatim,
            with_logprobs=request.top_logprobs is not None,
        ),
        request.max_tokens,
        request.stop_tokens,
    )
