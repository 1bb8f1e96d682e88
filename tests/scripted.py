"""Plays a given token stream through the state machine, as the engine would."""

from functools import cache
from types import SimpleNamespace

from mlx_lm.utils import load_tokenizer

from mlxserve.models.vocabulary import Vocabulary
from mlxserve.output.assembler import ReplyAssembler
from mlxserve.output.tools.formats import FORMATS

FORMATS_BY_NAME = {tool_format.name: tool_format for tool_format in FORMATS}


@cache
def vocabulary_of(folder):
    return Vocabulary.of(load_tokenizer(folder))


def play(processor, vocabulary, script, limit=10_000, assembler=None):
    """`script` is text, or a list of texts and token ids. A token that the mask rules out is skipped."""
    parts = [script] if isinstance(script, str) else script
    wishes = iter(
        [t for part in parts for t in (vocabulary.encode(part) if isinstance(part, str) else [part])]
    )
    assembler, tokens, deltas = assembler or ReplyAssembler(), [], []
    while len(tokens) < limit:
        mask = processor.mask
        if processor.forced:
            token = processor.forced[0]
        else:
            token = next((t for t in wishes if not mask or (t in mask.tokens) == mask.allow), None)
            if token is not None and processor.refuses(token):
                continue
            if token is None or token in vocabulary.stop_tokens:
                break
        tokens.append(token)
        deltas += assembler.feed(processor.feed(token))
    deltas += [*assembler.feed(processor.flush()), *assembler.flush()]
    text = b"".join(map(vocabulary.piece, tokens)).decode(errors="replace")
    return SimpleNamespace(text=text, deltas=deltas, **vars(assembler.message(processor.had_block)))
