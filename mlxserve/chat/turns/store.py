"""A record of the turns that this server generated, so that it recognises them when they come back.

Rendering a turn again does not give back its tokens: templates trim white space, neighbours merge, and
tool arguments are respaced. So a turn that returns unchanged is given the very ids that were generated.
"""

import hashlib
import json
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlxserve.cache.folder import CacheFolder
from mlxserve.core.request import Message
from mlxserve.models.tensorfile import RawTensor

_MOST_TOKENS = 4_000_000
_MOST_TURNS = 20_000


@dataclass(frozen=True, eq=False)
class Turn:
    key: str
    prompt_length: int
    prompt_digest: bytes
    """The SHA-256 digest of the rendered prompt, whose length in characters is `prompt_length`."""
    had_block: bool
    """Whether the reply had a thinking block, even an empty one."""
    tokens: np.ndarray


def turn_keys(messages: Sequence[Message]) -> Iterator[str]:
    """For each message, a digest of it and of all before it.

    The reasoning of the earlier messages is left out, because clients may drop it.
    """
    history = hashlib.sha256()
    for message in messages:
        calls = [(call.name, call.arguments_object) for call in message.tool_calls]
        said = [message.role, message.content.strip() and message.content, calls]
        history.update(json.dumps(said, sort_keys=True).encode())
        own = history.copy()
        own.update((message.reasoning or "").strip().encode())
        yield own.hexdigest()[:32]


class TurnStore:
    """Recent turns in memory, and those of long conversations on disk too. Any thread may use it."""

    def __init__(self, folder: CacheFolder | None) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._turns: dict[str, Turn] = {}
        self._tokens = 0

    def find(self, key: str) -> Turn | None:
        if turn := self._turns.get(key) or self._read(key):
            self.add(turn)
        return turn

    def add(self, turn: Turn) -> None:
        with self._lock:
            self._forget(turn.key)
            self._turns[turn.key] = turn
            self._tokens += len(turn.tokens)
            while self._tokens > _MOST_TOKENS or len(self._turns) > _MOST_TURNS:
                self._forget(next(iter(self._turns)))

    def persist(self, turns: Sequence[Turn]) -> None:
        if not self._folder or len(self._folder.deferred) > _MOST_TURNS:
            return
        for turn in turns:
            facts = np.array([turn.prompt_length, turn.had_block], "<i8")
            tensors = {
                "facts": RawTensor("I64", facts.shape, facts.tobytes()),
                "tokens": RawTensor("I32", turn.tokens.shape, turn.tokens.astype("<i4").tobytes()),
                "prompt": RawTensor("U8", (len(turn.prompt_digest),), turn.prompt_digest),
            }
            self._folder.deferred[f"turn-{turn.key}"] = (time.time_ns(), tensors)

    def clear(self) -> None:
        with self._lock:
            self._turns, self._tokens = {}, 0
        if self._folder:
            self._folder.deferred.clear()

    def _read(self, key: str) -> Turn | None:
        if not (self._folder and (tensors := self._folder.read(f"turn-{key}"))):
            return None
        prompt_length, had_block = np.frombuffer(tensors["facts"].data, "<i8").tolist()
        tokens = np.frombuffer(tensors["tokens"].data, "<i4")
        return Turn(key, prompt_length, bytes(tensors["prompt"].data), bool(had_block), tokens)

    def _forget(self, key: str) -> None:
        if turn := self._turns.pop(key, None):
            self._tokens -= len(turn.tokens)
