"""Watched scripts, and what else a run may say of itself, in a real browser."""

import pytest

from bench_specs import Breakdown, Step
from bench_specs.audit import CHECKS
from tests.report.reading import HOSTILE, PHONE, column
from tests.support.results import write_run

pytestmark = pytest.mark.slow
LOST = (
    "micro-batches 1, 2, 3 of 4 never reached the optimizer; look for gradients that are cleared "
    "or overwritten between micro-batches"
)
FINDINGS = {
    "labels": {"status": "allowed", "reason": "padding bears loss", "step": 1},
    "gradient": {"status": "failed", "reason": LOST, "step": 1, "tensor": "wte.weight"},
    "replicas": {"status": "unchecked", "reason": "there is one rank"},
    "update": {"status": "failed", "reason": HOSTILE, "step": 2},
}


def write_watched(results, command, findings=None, resumed_after=0, **keys):
    checks = {name: {"status": "passed"} for name in CHECKS} | (findings or {})
    audit = {"status": "failed" if findings else "passed", "checks": checks, "steps": [1, 2, 3]}
    parts = Breakdown(data=0.5, forward=0.2, backward=0.3)
    figures = {"loss": 3.0, "seconds": 1.0, "tokens": 1000, "breakdown": parts}
    steps = [Step(step=n, update=resumed_after + n, **figures) for n in range(1, 11)]
    watched = {"timing_basis": "watch", "audit": audit, "watch": {"command": command}}
    run = write_run(results, steps, name="watch", **watched, **keys)
    run.result.summary.breakdown = parts
    (run.path / "result.json").write_text(run.result.to_json())


def audits(results):
    """The filter for devices chooses among them."""
    write_run(results, name="a", work_id="w1-raced")
    write_run(results, name="b", seconds=2, work_id="w1-raced")
    write_watched(results, "torchrun split.py", FINDINGS, work_id=None, workload={"dp": 4})
    write_watched(results, "python good.py", resumed_after=13, work_id="w1-b", workload={"dp": 2})

    fp8_check = {"status": "failed", "step": 1, "layer": 1, "reason": "its scale is stale"}
    write_run(results, name="scaled", work_id="w1-fp8", fp8_check=fp8_check, workload={"dp": 8})
    correction = {"name": "clip", "framework": "Megatron", "reason": "it clips twice"}
    corrected = {"name": "mended", "corrections": [correction]}
    write_run(results, name="mended", framework=corrected, work_id="w1-raced", seconds=3)
    folder = "/home/someone/projects/language-models/experiments"
    write_watched(results, f"{folder}/.venv/bin/python {folder}/train.py", FINDINGS)


@pytest.fixture
def page(report):
    return report(audits)


def text(locator):
    return " ".join(locator.inner_text().split())


def test_each_finding_is_whole_on_the_first_screen(page, stored_page, visit):
    for shown in (page, visit(stored_page(audits), **PHONE)):
        assert shown.locator("h1").inner_text() == "The script failed 2 checks of its audit"
        findings = shown.locator("#headline .audit li").all()
        assert [text(each) for each in findings] == [
            f"failed gradient: at step 1, {LOST}",
            f"failed update: at step 2, {HOSTILE}",
            "allowed labels: at step 1, padding bears loss",
        ]
        last = findings[-1].bounding_box()
        assert last["y"] + last["height"] < shown.viewport_size["height"]
        assert (
            shown.evaluate("document.documentElement.scrollWidth") == shown.viewport_size["width"]
        )
    assert text(page.locator(".subject")).startswith("python train.py")
    lead = "5 of 9 checks passed on steps 1-3. Not checked: replicas."
    assert text(page.locator(".lead")).startswith(lead)
    assert LOST in text(page.locator("#headline li", has_text="split.py"))
    assert "a is fastest, 2.00× b" in text(page.locator("#headline"))
    assert page.locator("main img, main b").count() == 0


def test_every_check_is_one_click_away(page):
    page.locator("#headline").get_by_role("button", name="split.py").click()
    card = page.locator("#audits .card:focus")
    assert card.locator("code").all_inner_texts() == list(CHECKS)
    assert text(card.locator("[data-key=replicas]")) == "replicas unchecked there is one rank"
    assert "wte.weight" in text(card.locator("[data-key=gradient]"))


def test_a_script_is_not_taken_for_a_log_or_for_one_of_our_runs(page):
    page.get_by_label("Devices").select_option("4")
    assert page.locator(".group:visible h2").inner_text() == "Watched scripts"
    assert column(page, ".verdict") == ["audit failed"]
    page.locator(".opener:visible").click()
    command = page.locator("pre:visible").inner_text()
    assert command == "bench watch --allow labels --steps 10 -- torchrun split.py"

    page.get_by_label("Devices").select_option("2")
    assert page.locator("h1").inner_text() == "The script passed its audit"
    assert "the script's own data" in text(page.locator(".group:visible"))
    assert "resumed after step 13" in text(page.locator(".name:visible").last)
    assert page.locator("#breakdown [data-part=data]").inner_text() == "500 ms"


def test_a_correction_is_in_the_verdict_and_explained(page):
    row = page.locator("tr[data-run^=mended]")
    assert text(row.locator(".verdict")) == "verified (curves only), with 1 correction to Megatron"
    row.locator(".opener").click()
    assert "it clips twice" in text(page.locator(".more:visible"))


def test_a_failed_fp8_check_is_a_mismatch(page):
    page.get_by_label("Devices").select_option("8")
    assert page.locator("h1").inner_text().endswith("did not do the work that it was given")
    assert "failed its fp8 check: its scale is stale" in text(page.locator("#headline li"))
    assert "step 1, layer 1" in text(page.locator("#mismatches h3"))
    assert column(page, ".speed") == [""]


def test_the_newest_audit_comes_first(page):
    page.locator("#headline").get_by_role("button", name="split.py").click()
    newer, older = page.locator("#audits .card h3").all_inner_texts()
    assert "train.py" in newer
    assert "split.py" in older
