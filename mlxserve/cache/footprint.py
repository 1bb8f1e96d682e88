"""How much memory a context takes, worked out from shapes alone."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

BLOCK = 256
"""The most tokens in a file of the disk cache, and in a node of the tree."""


@dataclass(frozen=True)
class LayerFootprint:
    fixed_bytes: int = 0
    bytes_per_token: int = 0
    max_tokens: int | None = None

    def of(self, tokens: int) -> int:
        return self.fixed_bytes + self.bytes_per_token * min(tokens, self.max_tokens or tokens)


@dataclass(frozen=True)
class Footprint:
    layers: tuple[LayerFootprint, ...] = ()

    def of(self, tokens: int) -> int:
        return sum(count * layer.of(tokens) for layer, count in self._kinds.items())

    def of_largest_layer(self, tokens: int) -> int:
        return max((layer.of(tokens) for layer in self._kinds), default=0)

    @cached_property
    def _kinds(self) -> Counter[LayerFootprint]:
        return Counter(self.layers)
