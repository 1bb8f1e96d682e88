"""How long Ollama's clients ask a model to stay loaded."""

import re

from mlxserve.api.schemas.body import Body

_NO_TIME = re.compile(r"0[0.a-zµ]*")  # such as 0, 0.0, 0s and 0h0m0s


class KeepAlive(Body):
    keep_alive: float | str | None = None

    @property
    def unloads_model(self) -> bool:
        """Other durations are left to --idle-unload."""
        return bool(_NO_TIME.fullmatch(str(self.keep_alive)))
