"""Two ranks in network namespaces of their own, with a virtual cable between them that is then cut."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.harness import ANSWER, COMMAND, trial_size, until
from support.ranks import IMPATIENT, PIPELINE, Cluster

NEW_NAMESPACE = ["unshare", "--map-root-user", "--net"]
ADDRESSES = ["10.7.0.1", "10.7.0.2"]


def can_make_namespaces():
    probe = [*NEW_NAMESPACE, "ip", "link", "add", "type", "veth"]
    return all(map(shutil.which, ["unshare", "nsenter", "ip"])) and not subprocess.run(probe).returncode


@pytest.mark.skipif(not can_make_namespaces(), reason="needs Linux's network namespaces, and iproute2")
def test_a_cut_link_fails_the_request_and_ends_both_ranks(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    trial = [*NEW_NAMESPACE, sys.executable, __file__, toy("hybrid", "runaway"), tmp_path]
    assert subprocess.run(trial, timeout=300).returncode == 0


def ip(words, prefix=()):
    subprocess.run([*prefix, "ip", *words.split()], check=True)


def lay_cable(other_pid):
    """Returns the prefix that runs a command at its far end."""
    until(lambda: Path(f"/proc/{other_pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
    far = ["nsenter", f"--target={other_pid}", "--net"]
    ip(f"link add name near type veth peer name far netns {other_pid}")
    for device, address, prefix in zip(["near", "far"], ADDRESSES, [(), far], strict=True):
        ip(f"address add {address}/24 dev {device}", prefix)
        ip(f"link set {device} up", prefix)
        ip("link set lo up", prefix)
    return far


def run_trial(model, folder):
    """In rank 0's namespace."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as other_namespace:
        command, far = trial_size(IMPATIENT, COMMAND), lay_cable(other_namespace.pid)
        each = {0: {"command": command}, 1: {"command": command, "prefix": far}}
        addresses = [[f"{address}:5000"] for address in ADDRESSES]
        with (
            Cluster(folder, model, *PIPELINE, each=each, addresses=addresses) as cluster,
            ThreadPoolExecutor(1) as pool,
        ):
            assert cluster.chat(thinking_budget=20).content == ANSWER
            asked = pool.submit(cluster.post)
            cluster.wait_for_a_thought()
            ip("link set near down")
            response = asked.result(60)
            assert response.status_code == 503 and "Rank 1 has not answered" in response.text, response.text
            assert cluster.exit_codes() == [1, 1] and "Rank 0 has not answered" in cluster.log(1)


if __name__ == "__main__":
    run_trial(*map(Path, sys.argv[1:]))
