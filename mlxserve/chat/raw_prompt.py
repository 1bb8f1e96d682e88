"""Where a prompt that no template wrote leaves off: inside a thought, or not."""

from mlxserve.chat.probe.template import TemplateFacts, opening_of
from mlxserve.thinking.channels import Opening


def raw_opening(last_turn: str, facts: TemplateFacts, thinking: bool | None) -> Opening:
    """`last_turn` is the prompt's text after its last stop token."""
    if not facts.style.declared:
        return Opening.ANSWERING
    if _is_in_a_thought(last_turn, facts):
        return Opening.ANSWERING if thinking is False else Opening.OPEN
    is_closed = opening_of(last_turn, facts.style.protocol) is Opening.CLOSED
    return Opening.CLOSED if is_closed or thinking is False else Opening.UNOPENED


def _is_in_a_thought(turn: str, facts: TemplateFacts) -> bool:
    """A prompt may only mention the opener, as source code does.

    It opens a thought where it begins the prompt or the assistant's turn, has a line to itself, or ends the
    prompt's last line.
    """
    protocol, header = facts.style.protocol, facts.reply_header
    unclosed = turn.rpartition(protocol.end)[2]
    before, *parts = unclosed.split(protocol.start)
    if not parts or (header and parts[-1].rstrip().endswith(header)):
        return False
    begins_prompt = unclosed == turn and not before.strip()
    begins_turn = bool(header) and any(part.rstrip().endswith(header) for part in (before, *parts[:-1]))
    has_own_line = f"\n{protocol.start}\n" in unclosed or unclosed.endswith(f"\n{protocol.start}")
    return begins_prompt or begins_turn or has_own_line or parts[-1] == "\n"
