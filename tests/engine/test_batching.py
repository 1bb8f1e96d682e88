"""Drafts in a pass that several sequences share."""

from mlxserve.engine.generate.batching import shorten_drafts
from mlxserve.engine.generate.step import Abilities, Chunk


def test_a_lookup_beside_a_drafter_leaves_equal_rows_for_a_model_that_needs_them():
    chunks = [Chunk("looked up", (1,), draft=(2, 3, 4)), Chunk("drafted", (1,), draft_depth=3)]
    assert [chunk.width for chunk in shorten_drafts(chunks, Abilities(ragged=False), 64)] == [1, 1]
    assert shorten_drafts(chunks, Abilities(), 64) == chunks
