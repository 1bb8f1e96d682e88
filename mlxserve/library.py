"""The thinking budget without the server."""

from collections.abc import Sequence
from typing import Any

from mlxserve.chat.probe.template import opening_of
from mlxserve.chat.render.template import ChatTemplate
from mlxserve.config.settings import Settings
from mlxserve.core.limits import MAX_COUNT
from mlxserve.errors import InvalidThinkingBudget
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.plan import Allowance
from mlxserve.thinking.processor import ThinkingBudgetProcessor


def cap_thinking(
    tokenizer: Any,
    prompt: str | Sequence[int],
    budget: int,
    *,
    max_tokens: int | None = None,
    message: str = "",
) -> ThinkingBudgetProcessor:
    """A logits processor that caps the thinking of one `mlx_lm.generate` call.

    `tokenizer` comes from `mlx_lm.load`, and `prompt` from its `apply_chat_template`. Raises
    `InvalidThinkingBudget` if `budget` is not a count, or leaves no answer within `max_tokens`.
    """
    if type(budget) is not int or not 0 <= budget <= MAX_COUNT:
        raise InvalidThinkingBudget(f"The budget must be an integer from 0 to {MAX_COUNT}, not {budget!r}.")
    vocabulary = Vocabulary.of(tokenizer)
    style = ChatTemplate(tokenizer, vocabulary, Settings()).facts.style
    text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt[-32:])
    allowance = Allowance(budget, chosen=True, max_tokens=max_tokens)
    return ThinkingBudgetProcessor(vocabulary, style, opening_of(text, style.protocol), allowance, message)
