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
from mlxserve.chat.turns.book import Turn, TurnBook, turn_keys
from mlxserve.core.request import Message
from mlxserve.models.vocabulary import Vocabulary


class History:
    def __init__(
        self,
        messages: Sequence[Message],
        template: ChatTemplate,
        vocabulary: Vocabulary,
        book: TurnBook,
        pictures: PromptPictures,
    ) -> None:
        self.messages = list(messages)
        self._template = template
        self._vocabulary = vocabulary
        self._pictures = pictures
        self._stretches: dict[str, list[int]] = {}
        self._ours: dict[int, Turn] = {}
        for index, (message, key) in enumerate(zip(messages[:-1], turn_keys(messages), strict=False)):
            if message.role == "assistant" and (turn := book.find(key)):
                self._ours[index] = turn
                if turn.had_block and message.reasoning is None:  # clients leave out an empty thought
                    self.messages[index] = replace(message, reasoning="")

    @property
    def turns(self) -> list[Turn]:
        return list(self._ours.values())

    def encode(self, text: str) -> list[int]:
        """The keys of a rendering of the messages. Our turns in it become the ids that were generated."""
        tokens: list[int] = []
        digest, digested, encoded = hashlib.sha256(), 0, 0
        for index, turn in self._ours.items():
            start = turn.prompt_length
            if start < max(digested, encoded):
                continue
            digest.update(text[digested:start].encode())
            digested = start
            if digest.digest() != turn.prompt_digest:
                continue
            end = self._template.turn_end.search(text, start)
            if end and self._is_whole(turn, index, unescape(text[start : end.start()])):
                tokens += self._encode_new(text[encoded:start]) + turn.tokens.tolist()
                encoded = end.start()
        return tokens + self._encode_new(text[encoded:])

    def shared_length(self, tokens: list[int], other_text: str) -> int:
        pairs = zip(tokens, self.encode(other_text), strict=False)
        return sum(1 for _ in itertools.takewhile(bool, itertools.starmap(operator.eq, pairs)))

    def new_turn(self, prompt_text: str, reply: Message, tokens: Sequence[int]) -> Turn:
        *_, key = turn_keys([*self.messages, reply])
        digest = hashlib.sha256(prompt_text.encode()).digest()
        return Turn(key, len(prompt_text), digest, reply.reasoning is not None, np.array(tokens, np.int32))

    def _encode_new(self, text: str) -> list[int]:
        return self._pictures.encode(
            text, lambda piece: self._template.escaper.encode(piece, self._stretches)
        )

    def _is_whole(self, turn: Turn, index: int, rendered: str) -> bool:
        """False where the template dropped the reasoning: the model must see history as in training."""
        protocol = self._template.facts.style.protocol
        generated = b"".join(map(self._vocabulary.piece, turn.tokens.tolist())).decode(errors="replace")
        if turn.had_block and not (protocol.end in rendered and protocol.end in generated):
            return False
        message = self.messages[index]
        if message.tool_calls:  # templates respell these, so check what surrounds them
            result = self.messages[index + 1].content.strip()[:40]
            holds_result = bool(result) and rendered.count(result) > generated.count(result)
            return (
                not holds_result
                and (message.reasoning or "") in rendered
                and message.content.strip() in rendered
            )

        def essence(text: str) -> str:
            return "".join(text.replace(protocol.start, "").replace(protocol.end, "").split())

        return essence(rendered) == essence(generated)
