"""Which sequences share a forward pass. Its rows are padded to the widest, and padding is wasted work."""

from collections.abc import Iterable
from dataclasses import replace

from mlxserve.engine.generate.sequence import Sequence
from mlxserve.engine.generate.step import Abilities, Chunk
from mlxserve.engine.sizes import MIN_WIDTH

MAX_PADDING = 64
"""The most positions of padding in one pass, over all its rows."""
_MAX_PADDING_FOR_A_CUE = 16


def share_a_pass(
    candidates: Iterable[tuple[Sequence, int]], abilities: Abilities, max_positions: int | None = None
) -> dict[Sequence, int]:
    """Choose a batch from sequences and their widths, in order of priority. The first is always chosen."""
    chosen: dict[Sequence, int] = {}
    for sequence, width in candidates:
        if not chosen and (sequence.needs_own_pass or not abilities.batches):
            return {sequence: width}
        widths = [*chosen.values(), width]
        is_too_large = max_positions is not None and len(widths) * max(widths) > max_positions
        if not chosen or not (sequence.needs_own_pass or is_too_large or _wastes_too_much(widths, abilities)):
            chosen[sequence] = width
    return chosen


def shorten_drafts(chunks: list[Chunk], abilities: Abilities, max_width: int) -> list[Chunk]:
    """Cut the widest drafts back, until they fit `max_width` and cause no more than the allowed padding."""
    # If the drafter failed for one row, the rows would differ in width, which this model cannot take.
    if not abilities.ragged and len(chunks) > 1:
        chunks = [replace(chunk, draft_depth=0) for chunk in chunks]
    chunks = [_narrowed(chunk, max_width) if chunk.width > max_width else chunk for chunk in chunks]
    for width in range(max(chunk.width for chunk in chunks) - 1, 0, -1):
        if not _wastes_too_much([chunk.width for chunk in chunks], abilities):
            break
        chunks = [_narrowed(chunk, width) for chunk in chunks]
    return chunks


def cue_width(num_rows: int, abilities: Abilities) -> int:
    """How much of a trial's cue to feed in one pass. In a large batch it is one token, and so pads nobody."""
    if num_rows == 1:
        return MIN_WIDTH
    return min(MIN_WIDTH, 1 + _MAX_PADDING_FOR_A_CUE // (num_rows - 1)) if abilities.ragged else 1


def _narrowed(chunk: Chunk, width: int) -> Chunk:
    room = max(0, width - len(chunk.tokens))
    return replace(chunk, draft=chunk.draft[:room], draft_depth=min(chunk.draft_depth, room))


def _wastes_too_much(widths: list[int], abilities: Abilities) -> bool:
    return len(widths) * max(widths) - sum(widths) > (MAX_PADDING if abilities.ragged else 0)
