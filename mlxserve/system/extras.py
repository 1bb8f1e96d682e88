"""mlx-vlm, which only the `vision` and `embeddings` extras install."""

import importlib.metadata
import importlib.util
import shlex
import sys

MLX_VLM_VERSION = "0.8.6"
"""We use the insides of its models, so no other will do."""


def lacks_mlx_vlm() -> bool:
    """True also for another version. This reads only the metadata, since importing it takes a second."""
    try:
        return importlib.metadata.version("mlx-vlm") != MLX_VLM_VERSION
    except importlib.metadata.PackageNotFoundError:
        return True


def mlx_vlm_install_command() -> str:
    """A command that installs it into the server's own environment, which has no pip if uv made it."""
    python, package = shlex.quote(sys.executable), f"mlx-vlm=={MLX_VLM_VERSION}"
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install {package}"
    return f"uv pip install --python {python} {package}"
