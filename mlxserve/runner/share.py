"""How much of a model this process holds. `runner/cluster/sharding.py` has the split models."""

from typing import Any


class Share:
    """The whole model, as on a single Mac."""

    description = "the whole model"

    def cut(self, module: Any) -> None:
        """Drop what other ranks hold, before any weight is read."""

    def all_agree(self, is_true: bool) -> bool:
        """Whether it is true on all the ranks that make a probe's passes together."""
        return is_true

    def connect(self, module: Any) -> None:
        """Join this part to the other ranks' parts, once it has been probed."""
