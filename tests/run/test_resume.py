from pathlib import Path

import pytest

FLAGS = ("-f", "bigram", "--seq-len", 16, "--steps", 12, "--set", "optimizer.schedule=linear")
TOTALS = ("trained_steps", "skipped_steps", "consumed_samples", "trained_tokens", "final_loss")


@pytest.fixture(scope="module")
def saved(bench_in, plugin_path, tmp_path_factory):
    bench = bench_in(tmp_path_factory.mktemp("resume"))
    bench.use(plugin_path("bigram", "tests.support.bigram"))
    return bench, bench.run(*FLAGS, "--skip", "3-5,9", "--checkpoint-every", 2)


def curve(bench, result):
    return [(step["step"], step.get("loss"), step.get("lr")) for step in bench.steps(result)]


def contents(result):
    return {file: file.read_bytes() for file in Path(result["path"]).rglob("*") if file.is_file()}


@pytest.mark.parametrize("step", [4, 6], ids=["inside an interval", "between two"])
def test_a_resumed_run_holds_the_whole_curve_and_times_its_own_steps(saved, step):
    bench, whole = saved
    before = contents(whole)
    resumed = bench.run("--resume", whole["run_id"], "--from-step", step)
    assert curve(bench, resumed) == curve(bench, whole)
    assert [resumed["summary"][key] for key in TOTALS] == [whole["summary"][key] for key in TOTALS]
    assert (resumed["work_id"], resumed["skipped"]) == (whole["work_id"], whole["skipped"])
    own = [s for s in bench.steps(resumed)[step:] if "seconds" in s][3:]
    speed = 128 * len(own) / sum(s["seconds"] for s in own)
    assert resumed["summary"]["tokens_per_second"] == pytest.approx(speed)
    assert contents(whole) == before


def test_a_resume_may_change_the_future(saved):
    bench, first = saved
    longer = ("--steps", 14, "--set", "optimizer.decay_steps=12")
    resumed = bench.run("--resume", first["run_id"], "--from-step", 6, "--skip", "7-8", *longer)
    afresh = bench.run(*FLAGS, "--skip", "3-5,7-8", *longer)
    assert curve(bench, resumed) == curve(bench, afresh)
    assert resumed["work_id"] == afresh["work_id"]
    assert any("no longer holds 9" in warning for warning in resumed["warnings"])
    again = bench.run("--resume", resumed["run_id"], "--from-step", 2)
    assert curve(bench, again) == curve(bench, afresh)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--from-step 6 --seed 1", "changing seed from 0 to 1"),
        ("--from-step 6 --global-batch 4", "changing global_batch from 8 to 4"),
        ("--from-step 6 --set optimizer.lr=0.1", "changing optimizer.lr"),
        ("--from-step 6 --steps 20", "--set optimizer.decay_steps=12"),
        ("--from-step 6 --skip 2", "skip holds step 2"),
        ("--from-step 6 --dp 2", "with dp 2"),
        (
            "--from-step 6 --set bigram.fault=nan",
            "bigram.fault nan: its checkpoint was saved with it",
        ),
        ("--from-step 6 -f twin", "it ran on bigram"),
        ("--from-step 5", "has checkpoints after steps 2, 4, 6"),
        ("", "leaves nothing to train"),
    ],
)
def test_a_resume_that_would_change_the_past_is_refused(saved, flags, message):
    bench, whole = saved
    assert message in bench("run", "--resume", whole["run_id"], *flags.split(), code=2).stderr
