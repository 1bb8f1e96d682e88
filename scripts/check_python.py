"""Says why MLX cannot be installed with this Python. It has to run on old Pythons too."""

import platform
import sys

_OLDEST_PYTHON = (3, 11)
_OLDEST_MACOS = 14
_GET_PYTHON = "Install one (on a Mac: brew install python), or name it: make PYTHON=/path/to/python3"


def check() -> None:
    if platform.system() == "Darwin":
        if platform.machine() != "arm64":
            sys.exit(
                "mlxserve needs Apple Silicon and an arm64 Python, "
                f"and {sys.executable} runs as {platform.machine()}.\n"
                "An Intel Mac cannot run it. On Apple Silicon, use a terminal that does not run under "
                "Rosetta, and name an arm64 Python: make PYTHON=/opt/homebrew/bin/python3"
            )
        release = platform.mac_ver()[0]
        if int(release.partition(".")[0]) < _OLDEST_MACOS:
            sys.exit(f"mlxserve needs macOS {_OLDEST_MACOS} or newer, and this is macOS {release}.")
    if sys.version_info < _OLDEST_PYTHON:
        sys.exit(
            "mlxserve needs Python 3.11 or newer, "
            f"and {sys.executable} is {platform.python_version()}.\n{_GET_PYTHON}"
        )


if __name__ == "__main__":
    check()
