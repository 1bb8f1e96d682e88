"""Plays a given token stream through the state machine, as the engine would."""

import itertools
from functools import cache
from types import SimpleNamespace

from mlx_lm.utils import load_tokenizer

from mlxserve.models.vocabulary import Vocabulary
from mlxserve.output.assembler import ReplyAssembler
from mlxserve.output.tools.formats import FORMATS
from mlxserve.output.tools.reader import ToolSyntax
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.plan import Allowance
from mlxserve.thinking.processor import AnswerRules, ThinkingBudgetProcessor
from mlxserve.thinking.protocols import HARMONY, THINK, BlockStyle

FORMATS_BY_NAME = {tool_format.name: tool_format for tool_format in FORMATS}


@cache
def vocabulary_of(folder):
    return Vocabulary.of(load_tokenizer(folder))


class Pieces:
    """A vocabulary with no control tokens, in which any run of bytes can be a token."""

    added, stop_tokens, blanks, fragments = {}, frozenset(), frozenset(), frozenset()
    adds_leading_space = False

    def __init__(self):
        self.pieces = [bytes([byte]) for byte in range(256)]

    def piece(self, token):
        return self.pieces[token]

    def encode_within(self, text, controls=True):
        return list(text.encode())

    def split(self, data, cuts):
        first = len(self.pieces)
        self.pieces += [data[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(data)])]
        return list(range(first, len(self.pieces)))


def answer_to(text, tool_format, tools, chance=None, limit=10**6):
    """The reply of a model that writes `text` after its thought, byte by byte or in random tokens."""
    data, vocabulary = text.encode(), Pieces()
    cuts = range(1, len(data))
    cuts = chance.sample(cuts, chance.randint(0, len(cuts))) if chance else cuts
    style, rules = (
        BlockStyle(HARMONY if tool_format.has_header else THINK),
        AnswerRules(ToolSyntax(tool_format, tools)),
    )
    machine = ThinkingBudgetProcessor(vocabulary, style, Opening.CLOSED, Allowance(), "", rules)
    return play(machine, vocabulary, vocabulary.split(data, cuts), limit, ReplyAssembler(may_call=True))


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
    deltas += [*assembler.feed(processor.flush(is_cut=len(tokens) == limit)), *assembler.flush()]
    text = b"".join(map(vocabulary.piece, tokens)).decode(errors="replace")
    return SimpleNamespace(text=text, deltas=deltas, **vars(assembler.message(processor.had_block)))
