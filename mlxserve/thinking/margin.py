"""The white space before an answer. Some of it only sets the answer apart, and the rest is indentation."""

from dataclasses import dataclass


@dataclass
class Margin:
    drops_line_breaks: bool
    """Whether a thought comes before the answer, even an empty one."""
    drops_space: bool
    """Whether the tokenizer or the template puts a space of its own before the first word."""
    held: bytes = b""

    def release(self) -> tuple[bytes, bytes]:
        """The white space that is no part of the answer, and then that which is."""
        blank, self.held = self.held, b""
        start = blank.rfind(b"\n") + 1 if self.drops_line_breaks else 0
        if not start and self.drops_space and blank.startswith(b" "):
            start = 1
        return blank[:start], blank[start:]
