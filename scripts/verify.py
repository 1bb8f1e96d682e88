"""`make verify`: check mlxserve on this machine, and print a summary to paste into a report.

Its arguments go to `mlxserve bench`. MLXSERVE_MODEL names another model than the default.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

MLXSERVE = [sys.executable, "-m", "mlxserve"]
TESTS = Path(__file__).parents[1] / "tests"
QUESTION = "What is 17 * 23? Reply with only the number."


@dataclass(frozen=True)
class Check:
    title: str
    command: list[str]
    summary_lines: int
    """How many of the last lines of its output go into the summary."""
    is_benchmark: bool = False
    """The benchmark prints its table on standard error, and its results as JSON on standard output."""


@dataclass(frozen=True)
class Outcome:
    check: Check
    has_passed: bool
    lines: list[str]


def checks(bench_flags: list[str]) -> list[Check]:
    capped = ["--thinking-budget", "64", "--pace-thinking", "--temperature", "0"]
    when_sure = ["--sweep", "512", "--stop-thinking-when-sure"]
    return [
        Check("The tests", [sys.executable, "-m", "pytest", "-q", "-n", "3", "--dist", "worksteal"], 15),
        Check("The download", [*MLXSERVE, "pull"], 1),
        Check("This machine", [*MLXSERVE, "doctor"], 10),
        Check(f"{QUESTION} (a paced budget of 64)", [*MLXSERVE, "run", *capped, QUESTION], 20),
        Check("The benchmark", [*MLXSERVE, "bench", "--rounds", "3", *bench_flags], 25, is_benchmark=True),
        Check("Stopping when sure", [*MLXSERVE, "bench", *when_sure], 5, is_benchmark=True),
        Check("Peak memory by draft depth", [sys.executable, "-m", "benchmarks.draft_memory"], 3),
        Check(
            "Streamed against resident experts", [sys.executable, "-m", "benchmarks.experts", "large-toy"], 3
        ),
    ]


def run(check: Check, environment: dict[str, str]) -> Outcome:
    """Shows the output as it comes, since a check can take minutes."""
    print(f"\n== {check.title}", flush=True)
    # The report goes to a file, since a pipe that nobody reads would fill up.
    with tempfile.TemporaryFile("w+") as report_file:
        with subprocess.Popen(
            check.command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=report_file if check.is_benchmark else subprocess.PIPE,
            stderr=subprocess.PIPE if check.is_benchmark else subprocess.STDOUT,
            text=True,
        ) as process:
            lines = []
            for line in process.stderr or process.stdout or ():
                print(line, end="", flush=True)
                lines.append(line.rstrip())
        report_file.seek(0)
        report = report_file.read()
    has_failed_work = bool(report) and any("error" in row for row in json.loads(report)["results"])
    return Outcome(check, process.returncode == 0 and not has_failed_work, lines)


def summary(outcomes: list[Outcome]) -> str:
    """In Markdown. The output is indented, so that whatever a model wrote stays text."""
    commit = subprocess.run("git describe --always --dirty", shell=True, capture_output=True, text=True)
    sections = [f"## mlxserve at {commit.stdout.strip() or 'an unknown commit'}"]
    for outcome in outcomes:
        verdict = "passed" if outcome.has_passed else "FAILED"
        shown = [line for line in outcome.lines if line and not line.endswith("%]")]  # pytest's progress
        output = "\n".join(f"    {line}" for line in shown[-outcome.check.summary_lines :])
        sections.append(f"{outcome.check.title}: **{verdict}**\n\n{output}")
    return "\n\n".join(sections)


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        # Neither the user's settings nor a server that is already running may take part.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("MLXSERVE_") or name == "MLXSERVE_MODEL"
        }
        environment |= {"MLXSERVE_HOME": home, "MLXSERVE_PORT": str(free_port), "PYTHONPATH": str(TESTS)}
        outcomes = [run(check, environment) for check in checks(sys.argv[1:])]
    print(f"\n== To report the result, paste all that follows.\n\n{summary(outcomes)}")
    sys.exit(0 if all(outcome.has_passed for outcome in outcomes) else 1)


if __name__ == "__main__":
    main()
