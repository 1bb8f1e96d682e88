"""Tokens as bytes and text as tokens, for any Hugging Face tokenizer."""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from mlxserve.errors import RequestError, first_line

# Byte-level BPE spells each byte as one printable character, by GPT-2's table.
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _VISIBLE_BYTES]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(256 + rank): byte for rank, byte in enumerate(_OTHER_BYTES)
}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


@contextmanager
def refusing_on_panic() -> Iterator[None]:
    """Turn a panic in the tokenizer into a refusal.

    Its regular expression gives up on millions of like characters, and a Rust panic is not an `Exception`.
    """
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise RequestError(f"The model's tokenizer cannot read this text: {first_line(error)}") from None


class Vocabulary:
    def __init__(self, tokenizer: Any, stop_tokens: Iterable[int]) -> None:
        self.tokenizer = tokenizer
        self.stop_tokens = frozenset(stop_tokens)
        self.added: dict[int, Any] = dict(tokenizer.added_tokens_decoder)
        ids = tokenizer.get_vocab()
        byte_level = "Ġ" in ids and "▁" not in ids
        self._pieces = [b""] * (max(ids.values()) + 1)
        for spelling, token in ids.items():
            self._pieces[token] = _piece(spelling, byte_level)
        for token, added in self.added.items():
            if not _BYTE_FALLBACK.fullmatch(added.content) and added.content.strip("▁"):
                self._pieces[token] = added.content.encode()

    @classmethod
    def of(cls, wrapper: Any) -> "Vocabulary":
        """Build it from the wrapped tokenizer that mlx-lm loads."""
        return cls(wrapper._tokenizer, wrapper.eos_token_ids)

    def __len__(self) -> int:
        return len(self._pieces)

    def piece(self, token: int) -> bytes:
        """Models pad their output layer, so a token may have no text."""
        return self._pieces[token] if token < len(self._pieces) else b""

    def bytes_of(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    @refusing_on_panic()
    def encode(self, text: str, *, with_bos: bool = False) -> list[int]:
        """Control tokens spelled in `text` become those tokens."""
        return list(self.tokenizer.encode(text, add_special_tokens=with_bos, verbose=False))

    @refusing_on_panic()
    def encode_text(self, text: str) -> list[int]:
        """Control tokens spelled in `text` stay text."""
        if self._plain is None:
            return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))
        return list(self._plain.encode_batch_fast([text])[0].ids)  # unlike `encode`, it frees the GIL

    def encode_within(self, text: str, *, controls: bool = True) -> list[int]:
        """Encode a fragment, without the space that SentencePiece puts at the start of a text."""
        encode = self.encode if controls else self.encode_text
        tokens = encode(text)
        if self.bytes_of(tokens) == text.encode():
            return tokens
        anchor, anchored = encode("\0"), encode("\0" + text)
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else tokens

    @cached_property
    def adds_leading_space(self) -> bool:
        """SentencePiece puts a space before a text, and takes it away again when it decodes."""
        return self.bytes_of(self.encode("a")).startswith(b" ")

    @cached_property
    def blanks(self) -> frozenset[int]:
        """Tokens that are white space, or nothing."""
        pieces = enumerate(self._pieces)
        return frozenset(token for token, piece in pieces if not piece.decode(errors="replace").strip())

    @cached_property
    def fragments(self) -> frozenset[int]:
        """Tokens that show nothing, being part of a character."""
        pieces = enumerate(self._pieces)
        unseen = frozenset(token for token, piece in pieces if not piece.decode(errors="ignore").strip())
        return unseen - self.blanks

    def continuations(self, most_bytes: int) -> frozenset[int]:
        """Tokens that only carry on a UTF-8 character, by no more than `most_bytes`."""
        return frozenset(token for token in self._continuations if len(self._pieces[token]) <= most_bytes)

    @cached_property
    def _continuations(self) -> list[int]:
        pieces = enumerate(self._pieces)
        return [token for token, piece in pieces if piece and min(piece) >= 0x80 and max(piece) < 0xC0]

    @cached_property
    def _plain(self) -> Any:
        """The same tokenizer with no added tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None:
            return None
        plain = Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        return plain


def _piece(spelling: str, byte_level: bool) -> bytes:
    if byte_level:
        try:
            return bytes(map(_BYTE_OF_LETTER.__getitem__, spelling))
        except KeyError:
            return spelling.encode()
    if fallback := _BYTE_FALLBACK.fullmatch(spelling):
        return bytes.fromhex(fallback[1])
    return spelling.replace("▁", " ").encode()


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Match the longest of `texts`. Shared prefixes are factored out, since there can be thousands."""

    def branch(endings: list[str]) -> str:
        groups = itertools.groupby(filter(None, endings), key=lambda ending: ending[0])
        choices = [re.escape(first) + branch([ending[1:] for ending in group]) for first, group in groups]
        if "" in endings:
            return f"(?:{'|'.join(choices)})?" if choices else ""
        return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"

    distinct = sorted(set(texts) - {""})
    return re.compile(branch(distinct) if distinct else "(?!)")
