"""Setting up a clone, with Pythons that pretend to be a Mac's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PRETENDER = """#!{executable} -S
import pathlib, platform, runpy, sys
if sys.argv[1:3] == ["-m", "venv"]:
    python = pathlib.Path(sys.argv[3], "bin", "python")
    python.parent.mkdir(parents=True)
    python.write_text(sys.argv[0])
    sys.exit({venv_status})
platform.system, platform.machine = lambda: "Darwin", lambda: "{machine}"
platform.mac_ver = lambda: ("{macos}", (), "")
sys.version_info = {version}
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "path").mkdir()
    return tmp_path


def add_python(clone, name="python3", **traits):
    usual = {"machine": "arm64", "macos": "14.0", "version": (3, 11), "venv_status": 0}
    (clone / "path" / name).write_text(PRETENDER.format(executable=sys.executable, **usual | traits))
    (clone / "path" / name).chmod(0o755)


def make(clone, *words):
    command, environment = [shutil.which("make"), *words], {"PATH": os.fspath(clone / "path")}
    return subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("traits", "cause"),
    [
        ({"machine": "x86_64"}, "needs Apple Silicon and an arm64 Python"),
        ({"macos": "13.6.1"}, "needs macOS 14 or newer, and this is macOS 13.6.1"),
        ({"version": (3, 9)}, "needs Python 3.11 or newer"),
    ],
)
def test_what_mlx_cannot_use_is_named_before_anything_is_made(clone, traits, cause):
    add_python(clone, **traits)
    before = set(clone.iterdir())
    result = make(clone, "run")
    assert result.returncode and cause in result.stderr and set(clone.iterdir()) == before


def test_an_intel_python_is_passed_over_for_one_that_will_do(clone):
    add_python(clone, machine="x86_64")
    add_python(clone, "python3.12", macos="26.1")
    assert make(clone, "venv/bin/python").returncode == 0
    assert (clone / "venv/bin/python").read_text().endswith("python3.12")


def test_a_half_made_environment_does_not_count_as_made(clone):
    add_python(clone, venv_status=1)
    assert make(clone, "run").returncode and (clone / "venv/bin").exists()
    assert not (clone / "venv/bin/python").exists()


def test_the_environment_is_not_in_a_folder_that_icloud_hides(clone):
    add_python(clone)
    [install] = [line for line in make(clone, "--dry-run", "run").stdout.splitlines() if "--editable" in line]
    assert not any(folder.startswith(".") for folder in Path(install.split()[0]).parts)
