"""Which sequences of a batch share a padded attention buffer.

Sharing makes attention one operation for all of them, but each join and leave copies the buffer. So only
short sequences share, and only with others of like length.
"""

MAX_SHARED_LENGTH = 2048
MAX_LENGTH_GAP = 256
SPARE_SLOTS = 128
"""The room to grow in each row of a shared buffer, in sliding layers too."""


def group_sizes(lengths: list[int]) -> list[int]:
    """How many of the ascending `lengths` go into each group. A group of one keeps its own cache."""
    sizes: list[int] = []
    shortest = 0
    for length in lengths:
        if sizes and length <= min(MAX_SHARED_LENGTH, shortest + MAX_LENGTH_GAP):
            sizes[-1] += 1
        else:
            sizes.append(1)
            shortest = length
    return sizes
