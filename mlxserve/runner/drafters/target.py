"""The parts of the served model that its own drafter borrows."""

import mlx.core as mx

from mlxserve.errors import MlxserveError
from mlxserve.runner.model import Model


class Target:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.trunk = model.trunk
        if self.trunk is None:
            raise MlxserveError(f"{model.checkpoint.name} has no embedding that a drafter could borrow")
        heads = (each.lm_head for each in model.module.modules() if "lm_head" in each)
        self.logits = next(heads, self.trunk.embed_tokens.as_linear)

    @property
    def bits(self) -> int | None:
        """The bits of its most coarsely quantised layers, or None if it is not quantised."""
        return min((each.bits for each in self.model.module.modules() if "scales" in each), default=None)

    def embed(self, tokens: mx.array) -> mx.array:
        embeddings: mx.array = self.trunk.embed_tokens(tokens)
        return embeddings * self.trunk.embed_scale if hasattr(self.trunk, "embed_scale") else embeddings
