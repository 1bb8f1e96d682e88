"""Hits, batches, drafts and the disk in bfloat16, as Macs run them."""

import statistics

import pytest

from support import toys
from support.harness import ANSWER, KINDS, filler, first_thoughts, user

BUDGETS = (30, 100)


def scores(server, messages):
    return server.chat(messages, enable_thinking=False, top_logprobs=20)


def distance(first, second):
    """The likeliest token's logit is so large that its rounding hides all else, so compare the others."""
    spreads = []
    for places in zip(
        *(reply["choices"][0]["logprobs"]["content"] for reply in (first, second)), strict=True
    ):
        one, other = ({(*top["bytes"],): top["logprob"] for top in at["top_logprobs"][1:]} for at in places)
        spreads.append(statistics.pstdev(one[token] - other[token] for token in one.keys() & other.keys()))
    return statistics.mean(spreads)


@pytest.mark.parametrize("arch", KINDS)
def test_a_state_made_in_a_batch_and_by_drafts_is_the_right_one(serve, toy, arch, passes):
    settings = {"dtype": "bfloat16", "prewarm": False}
    fast = serve(toy(arch), speculate="lookup", **settings)
    thought = b"".join(toys.REASONING).decode()  # for the drafts to copy
    openings = [[user(thought + text)] for text in (filler(400), "QRS#" * 100)]
    firsts = fast.at_once(lambda number: fast.chat(openings[number], thinking_budget=BUDGETS[number]), 2)
    assert [(first.reasoning, first.content) for first in firsts] == [
        (first_thoughts(budget)[0], ANSWER) for budget in BUDGETS
    ]
    assert any(rows > 1 for rows, _ in passes) and firsts[1]["timings"]["draft_n_accepted"]

    nexts = [[*opening, first.message, user("Why?")] for opening, first in zip(openings, firsts, strict=True)]
    from_memory = scores(fast, nexts[0])
    fast.stop()
    hits = [from_memory, scores(serve(toy(arch), **settings), nexts[1])]
    assert [hit.cached for hit in hits] == [first.total_tokens - 1 for first in firsts]
    # Against float32, so that a GPU's rounding has no more to explain than a CPU's.
    exact = serve(toy(arch), dtype="float32", speculate="off", cache_size=0)
    right = [scores(exact, messages) for messages in nexts]
    for hit, own, others in zip(hits, right, reversed(right), strict=True):
        assert distance(hit, own) < distance(hit, others) / 2
