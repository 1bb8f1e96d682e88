"""Arithmetic only: how many tokens a reply may think for, given its limit."""

from dataclasses import dataclass
from typing import Literal

from mlxserve.config.settings import Settings
from mlxserve.core.request import ChatRequest
from mlxserve.errors import InvalidThinkingBudget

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
class Plan:
    cap: int | None = None
    cause: Literal["budget", "reserve"] = "budget"
    has_room: bool = True
    """False if not even the forced tail fits, so the block must be closed in the prompt."""


def allowance_for(request: ChatRequest, settings: Settings, context_left: int) -> Allowance:
    options = request.thinking
    automatic = options.budget is None and (options.effort is not None or options.ceiling is not None)
    if automatic:
        budget = _lowest(EFFORT_BUDGETS.get(options.effort or ""), options.ceiling, settings.thinking_budget)
    else:
        budget = settings.thinking_budget if options.budget is None else options.budget
    return Allowance(
        budget=_lowest(budget, settings.max_thinking_budget),
        chosen=not automatic and budget is not None,
        lower_to_fit=settings.fit_thinking_budget,
        reserve=settings.reply_reserve,
        max_tokens=request.max_tokens,
        max_tokens_name=request.max_tokens_name,
        context_left=context_left,
        seconds=settings.thinking_seconds if options.seconds is None else options.seconds,
        stops_loops=settings.stop_thinking_loops,
    )


def plan_thinking(allowance: Allowance, overhead: Overhead) -> Plan:
    budget, limit = allowance.budget, allowance.limit
    if limit is None or (budget is None and not allowance.reserve):
        return Plan(budget)
    if allowance.chosen and budget is not None:
        needed = budget + overhead.thinking + overhead.shortest_answer
        if needed <= limit:
            return Plan(budget)
        if allowance.max_tokens is not None and needed > allowance.max_tokens and not allowance.lower_to_fit:
            raise InvalidThinkingBudget(
                f"A thinking budget of {budget} leaves no room for an answer within {allowance.max_tokens} "
                f"tokens: it requires max_tokens >= {needed}. Raise {allowance.max_tokens_name}, lower "
                "thinking_budget, or start the server with --fit-thinking-budget."
            )
    kept_for_answer = max(min(allowance.reserve, limit // 2), overhead.shortest_answer)
    room = limit - kept_for_answer - overhead.thinking
    if room < 0:
        return Plan(0, "reserve", has_room=False)
    return Plan(budget) if budget is not None and budget <= room else Plan(room, "reserve")


def _lowest(*numbers: int | None) -> int | None:
    return min((number for number in numbers if number is not None), default=None)
