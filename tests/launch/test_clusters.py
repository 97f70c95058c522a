"""Real two-node runs."""

import json
import signal
import subprocess

import psutil
import pytest

from tests.conftest import BENCH
from tests.launch.conftest import WORK
from tests.support.processes import wait_until, workers

pytestmark = pytest.mark.slow
ENDLESS = ("-f", "fsdp", *WORK, "--steps", 1_000_000, "--json")


def start(bench, *flags):
    """A run that has trained some steps."""
    process = bench.start("run", *flags)
    while "step 2/" not in (line := process.stderr.readline()):
        assert line, process.communicate()
    return process


@pytest.mark.parametrize(
    ("launcher", "framework"),
    [
        ("slurm", "paddle"),
        ("torchrun", "fsdp"),
        pytest.param("slurm", "megatron", marks=pytest.mark.full),
        pytest.param("slurm", "fsdp", marks=pytest.mark.full),
        pytest.param("torchrun", "megatron", marks=pytest.mark.full),
        pytest.param("torchrun", "paddle", marks=pytest.mark.full),
    ],
)
def test_two_nodes_do_the_work_of_one_rank(bench, request, launcher, framework):
    alone = bench.run("-f", framework, *WORK)
    result = bench.run("-f", framework, *WORK, *request.getfixturevalue(launcher))
    (verdict,) = bench("compare", alone["path"], result["path"], "--json").json["candidates"]
    assert verdict["same_work"] == "verified"
    assert [node["threads"] for node in result["nodes"]] == [1, 1]
    assert [(rank["node"], rank["step_seconds"] > 0) for rank in result["ranks"]] == [
        (0, True),
        (1, True),
    ]
    for node, name in enumerate(("metrics.jsonl", "metrics.node1.jsonl")):
        assert f"node{node}.host." in (bench.results / result["run_id"] / name).read_text()
    wait_until(lambda: not workers(bench), 10)


@pytest.mark.parametrize("launcher", ["slurm", pytest.param("torchrun", marks=pytest.mark.full)])
def test_a_cancelled_job_is_interrupted(bench, request, launcher):
    process = start(bench, *ENDLESS, *request.getfixturevalue(launcher))
    if launcher == "slurm":
        subprocess.run(["scancel", "--name=bench"], env=bench.env, check=True)
    else:
        psutil.Process(process.pid).children()[-1].terminate()
    result = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, result["status"]) == (130, "interrupted")
    assert len(bench.steps(result)) >= 2
    wait_until(lambda: not workers(bench), 10)


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["slurm", "torchrun"])
def test_no_rank_on_any_node_survives_a_killed_bench(bench, request, launcher):
    process = start(bench, *ENDLESS, *request.getfixturevalue(launcher))
    process.send_signal(signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not workers(bench), 30)
    assert bench("list", "--json").json["status"] == "interrupted"


@pytest.mark.full
def test_inside_an_allocation_a_dead_rank_is_named(bench, slurm, plugin_path):
    bench.use(plugin_path("faults", "tests.support.faults"))
    flags = ("-f", "fsdp", *WORK, *slurm, "--set", "faults.kind=kill", "--json")
    command = ["salloc", "--nodes=2", BENCH, "run", *map(str, flags)]
    done = subprocess.run(command, env=bench.env, capture_output=True, text=True, timeout=300)
    assert "Submitted" not in done.stderr
    assert json.loads(done.stdout)["error"].startswith("rank 1 was killed by SIGKILL")


@pytest.mark.full
def test_a_node_without_the_device_says_so(toy, torchrun):
    result = toy.run("-f", "bigram", *torchrun, "--device", "cuda", code=1)
    assert "a device is missing" in result["error"]


def test_what_sbatch_refuses_is_passed_on(toy, slurm):
    result = toy.run("-f", "bigram", *slurm, "--set=slurm.sbatch=--partition=none", code=1)
    assert "invalid partition" in result["error"]
