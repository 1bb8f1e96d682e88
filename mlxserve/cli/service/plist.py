"""The agent's property list."""

import os
import plistlib
import sys
from pathlib import Path

from mlxserve.system.logs import crash_log

LABEL = "local.mlxserve"
_PASSED_ON = ("MLXSERVE_HOME", "HF_HOME", "HF_HUB_CACHE")  # folders only: any program may read a plist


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
        # Not resolved: behind the link lies a Homebrew path that the next upgrade removes.
        "ProgramArguments": [sys.executable, "-P", "-m", "mlxserve", "service", "run"],
        "EnvironmentVariables": {
            name: str(Path(value).expanduser().absolute())
            for name in _PASSED_ON
            if (value := os.environ.get(name))
        },
        "StandardOutPath": str(crash_log()),
        "StandardErrorPath": str(crash_log()),
    }
    return plistlib.dumps(agent)
