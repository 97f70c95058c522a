"""`bench run --paired`."""

import itertools
import signal
import sys
import time

import psutil
import pytest

from corecli.util.ports import free_port
from tests.support.processes import wait_until, workers

SMALL = ("--seq-len", 16, "--steps", 6, "--threads", 1)
BOTH = ("-f", "bigram", "-f", "twin")

pytestmark = pytest.mark.slow


@pytest.fixture
def toy(toy, plugin_path):
    return toy.use(plugin_path("paced", "tests.support.paced"))


def in_time_order(bench, results):
    """Each step as (start, end, framework), checked not to overlap another."""
    spans = sorted(
        (step["time"] - step["seconds"], step["time"], result["framework"]["name"])
        for result in results
        for step in bench.steps(result)
    )
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
    return spans


def losses(bench, result):
    return [(step["loss"], step["grad_norm"]) for step in bench.steps(result)]


def test_two_runs_take_turns_and_train_as_they_do_alone(toy):
    flags = (*SMALL, "--dp", 2, "--repeat", 2, "--set", "bigram.delay=0.03")
    results = toy("run", *BOTH, *flags, "--paired", "--json").documents
    order = "".join(name[0] for *_, name in in_time_order(toy, results))
    assert order == "bt" * 6 + "tb" * 6

    alone = toy.run("-f", "twin", *SMALL, "--dp", 2)
    for result in results:
        assert losses(toy, result) == losses(toy, alone) * 2
        assert result["pairing"]["by"] == "step"
        assert "metrics" not in result
        assert "wall_tokens_per_second" not in result["summary"]
    paths = [result["path"] for result in (*results, alone)]
    partner, stranger = toy("compare", *paths, "--json").json["candidates"]
    assert (partner["paired"], partner["pairing"], partner["paired_repeats"]) == (True, "step", 2)
    assert (stranger["paired"], "pairing" in stranger) == (False, False)
    again = toy("run", f"{paths[0]}/workload.json", "--dry-run", "--json").json
    assert again["work_id"] == alone["work_id"]


@pytest.mark.full
def test_pairing_changes_no_loss_of_a_real_trainer(bench):
    alone = bench.run("-f", "fsdp", *SMALL)
    flags = ("--sweep", "env.SIDE=a,b", "--paired", "--json")
    first, second = bench("run", "-f", "fsdp", *SMALL, *flags).documents
    assert losses(bench, first) == losses(bench, second) == losses(bench, alone)


def test_a_waiting_rank_sleeps_and_its_wait_is_no_hang(toy, started):
    release = toy.folder / "release"
    flags = ("-f", "paced", "-f", "twin", *SMALL, "--paired")
    flags += ("--set", f"env.SECOND_STEP_AWAITS={release}")

    def twin_steps():
        return sum(file.read_text().count("\n") for file in toy.results.glob("*twin*/steps.jsonl"))

    process, _ = started(*flags, "--set", "twin.step_timeout=4", until=lambda: twin_steps() == 1)
    waiting = [each for each in workers(toy) if "-twin-" in " ".join(each.cmdline())]
    before = sum(sum(each.cpu_times()[:2]) for each in waiting)
    time.sleep(5)  # Longer than its step_timeout.
    assert len(waiting) == 2  # The rank and its supervisor.
    assert sum(sum(each.cpu_times()[:2]) for each in waiting) - before < 0.25
    release.touch()
    said = process.communicate(timeout=120)
    assert process.returncode == 0, said


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise", "planted fault"), pytest.param("stall", "stalled", marks=pytest.mark.full)],
)
def test_a_run_that_fails_leaves_the_others_to_go_on(toy, fault, cause):
    flags = (*BOTH, "-f", "triplet", *SMALL, "--paired", "--set", f"twin.fault={fault}")
    outcome = toy("run", *flags, "--set", "twin.step_timeout=8", "--json", code=1)
    results = {result["framework"]["name"]: result for result in outcome.documents}
    assert cause in results["twin"]["error"]
    steps = {name: (each["status"], len(toy.steps(each))) for name, each in results.items()}
    assert steps == {"bigram": ("ok", 6), "twin": ("failed", 2), "triplet": ("ok", 6)}
    in_time_order(toy, results.values())


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_ctrl_c_or_a_kill_leaves_readable_results_and_no_process(
    toy, started, steps_written, number, code
):
    flags = (*BOTH, *SMALL, "--steps", 100_000, "--paired", "--set", "bigram.delay=0.05")
    process, children = started(*flags, until=lambda: steps_written() > 10)
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == code
    assert len(children) >= 4
    wait_until(lambda: not workers(toy))
    results = toy("list", "--json").documents
    assert [result["status"] for result in results] == ["interrupted"] * 2
    (found,) = toy("compare", *(result["path"] for result in results), "--json").json["candidates"]
    assert (found["same_work"], found["paired"]) == ("verified", True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins a thread")
def test_runs_of_one_thread_share_a_core(toy, started, steps_written):
    flags = (*BOTH, *SMALL, "--steps", 100_000, "--paired", "--set", "bigram.delay=0.05")
    process, _ = started(*flags, until=lambda: steps_written() > 4)
    supervisors = psutil.Process(process.pid).children()
    first, second = (each.children()[0].cpu_affinity() for each in supervisors)
    assert first == second
    assert len(first) == 1


def test_runs_on_other_hosts_take_turns_through_files(toy):
    options = {"hosts": "here", "connect": "env", "address": "127.0.0.1", "port": free_port()}
    flags = [f"--set=torchrun.{key}={value}" for key, value in options.items()]
    flags += ["--launcher", "torchrun", "--device", "cpu", "--paired", "--json"]
    results = toy("run", *BOTH, *SMALL, *flags).documents
    assert "".join(name[0] for *_, name in in_time_order(toy, results)) == "bt" * 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-f", "bigram"), "--paired needs two runs or more"),
        ((*BOTH, "--set", "port=29999"), "cannot all meet on port 29999"),
        ((*BOTH, "--launcher", "slurm"), "run bench inside an allocation"),
        (("-f", "bigram", "--sweep", f"seed={list(range(33))}"), "takes at most 32"),
    ],
)
def test_what_cannot_take_turns_is_refused(toy, flags, message):
    toy.env.pop("SLURM_JOB_ID", None)
    assert message in toy("run", *SMALL, *flags, "--paired", "--dry-run", code=2).stderr
