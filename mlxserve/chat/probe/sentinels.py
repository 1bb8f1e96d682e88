"""Words that no template holds, so that a rendering shows where each part of a conversation went."""

from collections.abc import Callable

Render = Callable[..., str]
"""Renders a prompt: `render(messages, add_generation_prompt=..., **template_variables)`."""

QUESTION, THOUGHT, ANSWER, FOLLOW_UP, RULE = (
    f"Zq{word}qZ" for word in ("ask", "muse", "say", "more", "rule")
)
ASK = {"role": "user", "content": QUESTION}
SAY = {"role": "assistant", "content": ANSWER}
MORE = {"role": "user", "content": FOLLOW_UP}
INSTRUCT = {"role": "system", "content": RULE}
