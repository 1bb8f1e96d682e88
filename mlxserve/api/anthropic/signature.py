"""A thinking block's signature. Clients echo it, so it can carry a thought that they did not want to see."""

import base64
import contextlib

_PREFIX = "mlxserve:"


def signature_for(hidden_thought: str) -> str:
    return _PREFIX + base64.b64encode(hidden_thought.encode()).decode()


def thought_in(signature: str) -> str:
    """Empty if another server signed it."""
    with contextlib.suppress(ValueError):
        if signature.startswith(_PREFIX):
            return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    return ""
