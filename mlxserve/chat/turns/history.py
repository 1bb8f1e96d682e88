"""Tokenises one conversation so that it lines up with what the cache holds."""

import hashlib
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlxserve.chat.pictures import PromptPictures
from mlxserve.chat.render.escaping import unescape
from mlxserve.chat.render.template import ChatTemplate
from mlxserve.chat.turns.store import Turn, TurnStore, turn_keys
from mlxserve.core.request import Message
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.protocols import ReasoningProtocol


class History:
    def __init__(
        self,
        messages: Sequence[Message],
        template: ChatTemplate,
        vocabulary: Vocabulary,
        turn_store: TurnStore,
        pictures: PromptPictures,
    ) -> None:
        self.messages = list(messages)
        self._template = template
        self._vocabulary = vocabulary
        self._pictures = pictures
        self._stretches: dict[str, list[int]] = {}
        self._own_turns: dict[int, Turn] = {}
        for index, (message, key) in enumerate(zip(messages[:-1], turn_keys(messages), strict=False)):
            if message.role == "assistant" and (turn := turn_store.find(key)):
                self._own_turns[index] = turn
                # Clients often leave an empty thought out, so it is restored here.
                if turn.had_block and message.reasoning is None:
                    self.messages[index] = replace(message, reasoning="")

    @property
    def turns(self) -> list[Turn]:
        return list(self._own_turns.values())

    def encode(self, text: str) -> list[int]:
        """The cache keys of a rendering of the messages.

        Our own turns become the very ids that were generated.
        """
        tokens: list[int] = []
        digest, digested_to, encoded_to = hashlib.sha256(), 0, 0
        for index, turn in self._own_turns.items():
            start = turn.prompt_length
            if start < max(digested_to, encoded_to):
                continue
            digest.update(text[digested_to:start].encode())
            digested_to = start
            if digest.digest() != turn.prompt_digest:
                continue
            end = self._template.turn_end.search(text, start)
            if end and self._is_rendered_in_full(turn, index, unescape(text[start : end.start()])):
                tokens += self._encode_new(text[encoded_to:start]) + turn.tokens.tolist()
                encoded_to = end.start()
        return tokens + self._encode_new(text[encoded_to:])

    def shared_length(self, keys: list[int], other_text: str) -> int:
        """How many leading `keys` are also those of `other_text`."""
        matches = map(operator.eq, keys, self.encode(other_text))
        return sum(itertools.takewhile(bool, matches))

    def new_turn(self, prompt_text: str, reply: Message, tokens: Sequence[int]) -> Turn:
        *_, key = turn_keys([*self.messages, reply])
        digest = hashlib.sha256(prompt_text.encode()).digest()
        return Turn(key, len(prompt_text), digest, reply.reasoning is not None, np.array(tokens, np.int32))

    def _encode_new(self, text: str) -> list[int]:
        return self._pictures.encode(
            text, lambda piece: self._template.escaper.encode(piece, self._stretches)
        )

    def _is_rendered_in_full(self, turn: Turn, index: int, rendered: str) -> bool:
        """Whether the template wrote all of the turn, so that the generated ids can stand in for it.

        Where it dropped the reasoning they cannot, because the model must see its history as it did in
        training.
        """
        protocol = self._template.facts.style.protocol
        generated = self._vocabulary.bytes_of(turn.tokens.tolist()).decode(errors="replace")
        if turn.had_block and not (protocol.end in rendered and protocol.end in generated):
            return False
        message = self.messages[index]
        if message.tool_calls:
            return _surrounds_calls(rendered, generated, message, self.messages[index + 1])
        return _bare_text(rendered, protocol) == _bare_text(generated, protocol)


def _surrounds_calls(rendered: str, generated: str, message: Message, result: Message) -> bool:
    """Templates write calls in their own way, so a turn with calls is judged by the text around them.

    It must have its reasoning and content, and must not run on into the result that follows it.
    """
    result_start = result.content.strip()[:40]
    holds_result = bool(result_start) and rendered.count(result_start) > generated.count(result_start)
    return not holds_result and (message.reasoning or "") in rendered and message.content.strip() in rendered


def _bare_text(text: str, protocol: ReasoningProtocol) -> str:
    """The text without its thinking delimiters or any white space."""
    return "".join(text.replace(protocol.start, "").replace(protocol.end, "").split())
