"""Several ranks as processes on loopback."""

import json
import os
import subprocess
import sys

from support.harness import COMMAND, Client, free_port, until

KEY = "a secret of this test"
PIPELINE = ("--shard", "pipeline")


def patched(statement):
    """The command, after a statement of Python."""
    return [sys.executable, "-c", f"{statement}\nfrom mlxserve.cli import main\nmain()"]


IMPATIENT = patched(
    "from mlxserve.runner.cluster import link\nlink.SILENCE_SECONDS, link.HEARTBEAT_SECONDS = 8, 0.5"
)


class Cluster(Client):
    def __init__(self, folder, model, *flags, size=2, each=None, addresses=None, wait=True):
        """`each` gives a rank's own `flags`, `variables`, `command` or `prefix`."""
        port, self._folder, self.processes = free_port(), folder, []
        super().__init__(f"http://127.0.0.1:{port}")
        folder.mkdir(parents=True, exist_ok=True)
        hostfile = folder / "hosts.json"
        hostfile.write_text(json.dumps(addresses or [[f"127.0.0.1:{free_port()}"] for _ in range(size)]))
        self._words = ["--model", model, "--port", port, *flags]
        self._variables = {"MLX_HOSTFILE": str(hostfile), "MLXSERVE_CLUSTER_KEY": KEY}
        for rank in range(size):
            self.start(rank, **(each or {}).get(rank, {}))
        if wait:
            self._wait_until_ready()

    def _wait_until_ready(self):
        try:
            until(lambda: self.is_healthy() or any(each.poll() is not None for each in self.processes), 120)
            assert self.is_healthy(), self.log(0) + self.log(1)
        except BaseException:
            self.__exit__()
            raise

    def start(self, rank, flags=(), variables=(), command=COMMAND, prefix=()):
        own = {"MLX_RANK": str(rank), "MLXSERVE_HOME": str(self._folder / str(rank)), **dict(variables)}
        with (self._folder / f"{rank}.log").open("w") as log:
            self.processes.append(
                subprocess.Popen(
                    list(map(str, [*prefix, *command, *self._words, *flags])),
                    env=os.environ | self._variables | own,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            )

    def wait_for_a_thought(self):
        until(lambda: "thinking" in [each["state"] for each in self.http.get("/v1/requests").json()["data"]])

    def log(self, rank):
        return (self._folder / f"{rank}.log").read_text()

    def exit_codes(self):
        return [process.wait(60) for process in self.processes]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        for process in self.processes:
            process.kill()
            process.wait()
