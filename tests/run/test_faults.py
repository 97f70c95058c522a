"""Whatever goes wrong, every finished step is stored and no process is left."""

import json
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.conftest import BENCH, json_lines
from tests.support.processes import need_namespaces, wait_until, workers

SIZE = ("--seq-len", 16, "--steps", 6)
SMALL = ("-f", "bigram", *SIZE)
FAULTS = {
    "kill": "rank 1 was killed by SIGKILL",
    "raise": "rank 1 failed: RuntimeError: the planted fault",
    "memory": "rank 1 ran out of memory",
    "stop": "rank 1 stalled in a step for over 8 s, at .* in bench_skip_step; it was stopped",
    "hang": "rank 1 stalled in a step for over 8 s, at .* in planted_hang; if it is only slow",
}

pytestmark = pytest.mark.fresh_processes


def rows(names):
    """Each case on the NumPy framework and on the real ones."""

    def marks(framework, name):
        is_slow = framework != "bigram" or name in ("stop", "hang", "hang_on_exit")
        return [pytest.mark.slow] if is_slow else []

    frameworks = ("bigram", "megatron", "paddle", "fsdp")
    return [pytest.param(f, name, marks=marks(f, name)) for f in frameworks for name in names]


@pytest.mark.full(but=[*(f"bigram-{name}" for name in FAULTS if name != "stop"), "paddle-kill"])
@pytest.mark.parametrize(("framework", "fault"), rows(FAULTS))
def test_the_rank_at_fault_is_named(toy, framework, fault):
    flags = ("-f", framework, *SIZE, "--dp", 2, "--set", f"faults.kind={fault}")
    stall = fault in ("stop", "hang")
    # Any other fault must end the run at once: this test would not outlast a wait for the timeout.
    outcome = toy("run", *flags, "--step-timeout", 8 if stall else 3600, "--json", code=1)
    result = outcome.json
    assert result["status"] == "failed"
    assert re.match(FAULTS[fault], result["error"])
    assert result["error"] in outcome.stderr
    assert ("Python stack of rank 1" in outcome.stderr) == stall
    assert Path(re.search(r"log: (.*)\)", result["error"])[1]).is_file()
    steps = toy.steps(result)
    assert [step["step"] for step in steps][:2] == [1, 2]
    assert not workers(toy)


@pytest.mark.full
@pytest.mark.parametrize(("framework", "fault"), rows(["hang_on_exit"]))
def test_a_rank_that_hangs_on_exit_costs_a_warning(toy, framework, fault):
    result = toy.run("-f", framework, *SIZE, "--dp", 2, "--set", f"faults.kind={fault}")
    assert (result["status"], result["summary"]["trained_steps"]) == ("ok", 6)
    assert any("Rank 1 hung after its last step" in text for text in result["warnings"])
    assert not workers(toy)


@pytest.mark.full(but=["bigram-*"])
@pytest.mark.parametrize(("framework", "name"), rows(["SIGINT", "SIGTERM", "SIGKILL"]))
def test_a_signal_to_bench_keeps_the_steps_so_far(toy, started, steps_written, framework, name):
    flags = ("-f", framework, "-f", "twin", *SIZE, "--dp", 2, "--set", "faults.kind=hang")
    process, _ = started(*flags, until=lambda: steps_written() == 2)
    assert toy("list", "--json").json["status"] == "running"
    assert len(workers(toy)) == 3  # Two ranks and their supervisor.
    process.send_signal(getattr(signal, name))
    assert process.wait(60) == (-9 if name == "SIGKILL" else 130)
    wait_until(lambda: not workers(toy), 120 if name == "SIGKILL" else 0)
    result = toy("list", "--json").json
    assert (result["status"], result["summary"]["trained_steps"]) == ("interrupted", 2)


@pytest.mark.slow
def test_a_hang_within_a_step_is_told_from_the_wait_for_it(toy):
    result = toy.run(*SMALL, "--dp", 2, "--set", "bigram.fault=stall", "--step-timeout", 3, code=1)
    (stall,) = result["stalls"]
    assert (stall["rank"], stall["stack"][-1].split()[-1]) == (1, "train_step")


def test_the_other_frameworks_still_run(toy):
    flags = (*SMALL, "-f", "twin", "--set", "bigram.dp=2", "--set", "bigram.fault=alone")
    failed, other = toy("run", *flags, "--json", code=1).documents
    assert (failed["status"], other["status"]) == ("failed", "ok")
    assert "joined a world of 1, but the workload needs 2 ranks" in failed["error"]


def test_a_port_in_use_is_named(toy):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert f"port {port} is in use" in toy.run(*SMALL, "--set", f"port={port}", code=1)["error"]


@pytest.mark.slow
def test_a_stragglers_own_time_is_recorded(toy):
    flags = ("--steps", 12, "--dp", 2, "--set", "bigram.fault=straggle")
    first, second = toy.run(*SMALL, *flags)["ranks"]
    assert second["busy_seconds"] >= 0.1
    assert second["busy_seconds"] > first["busy_seconds"]


@pytest.mark.slow
@pytest.mark.parametrize("more", ["--steps 100000", "--steps 99 --checkpoint-every 1"])
def test_a_full_disk_is_named_and_the_steps_stay(toy, more):
    need_namespaces("--mount")
    toy.results.mkdir()
    script = f"""
        mount -t tmpfs -o size=300k none bench-results
        {BENCH} run -f bigram --seq-len 16 {more} >/dev/null 2>said; echo $? >code
        {BENCH} list --json >listed; cp -r bench-results copy"""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    subprocess.run(command, cwd=toy.folder, env=toy.env, check=True, timeout=120)
    said, code, listed = ((toy.folder / name).read_text() for name in ("said", "code", "listed"))
    (result,) = json_lines(listed)
    assert (int(code), result["status"]) == (1, "failed")
    assert re.search(r"disk .*full", result["error"])
    assert "Traceback" not in said
    exported = toy("export", f"copy/{result['run_id']}", "-o", "steps.csv", "--json").json
    assert exported["rows"] == result["summary"]["trained_steps"] == said.count(" loss ")
    assert not workers(toy)


def test_a_cut_off_steps_file_keeps_its_whole_lines(toy):
    file = Path(toy.run(*SMALL)["path"], "steps.jsonl")
    file.write_bytes(file.read_bytes()[:-20])
    assert toy("export", "latest", "-o", "steps.csv", "--json").json["rows"] == 5


def test_runs_started_together_do_not_collide(toy):
    processes = [toy.start("run", *SMALL, "--json") for _ in range(3)]
    results = [json.loads(process.communicate()[0]) for process in processes]
    assert len({result["path"] for result in results}) == 3
    assert [len(toy.steps(result)) for result in results] == [6] * 3


def test_ranks_that_report_different_losses_fail_the_run(toy):
    result = toy.run(*SMALL, "--dp", 2, "--set", "bigram.fault=own_loss", code=1)
    assert "ranks 0 and 1 disagree on loss at step 3" in result["error"]


def test_a_non_finite_loss_is_diverged(toy):
    result = toy.run(*SMALL, "--dp", 2, "--set", "bigram.fault=nan", code=1)
    assert (result["status"], result["summary"]["final_loss"]) == ("diverged", "NaN")
    assert [step["loss"] == "NaN" for step in toy.steps(result)] == [False, False, True]


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint_usable(toy, started):
    flags = (*SMALL, "--dp", 2, "--checkpoint-every", 2)
    fault = ("--set", "bigram.fault=stall_save", "--set", "bigram.fault_after=4")
    half_saved = "*/checkpoints/partial-00000004/rank1.npy"

    def saving():
        steps = [file.read_text().count("\n") for file in toy.results.glob("*/steps.jsonl")]
        return steps == [4] and any(toy.results.glob(half_saved))

    process, _ = started(*flags, *fault, until=saving)
    process.kill()
    process.wait()
    wait_until(lambda: not workers(toy))
    killed = toy("show", "latest", "--json").json
    assert (killed["status"], killed["checkpoints"]) == ("interrupted", [2])

    resumed = toy.run("--resume", "latest", "--set", "checkpoint_every=null")
    assert resumed["resumed_from"] == {"run_id": killed["run_id"], "step": 2}
    whole = toy.steps(toy.run(*flags))
    assert [step["loss"] for step in toy.steps(resumed)] == [step["loss"] for step in whole]
