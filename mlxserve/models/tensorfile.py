"""The safetensors layout. Its library hides byte offsets, and we read and check byte ranges ourselves."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_LONGEST_HEADER = 100 * 2**20


@dataclass(frozen=True)
class TensorLocation:
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


@dataclass(frozen=True)
class RawTensor:
    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview


def read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, TensorLocation]]:
    """The metadata and where each tensor lies. Raises ValueError for a damaged or truncated file."""
    length = int.from_bytes(file.read(8), "little")
    file_size = os.fstat(file.fileno()).st_size
    if not 2 <= length <= min(_LONGEST_HEADER, file_size - 8):
        raise ValueError("it is not a whole safetensors file")
    try:
        header = json.loads(file.read(length))
        metadata = dict(header.pop("__metadata__", None) or {})
        locations = {}
        for name, entry in header.items():
            start, end = map(int, entry["data_offsets"])
            locations[name] = TensorLocation(
                entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start
            )
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError):
        raise ValueError("its header is damaged") from None
    if any(at.size < 0 or not 8 + length <= at.offset <= file_size - at.size for at in locations.values()):
        raise ValueError("it is shorter than its header says")
    return metadata, locations


def locate_tensors(path: Path) -> dict[str, TensorLocation]:
    """Raises OSError or ValueError for a file that cannot be read."""
    with path.open("rb") as file:
        return read_header(file)[1]


def write_tensors(file: BinaryIO, tensors: Mapping[str, RawTensor], metadata: Mapping[str, str]) -> None:
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, tensor in tensors.items():
        end = start + len(tensor.data)
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for tensor in tensors.values():
        file.write(tensor.data)
