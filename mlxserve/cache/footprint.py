"""How much memory a context takes, worked out from shapes alone."""

from dataclasses import dataclass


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
        return sum(layer.of(tokens) for layer in self.layers)
