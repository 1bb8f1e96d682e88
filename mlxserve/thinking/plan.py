"""How many tokens a reply may think for, and what closes its thought. Pure functions of the request."""

from dataclasses import dataclass, replace
from typing import Literal

from mlxserve.config.settings import Settings
from mlxserve.core.request import ChatRequest
from mlxserve.errors import InvalidThinkingBudget
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.protocols import BlockStyle

EFFORT_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048, "high": 8192}
SPLIT_CHARACTER_TOKENS = 3


@dataclass(frozen=True)
class Allowance:
    """What the request and the server ask for together."""

    budget: int | None = None
    chosen: bool = False
    """Someone chose this very number, so the reserve rule leaves it alone if it fits."""
    lower_to_fit: bool = False
    reserve: int = 0
    max_tokens: int | None = None
    max_tokens_name: str = "max_tokens"
    context_left: int | None = None
    seconds: float | None = None
    stops_loops: bool = False

    @property
    def limit(self) -> int | None:
        return _lowest(self.max_tokens, self.context_left)


@dataclass(frozen=True)
class Overhead:
    """Tokens that a block costs beyond its budget."""

    opener: int
    tail: int
    separator: int

    @property
    def thinking(self) -> int:
        return self.opener + SPLIT_CHARACTER_TOKENS + self.tail

    @property
    def shortest_answer(self) -> int:
        return self.separator + 1


@dataclass(frozen=True)
class Cap:
    tokens: int | None = None
    cause: Literal["budget", "reserve"] = "budget"
    has_room: bool = True
    """False if not even the forced tail fits."""


@dataclass(frozen=True)
class ThinkingPlan:
    style: BlockStyle
    opening: Opening
    allowance: Allowance
    message: str
    tail: tuple[int, ...]
    """The tokens that are forced at a cut."""
    overhead: Overhead
    cap: Cap
    expects_block: bool

    @property
    def needs_closed_prompt(self) -> bool:
        return self.expects_block and not self.cap.has_room

    @property
    def budget(self) -> int | None:
        """As it is reported before the reply begins."""
        return self.cap.tokens if self.expects_block else None

    def within(self, context_left: int) -> "ThinkingPlan":
        """The same plan, for a reply that has less room."""
        allowance = replace(self.allowance, context_left=context_left)
        cap = _fit_budget(allowance, self.overhead) if _may_think(self.opening) else self.cap
        return replace(self, allowance=allowance, cap=cap)


def allowance_for(request: ChatRequest, settings: Settings, context_left: int) -> Allowance:
    options = request.thinking
    budget: int | None
    if options.budget is not None:
        budget, chosen = options.budget, True
    elif options.default_budget is not None:
        budget, chosen = _lowest(options.default_budget, options.ceiling), False
    else:
        budget = _lowest(EFFORT_BUDGETS.get(options.effort or ""), options.ceiling, settings.thinking_budget)
        chosen = budget is not None and options.effort is None and options.ceiling is None
    return Allowance(
        budget=_lowest(budget, settings.max_thinking_budget),
        chosen=chosen,
        lower_to_fit=settings.fit_thinking_budget,
        reserve=settings.reply_reserve,
        max_tokens=request.max_tokens,
        max_tokens_name=request.max_tokens_name,
        context_left=context_left,
        seconds=settings.thinking_seconds if options.seconds is None else options.seconds,
        stops_loops=settings.stop_thinking_loops,
    )


def plan_thinking(
    vocabulary: Vocabulary, style: BlockStyle, opening: Opening, allowance: Allowance, message: str = ""
) -> ThinkingPlan:
    """Raises `InvalidThinkingBudget` if a budget that someone chose leaves no room for an answer."""
    may_think = _may_think(opening)
    expects_block = opening is Opening.OPEN or (may_think and style.declared)
    answer_style = style.for_reply(may_call=False)
    tail = _forced_tail(vocabulary, answer_style, message.rstrip() if may_think else "")
    overhead = Overhead(
        opener=len(vocabulary.encode_within(style.protocol.start)) if opening is Opening.UNOPENED else 0,
        tail=len(tail),
        separator=len(vocabulary.encode_within(answer_style.separator)),
    )
    if not expects_block:
        allowance = replace(allowance, lower_to_fit=True)
    cap = _fit_budget(allowance, overhead) if may_think else Cap()
    return ThinkingPlan(style, opening, allowance, message, tail, overhead, cap, expects_block)


def _may_think(opening: Opening) -> bool:
    return opening in (Opening.UNOPENED, Opening.OPEN)


def _forced_tail(vocabulary: Vocabulary, style: BlockStyle, message: str) -> tuple[int, ...]:
    end = style.protocol.end
    if end in message:
        raise InvalidThinkingBudget(
            f"reasoning_budget_message must not contain {end}: the server writes that.",
            param="reasoning_budget_message",
        )
    text = (f"\n{message}" if message else "") + style.before_end
    return (*vocabulary.encode_within(text, controls=False), *vocabulary.encode_within(end))


def _fit_budget(allowance: Allowance, overhead: Overhead) -> Cap:
    budget, limit = allowance.budget, allowance.limit
    if limit is None or (budget is None and not allowance.reserve):
        return Cap(budget)
    if allowance.chosen and budget is not None:
        needed = budget + overhead.thinking + overhead.shortest_answer
        if needed <= limit:
            return Cap(budget)
        if allowance.max_tokens is not None and needed > allowance.max_tokens and not allowance.lower_to_fit:
            raise InvalidThinkingBudget(
                f"A thinking budget of {budget} leaves no room for an answer within {allowance.max_tokens} "
                f"tokens: it requires max_tokens >= {needed}. Raise {allowance.max_tokens_name}, lower "
                "thinking_budget, or start the server with --fit-thinking-budget."
            )
    kept_for_answer = max(min(allowance.reserve, limit // 2), overhead.shortest_answer)
    room = limit - kept_for_answer - overhead.thinking
    if room < 0:
        return Cap(0, "reserve", has_room=False)
    return Cap(budget) if budget is not None and budget <= room else Cap(room, "reserve")


def _lowest(*numbers: int | None) -> int | None:
    return min((number for number in numbers if number is not None), default=None)
