"""How a thought is steered to fit its budget, and the built-in wordings of `pace_thinking`.

The wordings were chosen with `mlxserve bench --sweep`, so measure again before changing a word.
The opening, the sentence cut and the wrap-up were scored only together, so each one's share is unknown.
"""

from dataclasses import dataclass

from mlxserve.config.settings import Settings
from mlxserve.core.request import ChatRequest, Cut
from mlxserve.thinking.protocols import BlockStyle

SMALL_BUDGET = 128
LARGE_BUDGET = 1024

# An opening that ends in a full stop is often followed by no thought at all, and "steps" brings a mere plan.
_SMALL_OPENING = "Room is short: no restating, no full sentences. The working, in terse notes:"
_MODEST_OPENING = "I have about {budget} tokens, so no restating and no second thoughts. The working:"
_WRAP_UP = "Time is up. I will now give only the final answer, in the form that the user asked for."
_WRAP_UP_WITH_TOOLS = "Time is up. I will now call a tool if one is needed, and otherwise answer."


@dataclass(frozen=True)
class Pacing:
    """How one request's thinking is paced. Where a field is None, `is_on` decides."""

    is_on: bool = False
    opening_message: str | None = None
    cut: Cut | None = None
    may_call: bool = False
    prompt_ending: str = ""
    """The end of the prompt, which shows whether a prompt that opens the block has also begun the thought."""

    @property
    def cuts_at_sentences(self) -> bool:
        return self.is_on if self.cut is None else self.cut == "sentence"

    def built_in_opening(self, budget: int | None) -> str:
        """A large budget needs none, and must not be told to be terse."""
        if budget is None or budget >= LARGE_BUDGET:
            return ""
        return _SMALL_OPENING if budget <= SMALL_BUDGET else _MODEST_OPENING

    @property
    def built_in_wrap_up(self) -> str:
        return _WRAP_UP_WITH_TOOLS if self.may_call else _WRAP_UP

    def missing_white_space(self, style: BlockStyle) -> str | None:
        """The white space that the prompt lacks after its opener. None if it goes on into the thought."""
        _, opener, written = self.prompt_ending.rpartition(style.protocol.start)
        if not opener or written.strip():
            return None
        return "" if written else style.after_start


UNPACED = Pacing()


def pacing_for(request: ChatRequest, settings: Settings, prompt_ending: str) -> Pacing:
    """An empty opening message in a request means none, even with pacing on."""
    asked = request.thinking
    opening_message = settings.thinking_opening_message or None
    return Pacing(
        is_on=settings.pace_thinking if asked.is_paced is None else asked.is_paced,
        opening_message=opening_message if asked.opening_message is None else asked.opening_message,
        cut=asked.cut or settings.thinking_cut,
        may_call=bool(request.tool_use.callable),
        prompt_ending=prompt_ending,
    )
