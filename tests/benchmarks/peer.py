"""mlxserve beside `mlx_lm.server` and mlx-lm's bare loop, taking turns on one model and one BLAS.

cd tests && python -m benchmarks.peer [smollm2] [toy] [hybrid]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx_lm

from support import toys
from support.harness import COMMAND, ServerProcess

# On Linux, mlx-lm by itself would get a BLAS that is many times slower than ours.
PEER = [
    sys.executable,
    "-c",
    "from mlxserve.system.host import load_fast_blas; load_fast_blas()\n"
    "from mlx_lm.server import main; main()",
]


def smollm2(folder):
    """In float32, which mlxserve would choose on a CPU and mlx-lm would not."""
    mlx_lm.convert("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder), dtype="float32")
    return folder


# Each model, and its flags for `mlxserve bench`. The toy repeats itself, so drafts would flatter it.
RACES = {
    "smollm2": (smollm2, "--tokens 64"),
    "toy": (
        lambda folder: toys.build(folder, "plain", "runaway"),
        "--tokens 600 --speculate off --work decode --work parallel",
    ),
    "hybrid": (lambda folder: toys.build(folder, "hybrid"), "--tokens 600 --work next-turn"),
}


def race(name, scratch):
    make, flags = RACES[name]
    model = make(scratch / name)
    print(f"\n{name}", flush=True)
    with ServerProcess(model, command=PEER, stderr=subprocess.DEVNULL) as peer:
        bench = ["bench", "--model", str(model), "--url", f"{peer.url}#default_model", *flags.split()]
        subprocess.run([*COMMAND, *bench], stdout=subprocess.DEVNULL, check=True)


def main(names):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MLXSERVE_HOME"] = scratch
        for name in names:
            race(name, Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:] or RACES)
