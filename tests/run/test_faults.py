"""Whatever goes wrong, a result is stored and no rank is left."""

import json
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

SMALL = ("-f", "bigram", "--seq-len", 16, "--steps", 6)


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]


def workers(bench):
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if str(bench.results) in " ".join(p.info["cmdline"] or ())]


@pytest.mark.parametrize(
    ("fault", "cause", "steps"),
    [
        ("raise", "rank 1 failed: RuntimeError: the planted fault", 2),
        ("kill", "rank 1 was killed by SIGKILL", 2),
        ("alone", "joined a world of 1, but the workload needs 2 ranks", 0),
    ],
)
def test_a_failed_rank_is_named_and_the_other_frameworks_still_run(toy, fault, cause, steps):
    flags = (*SMALL, "-f", "twin", "--set", "bigram.dp=2", "--set", f"bigram.fault={fault}")
    outcome = toy("run", *flags, "--json", code=1)
    failed, other = outcome.documents
    assert (failed["status"], other["status"]) == ("failed", "ok")
    assert cause in failed["error"]
    assert failed["error"] in outcome.stderr
    assert Path(re.search(r"log: (.*)\)", failed["error"])[1]).is_file()
    assert len(toy.steps(failed)) == steps
    assert not alive(workers(toy))


def test_ranks_that_report_different_losses_fail_the_run(toy):
    result = toy.run(*SMALL, "--dp", 2, "--set", "bigram.fault=own_loss", code=1)
    assert "ranks 0 and 1 disagree on loss at step 3" in result["error"]


def test_a_non_finite_loss_is_diverged(toy):
    result = toy.run(*SMALL, "--dp", 2, "--set", "bigram.fault=nan", code=1)
    assert (result["status"], result["summary"]["final_loss"]) == ("diverged", "NaN")
    assert [step["loss"] == "NaN" for step in toy.steps(result)] == [False, False, True]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stores_the_steps_so_far(toy, started, steps_written, number):
    flags = (*SMALL, "-f", "twin", "--dp", 2, "--set", "bigram.fault=stall", "--json")
    process, ranks = started(*flags, until=lambda: steps_written() == 2)
    assert toy("list", "--json").json["status"] == "running"
    process.send_signal(number)
    result = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, result["status"]) == (130, "interrupted")
    assert result["summary"]["trained_steps"] == 2
    assert len(ranks) == 2
    assert not alive(ranks)


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint_usable(toy, started):
    flags = (*SMALL, "--dp", 2, "--checkpoint-every", 2)
    fault = ("--set", "bigram.fault=stall_save", "--set", "bigram.fault_after=4")
    half_saved = "*/checkpoints/partial-00000004/weights1.npy"

    def saving():
        steps = [file.read_text().count("\n") for file in toy.results.glob("*/steps.jsonl")]
        return steps == [4] and any(toy.results.glob(half_saved))

    process, ranks = started(*flags, *fault, until=saving)
    process.kill()
    process.wait()
    deadline = time.monotonic() + 30
    while alive(ranks):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    killed = toy("show", "latest", "--json").json
    assert (killed["status"], killed["checkpoints"]) == ("interrupted", [2])

    resumed = toy.run("--resume", "latest", "--set", "checkpoint_every=null")
    assert resumed["resumed_from"] == {"run_id": killed["run_id"], "step": 2}
    whole = toy.steps(toy.run(*flags))
    assert [step["loss"] for step in toy.steps(resumed)] == [step["loss"] for step in whole]
