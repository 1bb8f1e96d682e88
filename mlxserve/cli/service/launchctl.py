"""Every call to launchctl."""

import os
import re
import subprocess
import time
from dataclasses import dataclass

from mlxserve.cli.service.plist import LABEL, agent_path
from mlxserve.errors import MlxserveError

RETRY_SECONDS = 1.0
_BOOTSTRAP_TRIES = 20
_UNLOAD_SECONDS = 70  # a little over the plist's ExitTimeOut


@dataclass(frozen=True)
class JobState:
    pid: int | None
    last_exit: str | None


def state() -> JobState | None:
    """None if launchd does not have the job."""
    result = _run("print", _target())
    if result.returncode:
        return None
    pid = re.search(r"^\s*pid = (\d+)", result.stdout, re.MULTILINE)
    ended = re.search(
        r"^\s*last (?:exit code|terminating signal) = (?!\(never)(.+)", result.stdout, re.MULTILINE
    )
    return JobState(int(pid[1]) if pid else None, ended[1] if ended else None)


def running_pid() -> int | None:
    job = state()
    return job.pid if job else None


def load() -> None:
    """Have launchd start the job.

    launchctl reports several causes as error 5. So this enables a disabled job, retries in case the last
    one is still unloading, and names the causes that only the user can remove.
    """
    if _run("print", _domain()).returncode:
        raise MlxserveError(
            "launchd has no desktop session for this user. Log in on the Mac itself, without sudo."
        )
    _run("enable", _target())
    for _ in range(_BOOTSTRAP_TRIES):
        result = _run("bootstrap", _domain(), str(agent_path()))
        if not result.returncode:
            _run("kickstart", _target())  # launchd may leave the job pending; one that runs is left alone
            return
        time.sleep(RETRY_SECONDS)
    said = next(iter(result.stderr.strip().splitlines()), f"error {result.returncode}")
    is_external = agent_path().resolve().is_relative_to("/Volumes")
    cause = (
        "launchd does not load agents from an external disk."
        if is_external
        else "Check that it is allowed under System Settings, General, Login Items."
    )
    raise MlxserveError(f"launchctl could not load {agent_path()} ({said}). {cause}")


def unload() -> None:
    """`launchctl bootout` returns while the server is still shutting down, so wait until it has gone."""
    if not state():
        return
    result = _run("bootout", _target())
    deadline = time.monotonic() + _UNLOAD_SECONDS
    while state():
        if time.monotonic() > deadline:
            raise MlxserveError(f"launchd did not stop the service. {result.stderr.strip()}")
        time.sleep(RETRY_SECONDS / 5)


def _domain() -> str:
    return f"gui/{os.getuid()}"


def _target() -> str:
    return f"{_domain()}/{LABEL}"


def _run(*words: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(["launchctl", *words], capture_output=True, text=True, timeout=_UNLOAD_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MlxserveError(f"Cannot run launchctl: {error}") from None
