"""How long a reply may think for, and what opens and closes its thought. These functions are pure."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from mlxserve.config.settings import Settings
from mlxserve.core.request import ChatRequest
from mlxserve.errors import BudgetTooLarge, InvalidThinkingBudget
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.pacing import UNPACED, Pacing
from mlxserve.thinking.protocols import BlockStyle

EFFORT_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048, "high": 8192}
SPLIT_CHARACTER_TOKENS = 3
"""A cut waits for a UTF-8 character to be finished, which may take this many more tokens."""

OpeningFor = Callable[[int | None], str]
"""The opening message for a cap."""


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
    stops_when_sure: bool = False

    @property
    def limit(self) -> int | None:
        return _lowest(self.max_tokens, self.context_left)


@dataclass(frozen=True)
class Overhead:
    """Tokens that a block costs beyond its budget."""

    opener: int
    tail: int
    separator: int
    opening_message: int = 0

    @property
    def thinking(self) -> int:
        return self.opener + self.opening_message + SPLIT_CHARACTER_TOKENS + self.tail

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
    message: str | None
    """The wrap-up that was asked for. None leaves it to `pacing`."""
    pacing: Pacing
    head: tuple[int, ...]
    """The tokens that are forced as the thought begins."""
    tail: tuple[int, ...]
    """The tokens that are forced at a cut."""
    overhead: Overhead
    cap: Cap
    expects_block: bool
    optional_tokens: int = 0
    """How many tokens of `overhead` are built-in wordings, which are left out where room is short."""

    @property
    def needs_closed_prompt(self) -> bool:
        return self.expects_block and not self.cap.has_room

    @property
    def budget(self) -> int | None:
        """The budget as it is reported before the reply begins."""
        return self.cap.tokens if self.expects_block else None

    @property
    def answer_room(self) -> float:
        """What is left of the limit after the longest thought."""
        limit, budget = self.allowance.limit, self.cap.tokens
        return math.inf if limit is None else limit - self.overhead.thinking - (budget or 0)

    def within(self, context_left: int) -> "ThinkingPlan":
        """The plan with less room. Only `allowance` changes: the processor plans again from that."""
        return replace(self, allowance=replace(self.allowance, context_left=context_left))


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
    when_sure = (
        settings.stop_thinking_when_sure if options.stops_when_sure is None else options.stops_when_sure
    )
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
        # With tools, the thought also has to plan a call, which no short answer shows.
        stops_when_sure=when_sure and not request.tool_use.tools,
    )


def plan_thinking(
    vocabulary: Vocabulary,
    style: BlockStyle,
    opening: Opening,
    allowance: Allowance,
    message: str | None = None,
    pacing: Pacing = UNPACED,
) -> ThinkingPlan:
    """Raises `InvalidThinkingBudget` if a budget that someone chose leaves no room for an answer."""
    expects_block = opening is Opening.OPEN or (opening.may_think and style.declared)
    if not expects_block:
        allowance = replace(allowance, lower_to_fit=True)
    answer_style = style.for_reply(may_call=False)
    tail = _forced_tail(vocabulary, answer_style, "")
    overhead = Overhead(
        opener=len(vocabulary.encode_within(style.protocol.start)) if opening is Opening.UNOPENED else 0,
        tail=len(tail),
        separator=len(vocabulary.encode_within(answer_style.separator)),
    )
    bare = ThinkingPlan(style, opening, allowance, message, pacing, (), tail, overhead, Cap(), expects_block)
    if not opening.may_think:
        return bare
    _refuse_closer(style, pacing.opening_message or "", "thinking_opening_message")
    plan = _with_messages(bare, vocabulary, _always(pacing.opening_message), message or "")
    return _paced(plan, vocabulary) if pacing.is_on and plan.cap.tokens != 0 else plan


def _paced(plan: ThinkingPlan, vocabulary: Vocabulary) -> ThinkingPlan:
    """The plan with as many of the built-in wordings as fit, where the user gave none."""
    pacing, own_opening, own_wrap_up = plan.pacing, plan.pacing.opening_message, plan.message
    # A budget that fits stays as it is, so the wordings come out of the answer's room.
    allowance = replace(plan.allowance, chosen=plan.cap.cause == "budget", lower_to_fit=True)
    lenient = replace(plan, allowance=allowance)
    opening = pacing.built_in_opening if own_opening is None else _always(own_opening)
    wrap_up = pacing.built_in_wrap_up if own_wrap_up is None else own_wrap_up
    for wordings in ((opening, wrap_up), (opening, own_wrap_up or ""), (_always(own_opening), wrap_up)):
        paced = _with_messages(lenient, vocabulary, *wordings)
        if _leaves_enough(paced, plan):
            added = paced.overhead.thinking - plan.overhead.thinking
            return replace(paced, allowance=plan.allowance, optional_tokens=added)
    return plan


def _always(message: str | None) -> OpeningFor:
    return lambda _budget: message or ""


def _leaves_enough(paced: ThinkingPlan, plain: ThinkingPlan) -> bool:
    """The wordings may take half of the answer's room, or of a thought that only the limit bounds."""
    if 2 * paced.answer_room < plain.answer_room:
        return False
    if plain.cap.cause == "budget":
        return paced.cap == plain.cap
    return 2 * (paced.cap.tokens or 0) >= (plain.cap.tokens or 0)


def _with_messages(
    plan: ThinkingPlan, vocabulary: Vocabulary, opening_for: OpeningFor, wrap_up: str
) -> ThinkingPlan:
    """The plan with these messages, and the cap that they leave."""
    tail = _forced_tail(vocabulary, plan.style.for_reply(may_call=False), wrap_up.rstrip())
    overhead = replace(plan.overhead, tail=len(tail), opening_message=0)
    # Refuse a budget that does not fit before it is adjusted, so that the error names the limit that it
    # really needs.
    asked_head = _forced_head(plan, vocabulary, opening_for, plan.allowance.budget)
    _fit_budget(plan.allowance, replace(overhead, opening_message=len(asked_head)))
    cap = without_opening = _fit_budget(plan.allowance, overhead)
    # The opening depends on the cap, and its length may lower the cap. So room is added until it fits.
    while len(head := _forced_head(plan, vocabulary, opening_for, cap.tokens)) > overhead.opening_message:
        overhead = replace(overhead, opening_message=len(head))
        cap = replace(_fit_budget(plan.allowance, overhead), has_room=without_opening.has_room)
    return replace(plan, head=head, tail=tail, overhead=replace(overhead, opening_message=len(head)), cap=cap)


def _forced_head(
    plan: ThinkingPlan, vocabulary: Vocabulary, opening_for: OpeningFor, budget: int | None
) -> tuple[int, ...]:
    style = plan.style.for_reply(may_call=False)
    lead = plan.pacing.missing_white_space(style) if plan.opening is Opening.OPEN else style.after_start
    if lead is None or budget == 0 or not (line := opening_for(budget).strip()):
        return ()
    line = line.replace("{budget}", str(plan.allowance.limit if budget is None else budget))
    return tuple(vocabulary.encode_within(f"{lead}{line}\n", controls=False))


def _forced_tail(vocabulary: Vocabulary, style: BlockStyle, message: str) -> tuple[int, ...]:
    _refuse_closer(style, message, "reasoning_budget_message")
    return closing_tokens(vocabulary, style, f"\n{message}" if message else "")


def closing_tokens(vocabulary: Vocabulary, style: BlockStyle, last_words: str) -> tuple[int, ...]:
    text = last_words + style.before_end
    return (*vocabulary.encode_within(text, controls=False), *vocabulary.encode_within(style.protocol.end))


def _refuse_closer(style: BlockStyle, message: str, param: str) -> None:
    if (end := style.protocol.end) in message:
        raise InvalidThinkingBudget(f"{param} must not contain {end}: the server writes that.", param=param)


def _fit_budget(allowance: Allowance, overhead: Overhead) -> Cap:
    """The budget, lowered if an answer would not fit after it. Raises if it may not be lowered."""
    budget, limit = allowance.budget, allowance.limit
    if limit is None or (budget is None and not allowance.reserve):
        return Cap(budget)
    if allowance.chosen and budget is not None:
        needed = budget + overhead.thinking + overhead.shortest_answer
        if needed <= limit:
            return Cap(budget)
        if allowance.max_tokens is not None and needed > allowance.max_tokens and not allowance.lower_to_fit:
            raise BudgetTooLarge(
                f"A thinking budget of {budget} leaves no room for an answer within {allowance.max_tokens} "
                f"tokens: it requires max_tokens >= {needed}. Raise {allowance.max_tokens_name}, lower "
                "thinking_budget, or start the server with --fit-thinking-budget.",
                needed,
            )
    kept_for_answer = max(min(allowance.reserve, limit // 2), overhead.shortest_answer)
    room = limit - kept_for_answer - overhead.thinking
    if room < 0:
        return Cap(0, "reserve", has_room=False)
    return Cap(budget) if budget is not None and budget <= room else Cap(room, "reserve")


def _lowest(*numbers: int | None) -> int | None:
    return min((number for number in numbers if number is not None), default=None)
