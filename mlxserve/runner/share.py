"""How much of a model this process holds. `runner/cluster/sharding.py` has the parts."""

from typing import Any


class Share:
    """All of it."""

    description = "the whole model"

    def cut(self, module: Any) -> None:
        """Drop what other ranks hold, before any weight is read."""

    def all_agree(self, is_true: bool) -> bool:
        """Among the ranks that make each pass of a probe together."""
        return is_true

    def connect(self, module: Any) -> None:
        """After the probe."""
