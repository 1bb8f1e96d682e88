"""Fields that several APIs share, under all the names that clients give them."""

from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from mlxserve.api.schemas.body import Body, at_most
from mlxserve.api.schemas.refused import refuse_unsupported
from mlxserve.config.values import Integer, Number, Penalty, Probability, RepetitionPenalty, Temperature
from mlxserve.core.limits import MAX_COUNT, MAX_FORCED_MESSAGE_LENGTH, MAX_STOP_LENGTH, MAX_STOPS
from mlxserve.core.request import EFFORTS, Cut, Json, Sampling, ThinkingOptions
from mlxserve.errors import InvalidThinkingBudget, RequestError

_OTHER_BUDGET_NAMES = (
    "thinking_token_budget",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "reasoning_budget",
    "reasoning_max_tokens",
)
_EFFORTS = ("none", *EFFORTS)
_THINKING_TYPES = {"enabled": True, "adaptive": True, "auto": None, "disabled": False, "between_tools": False}

T = TypeVar("T")
TokenLimit = Annotated[
    Annotated[Integer, Field(ge=1)] | None, BeforeValidator(lambda limit: None if limit == -1 else limit)
]
_Repetition = Annotated[RepetitionPenalty | None, BeforeValidator(lambda penalty: penalty or None)]
_Biases = Annotated[dict[int, Annotated[Number, Field(ge=-100, le=100)]], Field(fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    at_most(MAX_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class SamplingFields(Body):
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Integer | None = Field(None, ge=-1)
    min_p: Probability | None = None
    repetition_penalty: _Repetition = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: _Biases | None = None
    seed: Integer | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if isinstance(data, dict):
            refuse_unsupported(data, supported=cls.model_fields)
        return data

    def sampling(self) -> Sampling:
        values = {name: getattr(self, name) for name in SamplingFields.model_fields if name != "seed"}
        return Sampling(**values, seed=None if self.seed == -1 else self.seed)


class _ThinkingObject(Body):
    type: str | None = None
    budget_tokens: Any = None
    display: str | None = None


class _ReasoningObject(Body):
    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Any = None
    summary: str | None = None


class ThinkingFields(Body):
    thinking_budget: Any = None
    thinking_token_budget: Any = None
    reasoning_budget_tokens: Any = None
    thinking_budget_tokens: Any = None
    reasoning_budget: Any = None
    reasoning_max_tokens: Any = None
    reasoning_budget_message: str | None = Field(None, max_length=MAX_FORCED_MESSAGE_LENGTH)
    thinking_opening_message: str | None = Field(None, max_length=MAX_FORCED_MESSAGE_LENGTH)
    thinking_cut: Cut | None = None
    pace_thinking: bool | None = None
    stop_thinking_when_sure: bool | None = None
    thinking_seconds: Number | None = Field(None, ge=0, le=MAX_COUNT)
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    thinking: _ThinkingObject | bool = _ThinkingObject()
    reasoning: _ReasoningObject = _ReasoningObject()
    chat_template_kwargs: Json = Field(default_factory=dict)

    def thinking_options(self, effort: str | None = None) -> ThinkingOptions:
        """`effort` is from a field that only one API has. Where fields disagree, the first listed wins."""
        in_kwargs = self.chat_template_kwargs.get("reasoning_effort")
        effort = _effort(self.reasoning_effort or self.reasoning.effort or effort or in_kwargs)
        budget, ceiling = self._budget(), self._ceiling()
        return ThinkingOptions(
            enabled=self._is_enabled(effort),
            budget=budget,
            ceiling=ceiling,
            effort=None if effort == "none" else effort,
            seconds=self.thinking_seconds,
            message=self.reasoning_budget_message,
            opening_message=self.thinking_opening_message,
            cut=self.thinking_cut,
            is_paced=self.pace_thinking,
            stops_when_sure=self.stop_thinking_when_sure,
        )

    def template_kwargs(self) -> Json:
        """The template variables, without those that `thinking_options` reads.

        A budget that was written into the prompt would make the cache miss whenever it changed.
        """
        taken = ("enable_thinking", "thinking", "reasoning_effort", "thinking_budget", *_OTHER_BUDGET_NAMES)
        return {name: value for name, value in self.chat_template_kwargs.items() if name not in taken}

    def _budget(self) -> int | None:
        budgets = [_count(self.thinking_budget, "thinking_budget", may_be_unset=False)]
        budgets += [_count(getattr(self, name), name) for name in _OTHER_BUDGET_NAMES]
        for name in ("thinking_budget", *_OTHER_BUDGET_NAMES):
            budgets.append(_count(self.chat_template_kwargs.get(name), f"chat_template_kwargs.{name}"))
        return _first_given(budgets)

    def _ceiling(self) -> int | None:
        ceilings = [
            _count(getattr(self.thinking, "budget_tokens", None), "thinking.budget_tokens"),
            _count(self.reasoning.max_tokens, "reasoning.max_tokens"),
        ]
        return _first_given(ceilings)

    def _is_enabled(self, effort: str | None) -> bool | None:
        switches = [self.enable_thinking]
        for name in ("enable_thinking", "thinking"):
            switches.append(_boolean(self.chat_template_kwargs.get(name), f"chat_template_kwargs.{name}"))
        switches += [self._thinking_switch(), self.reasoning.enabled]
        if effort is not None:
            switches.append(effort != "none")
        return _first_given(switches)

    def _thinking_switch(self) -> bool | None:
        if isinstance(self.thinking, bool):
            return self.thinking
        if self.thinking.type not in (None, *_THINKING_TYPES):
            raise RequestError("thinking.type must be enabled, adaptive or disabled.", param="thinking.type")
        return _THINKING_TYPES.get(self.thinking.type or "auto")


def _first_given(values: list[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)


def _count(value: Any, param: str, *, may_be_unset: bool = True) -> int | None:
    """With `may_be_unset`, -1 means that no count was given, as it does in other servers."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or (may_be_unset and value == -1):
        return None
    if type(value) is not int or not 0 <= value <= MAX_COUNT:
        raise InvalidThinkingBudget(f"{param} must be an integer from 0 to {MAX_COUNT}.", param)
    return value


def _boolean(value: Any, param: str) -> bool | None:
    if value is not None and not isinstance(value, bool):
        raise RequestError(f"{param} must be true or false.", param=param)
    return value


def _effort(value: Any) -> str | None:
    effort = str(value or "").strip().lower()
    if effort in ("", "auto", "default"):
        return None
    if effort not in _EFFORTS:
        raise RequestError(
            f"reasoning_effort must be one of {', '.join(_EFFORTS)}.", param="reasoning_effort"
        )
    return effort
