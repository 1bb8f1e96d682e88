"""Checks a request against one encoder, and tokenises its texts."""

import logging
from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from mlxserve.core.encoders import EncodeRequest
from mlxserve.core.limits import MAX_CHARACTERS_PER_TOKEN, MAX_TOKENS_TO_ENCODE
from mlxserve.engine.encode import EncoderModel, EncoderRequest, TokenizedText
from mlxserve.errors import MlxserveError, RequestError
from mlxserve.models.spec import ModelSpec
from mlxserve.models.vocabulary import refusing_on_panic
from mlxserve.server.frames import Frame, cut_pair

log = logging.getLogger(__name__)

# Texts are tokenised a few at a time, because the tokenizer's records take about 100 bytes for each token.
_TEXTS_AT_ONCE = 16
_LEAST_ROOM = 2


class EncoderFrontend:
    def __init__(self, model: ModelSpec, tokenizer: Tokenizer) -> None:
        assert model.encoder
        self._spec = spec = model.encoder
        self._tokenizer, verdict_tokens = tokenizer, None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if spec.task == "rerank" and spec.family == "qwen3":
            self._frame = Frame.of_qwen_reranker(tokenizer)
            verdict_tokens = (self._token_of("yes"), self._token_of("no"))
        else:
            self._frame = Frame.of_tokenizer(tokenizer, 2 if spec.task == "rerank" else 1)
        self.model = EncoderModel(model, model.checkpoint.files, spec, verdict_tokens)
        # From here on, a special token that is spelled out in a text is encoded as ordinary text.
        tokenizer.encode_special_tokens = True
        self._room = spec.max_tokens - self._frame.num_tokens
        self._max_characters = spec.max_tokens * MAX_CHARACTERS_PER_TOKEN
        if self._room < _LEAST_ROOM:
            raise MlxserveError(
                f"Cannot load {spec.name}: its length, {spec.max_tokens}, leaves no room for a text."
            )

    @refusing_on_panic()
    def build(self, request_id: str, request: EncodeRequest) -> EncoderRequest:
        if (size := self._spec.dimensions) and request.least_dimensions > size:
            raise RequestError(
                f"dimensions must be at most {size} for {self._spec.name}.", param="dimensions"
            )
        texts, total, num_cut = [], 0, 0
        for text, is_cut in self._pairs(request) if request.task == "rerank" else self._singles(request):
            if (total := total + len(text.tokens)) > MAX_TOKENS_TO_ENCODE:
                message = (
                    f"{request.param} has over {MAX_TOKENS_TO_ENCODE:,} tokens. Send it in several requests."
                )
                raise RequestError(message, param=request.param)
            texts.append(text)
            num_cut += is_cut
        if num_cut:
            length = self._spec.max_tokens
            log.warning("%s: %d of %d texts are cut to %d tokens.", request_id, num_cut, len(texts), length)
        return EncoderRequest(request_id, tuple(texts))

    def _singles(self, request: EncodeRequest) -> Iterator[tuple[TokenizedText, bool]]:
        """Each text, and whether the model's length cut it."""
        for index, tokens in enumerate(self._tokenize(request.texts, part=0)):
            place = f"{request.param}[{index}]" if len(request.texts) > 1 else request.param
            is_too_long = len(tokens) > self._room or len(request.texts[index]) > self._max_characters
            if is_too_long and not request.may_cut:
                raise RequestError(
                    f"{place} is too long: the maximum context length of {self._spec.name} is "
                    f"{self._spec.max_tokens} tokens, and {self._max_characters} characters. Split the text, "
                    "or use /api/embed, which cuts it unless truncate is false.",
                    param=request.param,
                    code="context_length_exceeded",
                )
            if not (tokens or self._frame.num_tokens):
                raise RequestError(f"{place} has no tokens. Leave it out.", param=request.param)
            yield self._frame.around(tokens[: self._room]), is_too_long

    def _pairs(self, request: EncodeRequest) -> Iterator[tuple[TokenizedText, bool]]:
        [query] = self._tokenize([request.query], part=0)
        for text, tokens in zip(request.texts, self._tokenize(request.texts, part=1), strict=True):
            document = tokens[: request.max_tokens]
            lost_characters = len(text) > self._max_characters and document == tokens
            is_too_long = len(query) + len(document) > self._room or lost_characters
            yield self._frame.around(*cut_pair(query, document, self._room)), is_too_long

    def _tokenize(self, texts: Sequence[str], part: int) -> Iterator[list[int]]:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            prepared = [self._prepared(text, part) for text in texts[start : start + _TEXTS_AT_ONCE]]
            for encoding in self._tokenizer.encode_batch_fast(prepared, add_special_tokens=False):
                yield encoding.ids

    def _prepared(self, text: str, part: int) -> str:
        text = self._spec.prefix + text[: self._max_characters]
        return self._frame.part_formats[part].format(text.lower() if self._spec.lowercases else text)

    def _token_of(self, word: str) -> int:
        token: int | None = self._tokenizer.token_to_id(word)
        if token is None:
            raise MlxserveError(f'Cannot load {self._spec.name}: it has no token "{word}" to answer with.')
        return token
