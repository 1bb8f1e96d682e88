"""One conversation as a prompt: its tokens, its snapshot points, and what it will be next turn."""

from dataclasses import replace

from mlxserve.cache.policy import SHORTEST_ON_DISK
from mlxserve.chat.limits import check_length
from mlxserve.chat.pictures import PictureProcessor, PromptPictures
from mlxserve.chat.probe.sentinels import ANSWER, FOLLOW_UP, QUESTION, THOUGHT
from mlxserve.chat.render.messages import split_inline_reasoning, with_a_user
from mlxserve.chat.render.template import ChatTemplate
from mlxserve.chat.turns.history import History
from mlxserve.chat.turns.store import Turn, TurnStore
from mlxserve.core.events import Finished
from mlxserve.core.request import ChatRequest, Message
from mlxserve.errors import RequestError
from mlxserve.models.vision import NoVision
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.channels import Opening

_SHORTEST_SYSTEM_SNAPSHOT = 32
_LEAST_SNAPSHOT_GAP = 16


class ChatPrompt:
    def __init__(
        self,
        request: ChatRequest,
        thinking: bool | None,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        turn_store: TurnStore,
        context: int,
        processor: PictureProcessor | NoVision,
    ) -> None:
        self._thinking, self._template = thinking, template
        self._vocabulary, self._turn_store = vocabulary, turn_store
        protocol = template.facts.style.protocol
        self.pictures = PromptPictures(request.messages, processor)
        *earlier, last = self.pictures.messages
        self._given = [split_inline_reasoning(message, protocol, may_be_open=False) for message in earlier]
        may_be_open = last.can_be_continued and template.will_think(thinking)
        self._given.append(split_inline_reasoning(last, protocol, may_be_open=may_be_open))
        self._history = self._history_of(self._given)
        self._request = replace(request, messages=tuple(self._history.messages))
        self._rendered = template.render(self._request, thinking)
        check_length(self._rendered.text, vocabulary, context, "messages")
        self.pictures.check_rendering(self._rendered.text)
        self.keys = self._history.encode(self._rendered.text)
        """The prompt's cache keys.

        They are its tokens, except within pictures: see `PromptPictures.place`.
        """

    @property
    def opening(self) -> Opening:
        return self._rendered.opening

    def close_block(self) -> None:
        self._rendered = self._template.close_block(self._rendered, self._request)
        self.keys = self._history.encode(self._rendered.text)

    def snapshot_points(self) -> list[int]:
        """The positions at which a later prompt is likely to diverge from this one.

        They are found by rendering such prompts: another chat with the same system messages, the next turn of
        this chat, and this prompt without the opening of its thought.
        """
        messages, text = self._history.messages, self._rendered.text
        system = [message for message in messages[:8] if message.role == "system"]
        another_chat = self._render([*system, Message("user", QUESTION)])
        next_turn = self._render([*messages, Message("assistant", ANSWER), Message("user", FOLLOW_UP)])
        if self.opening is Opening.OPEN:
            text = text.rpartition(self._template.facts.style.protocol.start)[0]
        after_system, shared_with_next_turn, before_thought = (
            min(self._history.shared_length(self.keys, other), len(self.keys) - 1)
            for other in (another_chat, next_turn, text)
        )
        # Each point costs a forward pass and a snapshot, so of two close points only the earlier is kept.
        points = []
        if _SHORTEST_SYSTEM_SNAPSHOT <= after_system < shared_with_next_turn:
            points.append(after_system)
        if shared_with_next_turn:
            points.append(shared_with_next_turn)
        if before_thought > shared_with_next_turn + _LEAST_SNAPSHOT_GAP:
            points.append(before_thought)
        return points

    def keeps_reasoning(self) -> bool:
        """Whether the template keeps earlier turns' reasoning.

        A request's template variables can change that.
        """
        turn = Message("assistant", ANSWER, THOUGHT)
        return THOUGHT in self._render([Message("user", QUESTION), turn, Message("user", FOLLOW_UP)])

    def remember(self, end: Finished) -> None:
        """Record the reply's tokens, so that the next prompt can reuse them exactly."""
        turns = self._history.turns
        if self._is_whole_turn(end):
            turns.append(self._turn_of(end))
            self._turn_store.add(turns[-1])
        if end.usage.total_tokens >= SHORTEST_ON_DISK:
            self._turn_store.persist(turns)

    def next_prefix(self, end: Finished) -> list[int]:
        """The keys of the next prompt up to its new message, or nothing if the cache holds that already."""
        if not self._is_whole_turn(end):
            return []
        # Assume that the client drops the reasoning, unless it has sent some back before. If it does send it
        # back, the cache hits without prewarming.
        echoes = any(message.reasoning for message in self._history.messages)
        messages = [*self._given, end.message if echoes else replace(end.message, reasoning=None)]
        following = Message("tool" if end.message.tool_calls else "user")
        history = self._history_of([*messages, following])
        # Two renderings that differ only in the new message agree up to the point where it begins.
        first, second = (
            self._render([*history.messages[:-1], replace(following, content=text)]) for text in "AZ"
        )
        keys = history.encode(first)
        prefix = keys[: history.shared_length(keys, second)]
        known = [*self.keys, *end.tokens]
        return [] if prefix[: len(known)] == known else prefix

    def _turn_of(self, end: Finished) -> Turn:
        text, tokens = self._rendered.text, end.tokens
        if end.message.tool_calls and self.opening is Opening.CLOSED:
            # Many templates omit the empty thinking block when they render a tool loop again. Counting the
            # block as part of the turn lets the text before the turn still match.
            head = self._template.before_empty_block(text)
            head_keys = self._history.encode(head)
            if self.keys[: len(head_keys)] == head_keys:
                text, tokens = head, (*self.keys[len(head_keys) :], *tokens)
        return self._history.new_turn(text, end.message, tokens)

    def _is_whole_turn(self, end: Finished) -> bool:
        is_continuation = self._history.messages[-1].can_be_continued
        return bool(end.tokens) and end.reason != "cancelled" and not is_continuation

    def _history_of(self, messages: list[Message]) -> History:
        messages = with_a_user(messages, self._template.facts)
        return History(messages, self._template, self._vocabulary, self._turn_store, self.pictures)

    def _render(self, messages: list[Message]) -> str:
        try:
            return self._template.render_messages(messages, self._request, self._thinking)
        except RequestError:
            return ""
