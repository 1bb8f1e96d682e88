"""A trained model on three ranks, started by MLX's own launcher."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.harness import Client, free_port, until, user

pytestmark = pytest.mark.models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [user("Tell me about bees.")]


def test_three_ranks_give_the_same_text_as_one(serve):
    alone = serve(MODEL).chat(QUESTION, max_tokens=40)
    port = free_port()
    launch = [Path(sys.executable).with_name("mlx.launch"), "-n", 3, "--backend", "ring", "-p", free_port()]
    command = [sys.executable, "-m", "mlxserve", "--model", MODEL, "--shard", "auto", "--port", port]
    variables = os.environ | {"MLXSERVE_CLUSTER_KEY": "sesame", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        list(map(str, [*launch, "--", *command])), stdin=subprocess.PIPE, env=variables
    ) as launcher:
        cluster = Client(f"http://127.0.0.1:{port}", timeout=600)
        try:
            until(lambda: cluster.is_healthy() or launcher.poll() is not None, 600)
            assert len(cluster.http.get("/v1/status").json()["ranks"]) == 3
            assert cluster.chat(QUESTION, max_tokens=40).content == alone.content != ""
            os.kill(cluster.http.get("/health").json()["pid"], signal.SIGTERM)
            assert launcher.wait(60) == 0
        finally:
            for rank in (
                psutil.Process(launcher.pid).children(recursive=True) if launcher.poll() is None else ()
            ):
                rank.kill()
