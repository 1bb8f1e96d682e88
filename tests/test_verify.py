"""`make verify`, on a toy."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support.harness import ANSWER

SCRIPT = Path(__file__).parents[1] / "scripts" / "verify.py"


@pytest.mark.slow
def test_a_failed_check_is_reported_and_the_others_still_run(small_toy, tmp_path, monkeypatch):
    (tmp_path / "test_broken.py").write_text("def test_broken():\n    assert 1 == 2\n")
    monkeypatch.setenv("MLXSERVE_MODEL", str(small_toy()))
    monkeypatch.setenv("MLXSERVE_KV_BITS", "nonsense")  # the user's own settings take no part
    briefly = ["--rounds", "1", "--tokens", "16", "--work", "decode"]
    result = subprocess.run([sys.executable, SCRIPT, *briefly], cwd=tmp_path, capture_output=True, text=True)
    summary = result.stdout.partition("paste all that follows.")[2]
    assert result.returncode == 1 and "The tests: **FAILED**" in summary and "test_broken" in summary
    assert summary.count("**passed**") == 7 and "when sure at 512" in summary
    assert "thought for 8 tokens of 8" in summary and ANSWER in summary and "times as fast" in summary
    assert "depth 4: " in summary and "same text True" in summary


def test_a_failed_check_gives_its_last_lines_for_the_report():
    verify = runpy.run_path(str(SCRIPT))
    check = verify["Check"]("The tests", [sys.executable, "-c", "print('first'); exit('broken')"], 1)
    summary = verify["summary"]([verify["run"](check, {"PYTHONUNBUFFERED": "1"})])
    assert "The tests: **FAILED**" in summary and "broken" in summary and "first" not in summary
