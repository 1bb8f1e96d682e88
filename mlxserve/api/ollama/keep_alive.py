"""How long Ollama's clients ask a model to stay loaded."""

import re

from mlxserve.api.schemas.body import Body

_NO_TIME = re.compile(r"0[0.a-zµ]*")  # such as 0, 0.0, 0s and 0h0m0s


class KeepAlive(Body):
    keep_alive: float | str | None = None

    @property
    def unloads_model(self) -> bool:
        """Only a duration of zero has an effect. Any other is ignored, and --idle-unload decides."""
        return bool(_NO_TIME.fullmatch(str(self.keep_alive)))
