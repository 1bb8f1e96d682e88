"""mlx-vlm, which only the `vision` and `embeddings` extras install."""

import importlib.metadata
import importlib.util
import shlex
import sys

MLX_VLM_VERSION = "0.8.6"
"""We use the insides of its models, so no other will do."""


def lacks_mlx_vlm() -> bool:
    """It is not imported, since that takes a second."""
    try:
        return importlib.metadata.version("mlx-vlm") != MLX_VLM_VERSION
    except importlib.metadata.PackageNotFoundError:
        return True


def mlx_vlm_install_command() -> str:
    """For the very environment that the server runs in. One that uv made has no pip."""
    python, package = shlex.quote(sys.executable), f"mlx-vlm=={MLX_VLM_VERSION}"
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install {package}"
    return f"uv pip install --python {python} {package}"
