"""Where a prompt that no template wrote leaves off: inside a thought, or not."""

from mlxserve.chat.probe.template import TemplateFacts, opening_of
from mlxserve.thinking.channels import Opening


def raw_opening(last_turn: str, facts: TemplateFacts, thinking: bool | None) -> Opening:
    """`last_turn` is the text after the last stop token. `thinking` is True if the request asks for any."""
    if not facts.style.declared:
        return Opening.ANSWERING
    if _is_in_a_thought(last_turn, facts, is_expected=bool(thinking)):
        return Opening.ANSWERING if thinking is False else Opening.OPEN
    is_closed = opening_of(last_turn, facts.style.protocol) is Opening.CLOSED
    return Opening.CLOSED if is_closed or thinking is False else Opening.UNOPENED


def _is_in_a_thought(turn: str, facts: TemplateFacts, *, is_expected: bool) -> bool:
    """A prompt may only mention the opener, as source code does.

    It opens a thought where it begins the assistant's turn, or has the prompt's first or last line to itself.
    Where it begins or ends any other line, the text cannot tell, so the request must.
    """
    opener, header = facts.style.protocol.start, facts.reply_header
    _, closer, unclosed = turn.rpartition(facts.style.protocol.end)
    *befores, last = unclosed.split(opener)
    if not befores or (header and last.rstrip().endswith(header)):
        return False
    if header and any(text.rstrip().endswith(header) for text in befores):
        return True
    lines = f"\n{unclosed}\n" if not closer else f"{unclosed}\n"
    if is_expected:
        return f"\n{opener}" in lines or f"{opener}\n" in lines
    return lines.startswith(f"\n{opener}\n") or lines.rstrip().endswith(f"\n{opener}")
