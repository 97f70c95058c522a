"""The wheels, installed as a user would have them: the core and one plugin alone."""

import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.conftest import ROOT, json_lines

pytestmark = pytest.mark.slow


def test_the_core_and_one_plugin_run_alone(bench, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    packages = next(home.glob("lib/python*/site-packages"))
    # Everything else is borrowed from this environment, so that nothing is downloaded.
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "bench" not in path.name:
            (packages / path.name).symlink_to(path)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-index"]
    projects = [ROOT, ROOT / "plugins/fsdp"]
    subprocess.run([*pip, "--no-deps", "--no-build-isolation", *projects], check=True)

    def run(*arguments):
        command = [home / "bin/bench", "run", "--steps", "5", "--json", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=bench.env, capture_output=True, text=True)

    alone = run("-f", "all")
    assert alone.returncode == 0, alone.stderr
    assert [result["framework"]["name"] for result in json_lines(alone.stdout)] == ["fsdp"]
    other = run("-f", "megatron")
    assert other.returncode == 2
    hint = shlex.split(other.stderr.partition("run: ")[2])
    assert hint[-3:] == ["install", str(ROOT), f"{ROOT}/plugins/megatron[framework]"]
