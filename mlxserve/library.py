"""The thinking budget without the server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args
from weakref import WeakKeyDictionary

from mlxserve.chat.probe.template import PROMPT_ENDING_TOKENS, opening_of
from mlxserve.chat.render.template import ChatTemplate
from mlxserve.config.settings import Settings
from mlxserve.core.limits import MAX_COUNT
from mlxserve.core.request import Cut
from mlxserve.errors import InvalidThinkingBudget
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.pacing import Pacing
from mlxserve.thinking.plan import Allowance
from mlxserve.thinking.processor import ThinkingBudgetProcessor
from mlxserve.thinking.protocols import BlockStyle


@dataclass(frozen=True)
class _Probed:
    """What probing a tokenizer found.

    This must not refer to mlx-lm's tokenizer wrapper. The wrapper is its weak key, and would never be freed.
    """

    vocabulary: Vocabulary
    style: BlockStyle
    template_source: str


_probed: WeakKeyDictionary[Any, _Probed] = WeakKeyDictionary()


def cap_thinking(
    tokenizer: Any,
    prompt: str | Sequence[int],
    budget: int,
    *,
    max_tokens: int | None = None,
    message: str | None = None,
    pace_thinking: bool = False,
    thinking_opening_message: str | None = None,
    thinking_cut: Cut | None = None,
    has_tools: bool = False,
) -> ThinkingBudgetProcessor:
    """A logits processor that caps the thinking of one `mlx_lm.generate` call.

    `tokenizer` comes from `mlx_lm.load`, and `prompt` from its `apply_chat_template`. `message` is the
    wrap-up, and the next three are the request fields of the same names. With `has_tools`, pacing's wordings
    leave room for a call.

    Raises `InvalidThinkingBudget` if `budget` is not a count, or leaves no answer within `max_tokens`.
    """
    if type(budget) is not int or not 0 <= budget <= MAX_COUNT:
        raise InvalidThinkingBudget(f"The budget must be an integer from 0 to {MAX_COUNT}, not {budget!r}.")
    if thinking_cut not in (None, *get_args(Cut)):
        raise InvalidThinkingBudget(
            f"thinking_cut must be exact or sentence, not {thinking_cut!r}.", "thinking_cut"
        )
    probed = _probe(tokenizer)
    text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt[-PROMPT_ENDING_TOKENS:])
    opening = opening_of(text, probed.style.protocol)
    allowance = Allowance(budget, chosen=True, max_tokens=max_tokens)
    pacing = Pacing(pace_thinking, thinking_opening_message, thinking_cut, has_tools, prompt_ending=text)
    return ThinkingBudgetProcessor(
        probed.vocabulary, probed.style, opening, allowance, message, pacing=pacing
    )


def _probe(tokenizer: Any) -> _Probed:
    """Probe each tokenizer once, and again if its template or its stop tokens have changed since."""
    known, source = _probed.get(tokenizer), str(tokenizer.chat_template)
    if known and known.template_source == source and known.vocabulary.stop_tokens == tokenizer.eos_token_ids:
        return known
    vocabulary = Vocabulary.of(tokenizer)
    probed = _Probed(vocabulary, ChatTemplate(tokenizer, vocabulary, Settings()).facts.style, source)
    _probed[tokenizer] = probed
    return probed
