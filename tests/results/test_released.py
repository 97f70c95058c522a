"""Files of each released format, which every later version must open whole."""

import json
import shutil
from pathlib import Path

import pytest

from tests.conftest import json_lines

RELEASED = Path(__file__).with_name("released")
VERSIONS = sorted(RELEASED.iterdir())


def holds(found, stored):
    """Whether everything that was stored is still there. A later version may add to it."""
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


@pytest.mark.parametrize("version", VERSIONS, ids=lambda folder: folder.name)
def test_results_open_whole(bench, version):
    from corecli.results.store import read_run

    shutil.copytree(version / "results", bench.results)
    listed = {result["run_id"]: result for result in bench("list", "--json").documents}
    for folder in bench.results.iterdir():
        assert holds(listed[folder.name], json.loads((folder / "result.json").read_text()))
        steps = [json.loads(step.to_json()) for step in read_run(folder).steps()]
        assert holds(steps, json_lines((folder / "steps.jsonl").read_text()))
    assert "verified" in bench("compare", "latest:fsdp", "latest:megatron").stdout


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS, ids=lambda folder: folder.name)
def test_workload_files_still_mean_the_same_work(bench, version):
    stored = {
        (result := json.loads(file.read_text()))["framework"]["name"]: result.get("work_id")
        for file in version.glob("results/*/result.json")
    }
    for file in (*version.glob("workload.*"), *version.glob("results/*/workload.json")):
        for plan in bench("run", file, "--dry-run", "--json").documents:
            assert plan["work_id"] == stored[plan["framework"]["name"]]


@pytest.mark.parametrize("version", VERSIONS, ids=lambda folder: folder.name)
@pytest.mark.parametrize(
    "framework",
    [
        pytest.param(name, marks=pytest.mark.full if name == "megatron" else pytest.mark.slow)
        for name in ("fsdp", "megatron", "paddle")
    ],
)
def test_checkpoints_resume(bench, version, framework):
    shutil.copytree(version / "results", bench.results)
    stored = bench("show", f"latest:{framework}", "--json").json
    resumed = bench.run("--resume", stored["run_id"])
    last, wanted = (bench.steps(result)[-1] for result in (resumed, stored))
    assert ("inherited" in last, last["loss"]) == (False, pytest.approx(wanted["loss"], abs=1e-5))
