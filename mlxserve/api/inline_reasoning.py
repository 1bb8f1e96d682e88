"""`--reasoning-format inline`: reasoning inside the content, for apps that read nothing else."""

from mlxserve.core.events import AnswerDelta, Event, ReasoningDelta, Started
from mlxserve.thinking.protocols import THINK, BlockStyle

_STYLE = BlockStyle(THINK)


class InlineReasoning:
    def __init__(self) -> None:
        self._is_open = False

    def rewrite(self, events: list[Event]) -> list[Event]:
        rewritten: list[Event] = []
        for event in events:
            is_reasoning = isinstance(event, ReasoningDelta)
            if is_reasoning != self._is_open and not isinstance(event, Started):
                rewritten.append(AnswerDelta(_STYLE.opened() if is_reasoning else _STYLE.closing))
                self._is_open = is_reasoning
            rewritten.append(AnswerDelta(event.text) if isinstance(event, ReasoningDelta) else event)
        return rewritten
