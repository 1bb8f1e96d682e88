"""`--reasoning-format inline`: reasoning inside the content, for apps that read nothing else."""

from dataclasses import replace

from mlxserve.core.events import AnswerDelta, Event, Finished, ReasoningDelta, Started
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
            if isinstance(event, ReasoningDelta):
                event = AnswerDelta(event.text)
            elif isinstance(event, Finished):
                thought = event.message.reasoning
                content = (_STYLE.opened(thought) + _STYLE.closing if thought else "") + event.message.content
                event = replace(event, message=replace(event.message, content=content, reasoning=None))
            rewritten.append(event)
        return rewritten
