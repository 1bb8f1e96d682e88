"""The agent's property list."""

import logging
import os
import plistlib
import sys
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub.constants

from mlxserve.system.logs import crash_log

LABEL = "local.mlxserve"
# No secrets: any program may read a plist.
log = logging.getLogger(__name__)

_COPIED_VARIABLES = (
    "HOME",
    "HF_ENDPOINT",
    "XDG_CONFIG_HOME",
    "XDG_CACHE_HOME",
    "XDG_STATE_HOME",
    "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS",
)
_HUB_PATHS = ("HF_HOME", "HF_HUB_CACHE", "HF_XET_CACHE", "HF_TOKEN_PATH")


def agent_path() -> Path:
    return Path.home() / "Library" / "LaunchAgents" / f"{LABEL}.plist"


def render_plist() -> bytes:
    here = Path(__file__).parent
    # The wheel carries the template beside this file, and a checkout at its top.
    template = next(
        path for path in (here, here.parents[2] / "launchd") if (path / f"{LABEL}.plist").exists()
    )
    agent = plistlib.loads((template / f"{LABEL}.plist").read_bytes())
    agent |= {
        # Python's path is not resolved, since it may link to a Homebrew folder that an upgrade removes.
        "ProgramArguments": [sys.executable, "-P", "-m", "mlxserve", "service", "run"],
        "EnvironmentVariables": _environment(),
        "StandardOutPath": str(crash_log()),
        "StandardErrorPath": str(crash_log()),
    }
    return plistlib.dumps(agent)


def _environment() -> dict[str, str]:
    """The variables that make the service find the same files as this process. It starts in /."""
    # Take the paths that huggingface_hub worked out, since several variables can move each one.
    paths = {name: getattr(huggingface_hub.constants, name) for name in _HUB_PATHS}
    if home := os.environ.get("MLXSERVE_HOME"):
        paths["MLXSERVE_HOME"] = home
    copied = {name: value for name in _COPIED_VARIABLES if (value := os.environ.get(name))}
    if urlsplit(copied.get("HF_ENDPOINT", "")).username:
        log.warning("The service does not get HF_ENDPOINT: it holds a login, and others can read the agent.")
        del copied["HF_ENDPOINT"]
    return copied | {name: str(Path(path).expanduser().absolute()) for name, path in paths.items()}
