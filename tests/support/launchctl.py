"""A stand-in for launchctl that really runs the job, and keeps to launchctl(1) and launchd.plist(5).

Its state is files in $FAKE_LAUNCHD. Creating one causes a failure: `no-gui`, `disabled`, `broken`, or
`pending`, with which a job is loaded but does not run until it is kickstarted.
"""

import os
import plistlib
import signal
import subprocess
import sys
import time
from pathlib import Path

STATE = Path(os.environ["FAKE_LAUNCHD"])
LOADED, PID, EXIT, UNLOADING = (STATE / name for name in ("loaded", "pid", "exit", "unloading"))


def fail(status, message):
    print(message, file=sys.stderr)
    sys.exit(status)


def supervise(plist):
    agent = plistlib.loads(Path(plist).read_bytes())
    environment = {"PATH": "/usr/bin:/bin", "HOME": os.environ["HOME"], **agent["EnvironmentVariables"]}
    while (STATE / "pending").exists() and not UNLOADING.exists():
        time.sleep(0.05)
    while not UNLOADING.exists():
        with Path(agent["StandardErrorPath"]).open("a") as log:
            job = subprocess.Popen(
                agent["ProgramArguments"], env=environment, cwd="/", stdout=log, stderr=log
            )
        PID.write_text(str(job.pid))
        while job.poll() is None and not UNLOADING.exists():
            time.sleep(0.05)
        job.send_signal(signal.SIGTERM)
        EXIT.write_text(str(job.wait(agent["ExitTimeOut"])))
        PID.unlink()
        while (
            job.returncode == 0 and agent["KeepAlive"] == {"SuccessfulExit": False} and not UNLOADING.exists()
        ):
            time.sleep(0.05)
    for file in (EXIT, UNLOADING, LOADED):
        file.unlink(missing_ok=True)


def read(file):
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""


def main(command, target, *rest):
    if command == "supervise":
        return supervise(target)
    if (STATE / "no-gui").exists():
        fail(125, "125: Domain does not support specified action")
    if command == "enable":
        (STATE / "disabled").unlink(missing_ok=True)
    elif command == "bootstrap":
        if any(file.exists() for file in (LOADED, STATE / "disabled", STATE / "broken")):
            fail(5, "Bootstrap failed: 5: Input/output error")
        LOADED.touch()
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.Popen([sys.executable, __file__, "supervise", *rest], **quiet)
    elif command == "kickstart":
        if not LOADED.exists() or target.count("/") != 2:
            fail(113, "Could not find service in domain")
        (STATE / "pending").unlink(missing_ok=True)
    elif command == "bootout":
        if not LOADED.exists():
            fail(3, "Boot-out failed: 3: No such process")
        UNLOADING.touch()  # like the real one, it returns before the job has gone
    elif command == "print" and target.count("/") == 2:
        if not LOADED.exists():
            fail(113, "Could not find service in domain")
        pid = read(PID)
        print(f"\tstate = running\n\tpid = {pid}" if pid else "\tstate = not running")
        print(f"\tlast exit code = {read(EXIT) or '(never exited)'}")
    elif command != "print":
        fail(64, f"Unrecognized subcommand: {command}")
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
