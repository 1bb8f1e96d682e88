"""Tables of n-gram embeddings that stay on disk. They are very large, and a token needs few rows."""

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxserve.runner.experts.layout import ExpertLayer
from mlxserve.runner.experts.reader import Reader
from mlxserve.runner.experts.slots import Slots, bind, unbind
from mlxserve.runner.patches.layers import read_rows_with


def stream_tables(tables: list[ExpertLayer]) -> None:
    """Each table is given as a layer whose experts are its rows."""
    reader = Reader(stack.file for table in tables for stack in table.stacks)
    for table in tables:
        unbind(table)
        read_rows_with(table.module, partial(_look_up, table, reader))


def _look_up(table: ExpertLayer, reader: Reader, compute: Any, indices: mx.array) -> Any:
    rows, places = np.unique(np.array(indices), return_inverse=True)
    slots = Slots(table.shape, len(rows))
    placements = [(row, slot) for slot, row in enumerate(rows.tolist())]
    reader.read(slots.reads(table, placements), len(rows) * table.expert_bytes)
    bind(table, slots, range(len(rows)))
    embeddings = compute(mx.array(places).reshape(indices.shape))
    unbind(table)
    return embeddings
