"""The breakdown through `run`, `show` and `compare`, on the NumPy framework."""

import re
from statistics import fmean

import pytest

pytestmark = pytest.mark.slow

SMALL = ("--seq-len", 16, "--threads", 1, "--warmup-steps", 1)


@pytest.fixture
def toy(toy, plugin_path):
    return toy.use(plugin_path("marked", "tests.support.marked"))


def adds_up(result):
    summary = result["summary"]
    return sum(summary["breakdown"].values()) == pytest.approx(summary["step_seconds"]["mean"])


@pytest.mark.full
def test_paired_repeats_with_a_skipped_step_are_explained(toy):
    flags = ("--steps", 4, "--skip", 3, "--repeat", 2, "--paired", "--sweep", "env.BACKWARD=0,400")
    runs = toy("run", "-f", "marked", *SMALL, *flags, "--json").documents
    quick, slow = sorted(runs, key=lambda result: float(result["workload"]["env"]["BACKWARD"]))
    assert adds_up(quick)
    assert adds_up(slow)
    rival_ends = [step["time"] for step in toy.steps(slow) if "breakdown" in step]
    for step in (each for each in toy.steps(quick) if "breakdown" in each):
        began = step["time"] - sum(step["breakdown"].values())
        assert not any(began < end < step["time"] for end in rival_ends), "a part holds a turn"
    assert not any("breakdown" in step for step in toy.steps(slow) if step.get("skipped"))
    (found,) = toy("compare", quick["path"], slow["path"], "--json").json["candidates"]
    first = found["explanation"][0]
    assert first["part"] == "backward"
    assert first["candidate_seconds"] >= 400 > first["baseline_seconds"]
    assert "s more a step" in toy("compare", quick["path"], slow["path"]).stdout
    assert re.search(
        r"breakdown .*backward 400[\d,.]* m?s \(\d+%\)", toy("show", slow["path"]).stdout
    )


def test_a_resumed_run_counts_only_its_own_steps(toy):
    flags = ("--steps", 2, "--checkpoint-every", 2, "--set", "env.OTHER=300")
    first = toy.run("-f", "marked", *SMALL, *flags)
    assert first["summary"]["breakdown"]["other"] >= 300
    resumed = toy.run("--resume", first["run_id"], "--steps", 5, "--set", "env.OTHER=0")
    own = [step["breakdown"]["other"] for step in toy.steps(resumed)[3:]]
    assert resumed["summary"]["breakdown"]["other"] == pytest.approx(fmean(own))
    assert adds_up(resumed)


def test_a_framework_with_no_marks_has_no_breakdown_and_no_profile(toy):
    runs = toy("run", "-f", "bigram", "-f", "marked", *SMALL, "--steps", 5, "--json").documents
    assert ["breakdown" in result["summary"] for result in runs] == [False, True]
    (found,) = toy("compare", *(result["path"] for result in runs), "--json").json["candidates"]
    assert "speed_ratio" in found
    assert "explanation" not in found
    assert "does not support profiling" in toy("run", "-f", "bigram", "--profile", code=2).stderr
