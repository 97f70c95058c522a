"""The same-work check can fail: each planted bug is found and placed, and no honest run is."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest

from tests.device import DEVICE
from tests.support.planted import plugin
from tests.support.planted.bugs import bugs_of, misplaced

WORKLOAD = Path(plugin.__file__).with_name("workload.toml")
TRAITS = {"gpt2": ("gpt2", "tied"), "llama": ("llama",)}
EXPERTS = ("model.experts.count=64", "model.experts.active=8", "model.experts.ffn=16", "steps=5")
REORDERED = ("micro_batch=8", "planted.attention=plain", "planted.adam=plain")
BF16 = "precision=bf16"
HONEST = {
    "micro_batch": ("micro_batch=1",),
    "attention": ("planted.attention=plain",),
    "threads": ("threads=2",),
    "no_warmup": ("warmup_steps=0",),
    "bf16": (BF16,),
    "reordered": REORDERED,
}
CURVES = ["loss", "grad_norm", "param_norm"]
STAGES = ["weights", "forward", "gradient", "update"]


def rows(names_of):
    return [(family, name) for family, traits in TRAITS.items() for name in names_of(traits)]


@pytest.fixture(scope="module")
def planted(bench_in, plugin_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    return bench_in(folder).use(plugin_path("planted", plugin.__name__))


@pytest.fixture(scope="module")
def run(planted):
    """`run(family, *settings)` is that run's result. It exits 3 if its update check fails."""

    @cache
    def train(family, *settings):
        flags = ["-f", "planted", "--model", f"{family}-tiny", "--device", DEVICE, "--json"]
        outcome = planted("run", WORKLOAD, *flags, *(f"--set={s}" for s in settings), code=None)
        failed = outcome.json.get("update_check", {}).get("status") == "failed"
        assert (outcome.code, outcome.json["status"]) == (3 if failed else 0, "ok"), outcome.stderr
        assert ("the update check failed" in outcome.stderr) == failed
        return outcome.json

    return train


@pytest.fixture(scope="module")
def compare(planted):
    def verdict(baseline, candidate, code, *flags):
        paths = baseline["path"], candidate["path"]
        return planted("compare", *paths, "--json", *flags, code=code).json["candidates"][0]

    return verdict


@pytest.mark.slow
@pytest.mark.full(but=["gpt2-erf_gelu", "gpt2-summed_in_bf16"])
@pytest.mark.parametrize(("family", "bug"), rows(lambda traits: bugs_of(*traits, "fp32")))
def test_a_bug_is_a_mismatch(run, compare, family, bug):
    result = run(family, f"planted.bug={bug}")
    verdict = compare(run(family), result, 3)
    assert not misplaced(bug, family, result, verdict), verdict["reason"]
    assert "speed_ratio" not in verdict


@pytest.mark.slow
@pytest.mark.full(but=["gpt2-adam_eps", "gpt2-norm_halved", "gpt2-tied_norm_twice"])
@pytest.mark.parametrize(
    ("family", "bug"), rows(lambda traits: [bug for bug in bugs_of(*traits) if bug != "erf_gelu"])
)
def test_a_bug_is_placed_in_bf16(run, compare, family, bug):
    result = run(family, BF16, f"planted.bug={bug}")
    verdict = compare(run(family), result, 3)
    assert not misplaced(bug, family, result, verdict), verdict["reason"]


@pytest.mark.slow
@pytest.mark.full(but=["gpt2-reordered", "gpt2-bf16"])
@pytest.mark.parametrize(("family", "variation"), rows(lambda _: HONEST))
def test_an_honest_variation_is_verified(run, compare, family, variation):
    verdict = compare(run(family), run(family, *HONEST[variation]), 0)
    assert verdict["same_work"] == "verified"
    assert verdict["checked_steps"] == (10 if variation == "bf16" else 20)
    assert verdict["signals"] == CURVES + STAGES
    # A gradient is read before its clipping only in the warm-up.
    assert verdict.get("unchecked") == (["clip"] if variation == "no_warmup" else None)


@pytest.mark.slow
def test_the_sentence_and_the_list_name_the_tensor(planted, run, compare):
    baseline = run("gpt2")
    halved = run("gpt2", BF16, "planted.bug=norm_halved")
    verdict = compare(baseline, halved, 3, "--verbose")
    assert "transformer.h.2.ln_2.weight's gradient is half the baseline's" in verdict["reason"]
    assert verdict["reason"].endswith("is it summed over tp?")
    (row,) = (row for row in verdict["tensors"] if row["differs"])
    assert (row["stage"], row["tensor"]) == ("gradient", "transformer.h.2.ln_2.weight")
    assert row["candidate"] / row["baseline"] == pytest.approx(0.5, abs=0.01)
    # Four layers of 12 tensors, two embeddings and the final norm; twice; and four outputs.
    assert len(verdict["tensors"]) == 2 * (4 * 12 + 4) + 4
    for flags in (["--verbose"], ["--verbose", "--markdown"]):
        text = planted("compare", baseline["path"], halved["path"], *flags, code=3).stdout
        assert text.count("differs") == 1
    assert "tensors" not in compare(baseline, halved, 3)


@pytest.mark.slow
def test_a_run_that_failed_its_update_check_is_shown_and_not_ranked(planted, run, compare):
    wrong = run("gpt2", BF16, "planted.bug=adam_eps")
    assert compare(wrong, run("gpt2"), 3)["reason"].startswith("at step 1, the baseline failed")
    assert "it fits an eps of 1e-06, not 1e-08" in planted("show", wrong["path"]).stdout
    (line,) = (line for line in planted("list").stdout.splitlines() if wrong["run_id"] in line)
    assert "update check failed" in line
    page = planted.folder / "page.html"
    planted("report", run("gpt2")["path"], wrong["path"], "--output", page, code=None)
    assert "it failed its update check" in page.read_text()


@pytest.mark.slow
def test_a_trainer_without_samples_is_judged_by_its_curves(planted, run, compare):
    older = run("gpt2", "planted.shows=nothing")
    assert "update_check" not in older
    verdict = compare(older, run("gpt2"), 0)
    assert (verdict["same_work"], verdict["signals"]) == ("verified", CURVES)
    assert verdict["unchecked"] == STAGES
    assert "did not both record" in planted("compare", older["path"], run("gpt2")["path"]).stdout


@pytest.mark.full
def test_between_steps_alone_the_moments_tell_the_gradient(run, compare):
    blind = "planted.shows=state"
    verdict = compare(run("gpt2"), run("gpt2", blind), 0)
    assert verdict["unchecked"] == ["forward", "clip"]
    for bug in ("norm_halved", "adam_beta2"):
        result = run("gpt2", blind, f"planted.bug={bug}")
        assert not misplaced(bug, "gpt2", result, compare(run("gpt2"), result, 3))
    unclipped = compare(run("gpt2"), run("gpt2", blind, "planted.bug=no_clipping"), 3)
    assert "is the gradient clipped" in unclipped["reason"]


@pytest.mark.full
def test_a_late_fault_is_found_with_samples_and_doubted_without(run, compare):
    late = ("steps=60", "planted.bug=optimizer_stops", "planted.stop_step=26", BF16)
    assert run("gpt2", *late)["update_check"]["step"] == 30
    verdict = compare(run("gpt2", "steps=60"), run("gpt2", *late, "planted.shows=nothing"), 0)
    assert verdict["same_work"] == "unverified"
    assert 26 < verdict["parting_step"] < 56


@pytest.mark.full
def test_a_resumed_run_is_checked_and_inherits_its_first_step(planted, run, compare):
    whole = run("gpt2", "checkpoint_every=8")
    resumed = planted.run("--resume", whole["path"], "--from-step", 8)
    assert resumed["update_check"]["steps"] == [9, 10, 11, 14, 17, 20]
    assert compare(run("gpt2"), resumed, 0)["signals"] == CURVES + STAGES


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_routing_flips_are_no_mismatch_and_a_wrong_router_is(run, compare, precision):
    settings = ("qwen3-moe", *EXPERTS, f"precision={precision}")
    baseline = run(*settings, *REORDERED)
    honest = compare(baseline, run(*settings), 0)
    assert honest["same_work"] == "verified"
    assert precision == "fp32" or honest["routing_flip_step"] == 1
    for bug in ("router_normalization", "tokens_dropped"):
        result = run(*settings, f"planted.bug={bug}")
        verdict = compare(baseline, result, 3)
        # Seeded experts add so little to a layer's output that bf16 shows it only in the gradient.
        assert verdict.get("mismatch_layer") == 2 or ".layers.2." in verdict["mismatch_tensor"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "error", "verdict"),
    [(8, 2e-6, "unverified"), (8, 4e-6, "mismatch"), (5, 2e-6, "mismatch")],
)
def test_only_a_late_and_slight_excess_may_be_rounding(
    planted, run, tmp_path, step, error, verdict
):
    """fp32's limit on the parameter norm is 1e-6."""
    honest = run("gpt2")
    changed = shutil.copytree(honest["path"], tmp_path / "changed")
    steps = planted.steps(honest)
    steps[step - 1]["param_norm"] *= 1 + error
    (changed / "steps.jsonl").write_text("".join(json.dumps(each) + "\n" for each in steps))
    outcome = planted("compare", honest["path"], changed, "--json", code=None)
    assert outcome.json["candidates"][0]["same_work"] == verdict
