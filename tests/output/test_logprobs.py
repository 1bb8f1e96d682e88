"""Log-probabilities spell the answer, however it is split into tokens, and each keeps its own number."""

import random

import pytest

from mlxserve.core.events import AnswerDelta
from mlxserve.core.request import Tool
from mlxserve.output.assembler import ReplyAssembler
from mlxserve.output.processor import OutputProcessor
from mlxserve.output.tools.reader import ToolSyntax
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.plan import Allowance
from mlxserve.thinking.processor import AnswerRules, ThinkingBudgetProcessor
from mlxserve.thinking.protocols import HARMONY, THINK, BlockStyle
from support.harness import CITY
from support.scripted import FORMATS_BY_NAME, Pieces

CALL = FORMATS_BY_NAME["json_tools"].write([("get_weather", {"city": "Paris"})])
FINAL = HARMONY.headers.answer
# What the model writes, with the answer's parts between « and ».
REPLIES = [
    (THINK, 'Paris</think>\n\n«  {"Paris": 1} 🤔 <b>»'),
    (THINK, f"a</think>«One moment.\n»{CALL}«\nParis»\n"),
    (THINK, f"a</think>\n{CALL}\n«  Paris <tool_call> tags»"),
    (THINK, f"a{CALL}</think>«Paris»"),
    (THINK, "a</think>«Paris ST → »STOP and more"),
    (HARMONY, f"a<|end|>{FINAL}«Paris»"),
]


def run(protocol, written, chance, *, verbatim=False, drops_space=False):
    data, vocabulary = written.encode(), Pieces()
    vocabulary.adds_leading_space = drops_space
    tokens = vocabulary.split(data, chance.sample(range(1, len(data)), chance.randrange(len(data))))
    tool_format = FORMATS_BY_NAME["harmony" if protocol is HARMONY else "json_tools"]
    calls = None if verbatim else ToolSyntax(tool_format, [Tool("get_weather", "", CITY)])
    rules = AnswerRules(calls, verbatim=verbatim)
    machine = ThinkingBudgetProcessor(vocabulary, BlockStyle(protocol), Opening.OPEN, Allowance(), "", rules)
    assembler = ReplyAssembler(["STOP"], may_call=not verbatim, verbatim=verbatim, with_logprobs=True)
    output = OutputProcessor(vocabulary, machine, assembler, 1000)
    for number, token in enumerate(tokens):
        if not output.finish_reason:
            machine.forced.clear()
            output.accept(token, [(token, -1.0 - number)])
    if not output.finish_reason:
        output.finish("stop")
    streamed = [
        entry for delta in output.take_deltas() if isinstance(delta, AnswerDelta) for entry in delta.logprobs
    ]
    assert "".join(entry.text for entry in streamed) == output.message.content
    return output.message.content, streamed, [vocabulary.piece(token) for token in tokens]


@pytest.mark.parametrize(("protocol", "marked"), REPLIES)
def test_each_byte_of_the_answer_has_the_number_of_its_token(protocol, marked):
    parts = [part.encode() for part in marked.replace("»", "«").split("«")]
    is_answer = [index % 2 == 1 for index, part in enumerate(parts) for _ in part]
    for seed in range(100):
        content, entries, pieces = run(protocol, b"".join(parts).decode(), random.Random(seed))
        owners = [-1.0 - number for number, piece in enumerate(pieces) for _ in piece]
        assert content.encode() == b"".join(parts[1::2]) == b"".join(entry.piece for entry in entries)
        assert [entry.logprob for entry in entries for _ in entry.piece] == [
            owner for owner, is_kept in zip(owners, is_answer, strict=True) if is_kept
        ]
        assert len({entry.logprob for entry in entries}) == len(entries)


def test_a_second_message_is_a_new_paragraph_but_not_in_a_raw_completion():
    written = f"a<|end|>{FINAL}One<|end|><|start|>assistant{FINAL}Two"
    for seed in range(30):
        assert run(HARMONY, written, random.Random(seed))[0] == "One\n\nTwo"
        assert run(HARMONY, written, random.Random(seed), verbatim=True)[0] == written


@pytest.mark.parametrize(("written", "answer"), [("  Paris", " Paris"), ("\n  Paris", "  Paris")])
def test_a_tokenizers_own_leading_space_is_dropped(written, answer):
    for seed in range(10):
        assert run(THINK, f"a</think>{written}", random.Random(seed), drops_space=True)[0] == answer
