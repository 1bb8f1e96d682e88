"""The tokens that a model expects around a text, or around a query and a document."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from mlxserve.engine.encode import TokenizedText

# Qwen3-Reranker was trained on exactly this prompt.
_QWEN_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>:"
)
_QWEN_BETWEEN = "<Document>:"
_QWEN_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


@dataclass(frozen=True)
class Frame:
    borders: tuple[TokenizedText, ...]
    """The fixed tokens before, between and after the parts. A part is a text, a query or a document."""
    part_types: tuple[int, ...]
    """The token type id of each part."""
    part_formats: tuple[str, ...]
    """A format string for each part. It adds the white space that must be tokenised with the part's text."""

    @classmethod
    def of_tokenizer(cls, tokenizer: Tokenizer, num_parts: int) -> "Frame":
        """Encode a sample, and see which special tokens the tokenizer puts around each of its parts."""
        sample = tokenizer.encode("a", "a" if num_parts == 2 else None)
        tokens, types = np.array(sample.ids, np.int32), np.array(sample.type_ids, np.int8)
        length = len(tokenizer.encode("a", add_special_tokens=False).ids)
        starts = np.flatnonzero(np.array(sample.special_tokens_mask) == 0)[::length].tolist()
        spans = zip([0, *(start + length for start in starts)], [*starts, len(tokens)], strict=True)
        borders = tuple(TokenizedText(tokens[start:end], types[start:end]) for start, end in spans)
        return cls(borders, tuple(types[starts].tolist()), ("{}",) * num_parts)

    @classmethod
    def of_qwen_reranker(cls, tokenizer: Tokenizer) -> "Frame":
        texts = (_QWEN_OPENING, _QWEN_BETWEEN, _QWEN_CLOSING)
        borders = tuple(_of_type(tokenizer.encode(text, add_special_tokens=False).ids, 0) for text in texts)
        return cls(borders, (0, 0), (" {}\n", " {}"))

    @property
    def num_tokens(self) -> int:
        return sum(len(border.tokens) for border in self.borders)

    def around(self, *parts: Sequence[int]) -> TokenizedText:
        pieces = [self.borders[0]]
        for part, kind, border in zip(parts, self.part_types, self.borders[1:], strict=True):
            pieces += [_of_type(part, kind), border]
        return TokenizedText(*map(np.concatenate, zip(*pieces, strict=True)))


def cut_pair(query: list[int], document: list[int], room: int) -> tuple[list[int], list[int]]:
    """Truncate a pair to `room` tokens in all. The longer of the two loses tokens first, as in training."""
    if len(query) <= len(document):
        query = query[: max(room // 2, room - len(document))]
        return query, document[: room - len(query)]
    document = document[: max(room // 2, room - len(query))]
    return query[: room - len(document)], document


def _of_type(tokens: Sequence[int], kind: int) -> TokenizedText:
    return TokenizedText(np.array(tokens, np.int32), np.full(len(tokens), kind, np.int8))
