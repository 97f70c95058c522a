"""What the one loop feeds, counts and stores."""

import json
import math
import os
import pty
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.conftest import BENCH

SMALL = ("-f", "bigram", "--seq-len", 16)


def test_figures_follow_from_the_steps(toy):
    outcome = toy("run", *SMALL, "--dp", 2, "--micro-batch", 2, "--steps", 8, "--json")
    result = outcome.json
    steps = toy.steps(outcome.json)
    assert [step["step"] for step in steps] == list(range(1, 9))
    assert [step.get("warmup") for step in steps] == [True] * 3 + [None] * 5
    assert {step["tokens"] for step in steps} == {8 * 16}
    speed = 5 * 128 / sum(step["seconds"] for step in steps[3:])
    summary = result["summary"]
    assert summary["tokens_per_second"] == pytest.approx(speed)
    assert summary["tokens_per_second_per_device"] == pytest.approx(speed / 2)
    assert (summary["consumed_samples"], summary["trained_tokens"]) == (64, 1024)
    assert "mfu" not in summary
    assert "bigram: step 8/8 loss" in outcome.stderr
    folder = Path(result.pop("path"))
    assert json.loads((folder / "result.json").read_text()) == result
    assert {"rank0.log", "rank1.log"} <= {file.name for file in folder.iterdir()}


def test_a_terminal_gets_a_bar(toy):
    screen, terminal = pty.openpty()
    command = [BENCH, "run", *map(str, SMALL)]
    env = toy.env | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert process.wait() == 0
    assert all(text in shown.decode() for text in ("━", "20/20", "loss", "tokens/s", "per device"))


def test_frameworks_are_compared_and_a_wrong_one_fails_the_run(toy):
    flags = (*SMALL, "-f", "twin", "--steps", 8, "--set", "twin.dp=2")
    assert re.search(r"\bverified\b", toy("run", *flags).stdout)
    assert "mismatch" in toy("run", *flags, "--set", "twin.gradient_scale=2", code=3).stdout


def test_overlapping_skips_use_up_samples_and_leave_the_schedule(toy):
    warm_up = ("--set", "optimizer.warmup_steps=10", "--set", "optimizer.lr=0.001", "--steps", 24)
    result = toy.run(*SMALL, *warm_up, "--skip", "10-11,2-5,2-7,11-18,22-23")
    steps = toy.steps(result)
    whole = toy.steps(toy.run(*SMALL, *warm_up))
    trained = [step for step in steps if not step.get("skipped")]
    assert [step["step"] for step in trained] == [1, 8, 9, 19, 20, 21, 24]
    assert [step["lr"] for step in trained] == pytest.approx([k * 1e-4 for k in range(1, 8)])
    assert [step["batch_digest"] for step in steps] == [step["batch_digest"] for step in whole]
    assert not {"loss", "seconds", "tokens", "lr"} & steps[1].keys()
    summary = result["summary"]
    assert (summary["trained_steps"], summary["skipped_steps"]) == (7, 17)
    assert (summary["consumed_samples"], summary["trained_tokens"]) == (24 * 8, 7 * 128)
    assert result["skipped"][0] == {
        "first_step": 2,
        "last_step": 7,
        "first_sample": 8,
        "last_sample": 55,
        "reason": "in the skip intervals",
    }


@pytest.mark.parametrize(("skip", "trained"), [("1", [2, 3, 4, 5, 6]), ("6-7", [1, 2, 3, 4, 5])])
def test_skipping_an_end(toy, skip, trained):
    result = toy.run(*SMALL, "--steps", 6, "--skip", skip)
    steps = [step for step in toy.steps(result) if "loss" in step]
    assert [step["step"] for step in steps] == trained
    assert result["summary"]["final_loss"] == steps[-1]["loss"]
    assert result["summary"]["measured_steps"] == 2
    assert any("past the last step" in text for text in result["warnings"]) == (skip == "6-7")


def test_skipping_every_step_still_saves_and_evaluates(toy):
    due = ("--checkpoint-every", 2, "--eval-every", 4)
    result = toy.run(*SMALL, "--steps", 4, "--skip", "1-4", *due)
    assert (result["status"], result["checkpoints"]) == ("ok", [2, 4])
    assert not {"final_loss", "tokens_per_second"} & result["summary"].keys()
    assert toy.steps(result)[3]["eval_loss"] == pytest.approx(math.log(512), abs=0.01)
    assert "0 trained, 4 skipped" in toy("show", "latest").stdout


POLICY = """
import os
from bench_specs import hookimpl
BENCH_API = 1

@hookimpl
def bench_skip_step(upcoming):
    if os.environ.get("ONLY_RANK", os.environ["RANK"]) != os.environ["RANK"]:
        return None
    if len(upcoming.losses) == 2 and upcoming.step == 3:
        return f"samples {upcoming.samples}, shape {upcoming.batch.inputs.shape}"
"""


def test_a_plugins_policy_skips_as_intervals_do(toy, plugin_path):
    flags = (*SMALL, "--steps", 6, "--dp", 2)
    by_flag = toy.run(*flags, "--skip", 3)
    folder = plugin_path("policy", "bench_policy")
    (folder / "bench_policy.py").write_text(POLICY)
    by_policy = toy.use(folder).run(*flags)
    assert by_policy["skipped"][0]["reason"] == "samples range(16, 24), shape (8, 16)"
    assert by_policy["work_id"] == by_flag["work_id"]
    assert by_policy["summary"]["final_loss"] == by_flag["summary"]["final_loss"]
    split = toy.run(*flags, env={"ONLY_RANK": "1"}, code=1)
    assert "disagree" in split["error"]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ("cosine", [0.5, 1, 0.6 + 0.2 * 2**0.5, 0.6, 0.6 - 0.2 * 2**0.5, 0.2]),
    ],
)
def test_schedules(toy, schedule, rates):
    keys = {"lr": 1e-3, "warmup_steps": 2, "schedule": schedule}
    keys |= {} if schedule == "constant" else {"min_lr": 2e-4}
    result = toy.run(*SMALL, "--steps", 6, "--set", f"optimizer={json.dumps(keys)}")
    assert [step["lr"] * 1e3 for step in toy.steps(result)] == pytest.approx(rates)


def test_repeats_take_turns_in_one_result_each(toy):
    outcome = toy("run", *SMALL, "-f", "twin", "--steps", 5, "--repeat", 2, "--json")
    steps = [
        (step["time"], result["framework"]["name"], step["repeat"])
        for result in outcome.documents
        for step in toy.steps(result)
        if step["step"] == 1
    ]
    order = [(name, repeat) for _, name, repeat in sorted(steps)]
    assert order == [("bigram", 1), ("twin", 1), ("twin", 2), ("bigram", 2)]
    for result in outcome.documents:
        assert (result["summary"]["trained_steps"], result["summary"]["measured_steps"]) == (5, 4)
