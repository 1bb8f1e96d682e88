"""The pictures of a conversation: which of them the model sees, and what stands for each in its prompt."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from mlxserve.core.limits import MAX_PICTURE_BYTES, MAX_PICTURES
from mlxserve.core.pictures import (
    MARK,
    MARK_START,
    TEXT_ONLY_NOTE,
    Picture,
    PictureLayout,
    PlacedPicture,
    with_notes,
)
from mlxserve.core.request import Message
from mlxserve.errors import RequestError
from mlxserve.models.vision import NoVision

_NOT_INLINE = "this server fetches nothing and opens no path. Send the picture itself, in base64."
_NOT_INLINE_NOTE = "[image omitted: only pictures that are sent inline can be seen]"
_UNREADABLE_NOTE = "[image omitted: it could not be read]"
_TOO_OLD_NOTE = "[image omitted: only the latest pictures can be seen]"


class PictureProcessor(Protocol):
    """Works out how one model lays out pictures in its prompt. Any thread may use it."""

    @property
    def margin(self) -> str:
        """Text on both sides of a picture. It is tokenised with its neighbours, since line breaks merge."""

    @property
    def fingerprint(self) -> str:
        """Identifies all that affects a picture's features, other than its bytes and the model's weights."""

    def measure(self, picture: Picture) -> PictureLayout:
        """Raises a `RequestError` if the picture cannot be read."""


class PromptPictures:
    def __init__(self, messages: Sequence[Message], processor: PictureProcessor | NoVision) -> None:
        if not isinstance(processor, NoVision):
            messages = without_the_oldest_pictures(messages)
        given = [picture for message in messages for picture in message.pictures]
        unseen = {picture.mark for picture in given if not _can_see(picture, processor)}
        note = TEXT_ONLY_NOTE if isinstance(processor, NoVision) else _NOT_INLINE_NOTE
        self._by_mark: dict[str, PlacedPicture] = {}
        self._margin = "" if isinstance(processor, NoVision) else processor.margin
        unreadable: set[str] = set()
        if not isinstance(processor, NoVision):
            unreadable = self._measure([each for each in given if each.mark not in unseen], processor)
        self.messages = [
            replace(
                message,
                content=with_notes(with_notes(message.content, unseen, note), unreadable, _UNREADABLE_NOTE),
            )
            if message.pictures
            else message
            for message in messages
        ]
        """The messages, with a note in place of each picture that the model cannot see."""

    def _measure(self, pictures: list[Picture], processor: PictureProcessor) -> set[str]:
        """Returns the marks of those that cannot be read. One in the newest turn is refused instead."""
        _check_count(len(pictures))
        unreadable = set()
        for picture in pictures:
            try:
                if picture.mark not in self._by_mark:
                    self._by_mark[picture.mark] = _with_keys(picture, processor)
            except RequestError:
                if picture.is_asked_about:
                    raise
                unreadable.add(picture.mark)
        return unreadable

    def check_rendering(self, text: str) -> None:
        marks = [mark for mark in MARK.findall(text) if mark in self._by_mark]
        _check_count(len(marks))
        if lost := self._by_mark.keys() - set(marks):
            raise self._by_mark[min(lost)].picture.error("the model's chat template leaves it out.")

    def encode(self, text: str, encode_text: Callable[[str], list[int]]) -> list[int]:
        """The cache keys of a rendered prompt. They are its tokens, except within pictures."""
        if not self._by_mark or MARK_START not in text:
            return encode_text(text)
        keys: list[int] = []
        for piece in MARK.split(MARK.sub(self._with_margins, text)):
            if seen := self._by_mark.get(piece):
                keys += [*seen.layout.opening, *seen.keys, *seen.layout.closing]
            else:
                keys += encode_text(piece)
        return keys

    def _with_margins(self, mark: re.Match[str]) -> str:
        return self._margin + mark[0] + self._margin if mark[0] in self._by_mark else mark[0]

    def place(self, keys: list[int]) -> tuple[list[int], tuple[PlacedPicture, ...]]:
        """The tokens that `keys` stand for, and the pictures among them."""
        if not self._by_mark:
            return keys, ()
        tokens, placed = list(keys), []
        for start in _picture_starts(keys):
            picture = next(
                replace(each, start=start)
                for each in self._by_mark.values()
                if each.keys[0] == keys[start] and each.keys == tuple(keys[start : start + len(each.keys)])
            )
            tokens[start : picture.end] = picture.layout.tokens
            placed.append(picture)
        return tokens, tuple(placed)


def _picture_starts(keys: list[int]) -> list[int]:
    """Where each run of negative keys begins."""
    starts_and_ends = np.flatnonzero(np.diff(np.array(keys) < 0, prepend=False))
    return list(starts_and_ends[::2].tolist())


def without_the_oldest_pictures(messages: Sequence[Message]) -> list[Message]:
    """Replace the oldest pictures with notes when there are too many, or they are too large together.

    Refusing the request would end an agent's run for good, since even its request for a summary holds them
    all.
    """
    kept = list(messages)
    holders = [index for index, message in enumerate(kept) if message.pictures]
    count_to_drop = _to_drop(sum(len(message.pictures) for message in kept), MAX_PICTURES)
    bytes_to_drop = _to_drop(sum(message.picture_bytes for message in kept), MAX_PICTURE_BYTES)
    for index in holders[:-1]:
        message = kept[index]
        if max(count_to_drop, bytes_to_drop) <= 0 or any(each.is_asked_about for each in message.pictures):
            break
        marks = {picture.mark for picture in message.pictures}
        kept[index] = replace(message, content=with_notes(message.content, marks, _TOO_OLD_NOTE), pictures=())
        count_to_drop -= len(message.pictures)
        bytes_to_drop -= message.picture_bytes
    return kept


def _to_drop(amount: int, limit: int) -> int:
    """Dropping a picture changes the start of the prompt and misses the cache, so half go at once."""
    return math.ceil((amount - limit) / (limit // 2)) * (limit // 2)


def _can_see(picture: Picture, processor: PictureProcessor | NoVision) -> bool:
    """Raises a `RequestError` if the model cannot see a picture of the newest turn."""
    if not isinstance(processor, NoVision) and picture.is_inline:
        return True
    if picture.is_asked_about:
        reason = processor.reason if isinstance(processor, NoVision) else _NOT_INLINE
        # Ollama's generate route has its pictures in a parameter of their own.
        raise picture.error(
            reason, "unsupported_parameter" if picture.param == "images" else "unsupported_content"
        )
    return False


def _check_count(count: int) -> None:
    if count > MAX_PICTURES:
        message = f"Could not process images: there are {count}; the limit is {MAX_PICTURES}."
        raise RequestError(message, param="messages")


def _with_keys(picture: Picture, processor: PictureProcessor) -> PlacedPicture:
    """Give a picture one cache key for each of its tokens.

    Keys are negative, so that none equals a token. Each takes the next 31 bits of one long hash, so two
    different pictures never have the same run of keys.
    """
    layout = processor.measure(picture)
    seed = hashlib.shake_256(f"{picture.mark} {processor.fingerprint}".encode())
    words = np.frombuffer(seed.digest(4 * len(layout.tokens)), "<i4") | np.int32(-(2**31))
    return PlacedPicture(picture, layout, tuple(words.tolist()))
