"""Fill-in-the-middle: the prompt with which a model writes the code that belongs at an editor's cursor."""

from collections.abc import Sequence
from typing import NamedTuple

from mlxserve.models.vocabulary import Vocabulary


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    """With none, the suffix comes first and the model goes on from the prefix."""


_KNOWN_MARKERS = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Markers("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
# A chat model's config seldom lists the end of a document among its stop tokens.
_OTHER_ENDINGS = (
    "<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "[MIDDLE]", "<|fim_pad|>", "<fim_pad>",
    "<|file_sep|>", "<|file_separator|>", "<file_sep>", "<filename>", "<|repo_name|>", "<repo_name>",
)  # fmt: skip


class Infill:
    def __init__(self, vocabulary: Vocabulary, markers: _Markers, ids: dict[str, int]) -> None:
        self._vocabulary = vocabulary
        self._prefix, self._suffix = ids[markers.prefix], ids[markers.suffix]
        self._middle = ids[markers.middle] if markers.middle else None
        self.stop_tokens = tuple(ids[text] for text in (*markers, *_OTHER_ENDINGS) if text in ids)

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "Infill | None":
        ids = {added.content: token for token, added in vocabulary.added.items()}
        known = (each for each in _KNOWN_MARKERS if all(text in ids for text in each if text))
        return next((cls(vocabulary, markers, ids) for markers in known), None)

    def prompt(self, before: str, after: str) -> list[int]:
        """Control tokens that are spelled in the code stay text."""
        vocabulary = self._vocabulary
        prefix = [self._prefix, *vocabulary.encode_text(before)]
        suffix = [self._suffix, *vocabulary.encode_within(after, controls=False)]
        parts = [*suffix, *prefix] if self._middle is None else [*prefix, *suffix, self._middle]
        return [*vocabulary.encode("", with_bos=True), *parts]

    def cursor_in(self, prompt: Sequence[int]) -> int | None:
        """How many tokens come before the cursor, if this is such a prompt. Some editors write their own."""
        if self._prefix not in prompt or self._suffix not in prompt:
            return None
        if self._middle is None:
            return len(prompt) if prompt.index(self._suffix) < prompt.index(self._prefix) else None
        return prompt.index(self._suffix) if self._middle in prompt else None
