import math

import pytest

from bench_specs import InputError
from bench_specs.audit import CHECKS
from corecli.analysis.compare import compare
from corecli.analysis.gate import Gate, make_gate
from corecli.analysis.speed_ratio import ONE_PROCESS
from corecli.display.verdict import format_ratio
from corecli.plugins.python_path import _unused_folder_warning
from tests.support.results import CPU, WOBBLE, gpu, write_run

pytestmark = pytest.mark.slow

SLOWDOWN = Gate(max_slowdown=0.05)
MEMORY = Gate(max_memory_growth=0.05)
WAIVED = Gate(max_slowdown=0.05, any_work=True, any_hardware=True)
OTHER_WORK = {"workload": {"seq_len": 250}}
H100 = {"environment": gpu("NVIDIA H100 PCIe")}


def cpu(**fields):
    return {"environment": CPU.model_copy(update=fields)}


def judged(folder, gate, candidate, baseline=None):
    first, second = write_run(folder, **(baseline or {})), write_run(folder, **candidate)
    found = compare(first, second)
    if gate:
        gate.judge(found, first.result, second.result)
    return found


GATES = {
    "no change": (SLOWDOWN, {}, "pass", None),
    "faster": (SLOWDOWN, {"seconds": 0.5}, "pass", None),
    "slower within the limit": (SLOWDOWN, {"seconds": 1.03}, "pass", None),
    "slower beyond it": (SLOWDOWN, {"seconds": 1.1}, "fail", "below the 0.950"),
    "just within, but not shown": (SLOWDOWN, {"seconds": 1.05}, "undecided", "raise --repeat"),
    "just beyond, but not shown": (SLOWDOWN, {"seconds": 1.055}, "undecided", "raise --repeat"),
    "noise": (SLOWDOWN, {"repeats": (0.8, 1.2, 1.0)}, "undecided", "raise --repeat"),
    "no interval": (SLOWDOWN, {"repeats": (1,), "steps": 6}, "undecided", "Raise --steps"),
    "twice the devices, no faster": (SLOWDOWN, {"workload": {"dp": 2}}, "fail", "below"),
    "mismatch": (WAIVED, {"bias": 0.1, "seconds": 0.5}, "fail", "at step 3"),
    "failed": (WAIVED, {"status": "failed"}, "fail", "failed"),
    "diverged": (MEMORY, {"status": "diverged"}, "fail", "diverged"),
    "interrupted": (WAIVED, {"status": "interrupted"}, "undecided", "whole run"),
    "other work": (SLOWDOWN, OTHER_WORK, "undecided", "--any-work"),
    "too few steps to verify": (SLOWDOWN, {"steps": 4}, "undecided", "needs 5 steps"),
    "unknown work": (SLOWDOWN, {"work_id": None}, "undecided", "--any-work"),
    "other hardware": (SLOWDOWN, H100, "undecided", "--any-hardware"),
    "fewer cores": (SLOWDOWN, cpu(cores=4), "undecided", "(4 cores) against"),
    "unknown hardware": (SLOWDOWN, cpu(cpu=None, hostname=None), "undecided", "not known"),
    "a like machine": (SLOWDOWN, cpu(hostname="two"), "pass", None),
    "both waived": (WAIVED, OTHER_WORK | H100, "pass", None),
    "one waived": (Gate(0.05, any_work=True), OTHER_WORK | H100, "undecided", "--any-hardware"),
    "waived and slower": (WAIVED, OTHER_WORK | H100 | {"seconds": 2}, "fail", "below"),
    "memory within": (MEMORY, {"memory": int(1.04 * 2**30), "seconds": 2}, "pass", None),
    "memory beyond": (MEMORY, {"memory": int(1.06 * 2**30)}, "fail", "grew by 6.00%"),
    "memory not asked about": (SLOWDOWN, {"memory": 2**31}, "pass", None),
    "memory unknown": (MEMORY, {"memory": None}, "undecided", "absent against resident"),
    "memory of another kind": (MEMORY, {"source": "allocator"}, "undecided", "allocator against"),
    "fail outweighs": (Gate(0.05, 0.05), {"seconds": 1.05, "memory": 2**31}, "fail", "grew"),
}


@pytest.mark.parametrize(
    ("baseline", "candidate", "unused", "outcome"),
    [
        ("/base", "/change", [], "pass"),
        ("/base", "/change", ["/change"], "undecided"),
        ("/base", "/change", ["/base"], "undecided"),
        ("", "/change", ["/change"], "undecided"),
        ("/base:/tools", "/change:/tools", ["/change"], "undecided"),
        ("/base:/tools", "/change:/tools", ["/tools"], "pass"),
        ("/base", "/change:/change/tools", ["/change/tools"], "pass"),
    ],
)
def test_a_checkout_that_was_not_imported_cannot_pass(
    tmp_path, baseline, candidate, unused, outcome
):
    def side(path):
        warnings = [_unused_folder_warning(each) for each in path.split(":") if each in unused]
        return {"workload": {"env": {"PYTHONPATH": path}}, "warnings": warnings}

    assert judged(tmp_path, SLOWDOWN, side(candidate), side(baseline)).gate == outcome


@pytest.mark.parametrize("name", GATES)
def test_gate(tmp_path, name):
    gate, candidate, outcome, reason = GATES[name]
    found = judged(tmp_path, gate, candidate)
    assert found.gate == outcome
    assert reason in found.gate_reasons[0] if reason else found.gate_reasons is None


def test_a_broken_baseline_fails_the_gate(tmp_path):
    found = judged(tmp_path, WAIVED, {}, baseline={"status": "failed"})
    assert (found.gate, found.speed_ratio) == ("fail", None)


@pytest.mark.parametrize(("text", "fraction"), [("5%", 0.05), (".5 %", 0.005), ("0", 0)])
def test_limits(text, fraction):
    assert make_gate(text, text, False, False) == Gate(fraction, fraction)


@pytest.mark.parametrize("text", ["5", "0.05", "-5%", "nan%", "inf%", "", "%", "5%%", "100%"])
def test_bad_limits(text):
    with pytest.raises(InputError, match="--max-slowdown"):
        make_gate(text, None, False, False)


def test_an_unpaired_interval_is_welchs_with_each_run_as_unsure_as_one_repeat(tmp_path):
    from scipy import stats

    theirs = (0.97, 1.0, 1.03)
    found = judged(tmp_path, None, {"repeats": theirs})
    samples = ([(time - 1) * len(run) ** 0.5 for time in run] for run in (WOBBLE, theirs))
    half = stats.ttest_ind(*samples, equal_var=False).confidence_interval().high
    low, high = found.speed_ratio_interval
    assert (low * high, high) == pytest.approx((1, math.exp(half)))
    assert found.speed == "inconclusive"
    assert found.warnings == []


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        ({"seconds": 0.8}, (1.25, 1.25, "faster", "1.25 (1.24–1.26)")),
        ({"seconds": 1.012}, (1 / 1.012, 1 / 1.012, "slower", "0.988 (0.978–0.998)")),
        ({"seconds": 4}, (0.25, 0.25, "slower", "0.250 (0.247–0.253)")),
        ({"seconds": 0.8, "workload": {"tp": 2}}, (0.625, 1.25, "slower", "0.62 (0.62–0.63)")),
        ({"seconds": 0.5, "repeats": (1,), "steps": 6}, (2, 2, "inconclusive", "2.00")),
        ({"seconds": 0.5, "bias": 0.1}, (None, None, None, "")),
    ],
)
def test_speed(tmp_path, candidate, expected):
    found = judged(tmp_path, None, candidate)
    seen = (found.speed_ratio, found.total_speed_ratio, found.speed, format_ratio(found))
    assert seen == pytest.approx(expected)


@pytest.mark.parametrize(
    ("candidate", "warning"),
    [({"repeats": (1,)}, ONE_PROCESS), ({"timing_basis": "log"}, "timing_basis log against step")],
)
def test_warnings(tmp_path, candidate, warning):
    (given,) = judged(tmp_path, None, candidate).warnings
    assert warning in given


def test_json_with_a_tagged_baseline(bench):
    write_run(bench.results, tags=["main"], seconds=9)
    baseline = write_run(bench.results, tags=["main"], environment=gpu("A", packages={"x": "1"}))
    environment = gpu("B", packages={"x": "2"}, variables={"NCCL_ALGO": "Ring"})
    workload = {"precision": "bf16"}
    write_run(bench.results, seconds=0.5, environment=environment, workload=workload, version="2")
    found = bench("compare", "latest:main", "latest", "--json").json
    assert found["baseline"]["run_id"] == baseline.result.run_id
    (candidate,) = found["candidates"]
    assert candidate["speed_ratio"] == candidate["total_speed_ratio"] == pytest.approx(2)
    assert candidate["speed_ratio_interval"] == pytest.approx([1.9795, 2.0207], abs=1e-4)
    assert (candidate["speed"], candidate["same_work"]) == ("faster", "verified")
    assert (candidate["checked_steps"], candidate["max_loss_difference"]) == (10, 0)
    assert candidate["precision_difference"] == "bf16 against fp32"
    assert candidate["hardware_difference"] == "B against A"
    assert candidate["environment_differences"] == [
        {"key": "device.model", "baseline": "A", "candidate": "B"},
        {"key": "packages.x", "baseline": "1", "candidate": "2"},
        {"key": "variables.NCCL_ALGO", "candidate": "Ring"},
    ]
    assert [d["key"] for d in candidate["setting_differences"]] == [
        "framework.version",
        "precision",
    ]
    assert "gate" not in candidate


@pytest.mark.parametrize(
    ("candidate", "flags", "code", "text"),
    [
        ({"seconds": 2}, (), 0, "0.50 (0.49–0.51) slower"),
        (OTHER_WORK | H100, (), 0, "different work; NVIDIA H100 PCIe against Xeon 8480"),
        ({"bias": 0.1}, (), 3, "not ranked"),
        ({"bias": 0.1}, ("--tolerance", "0.2"), 0, "(--tolerance 0.2)"),
        ({"status": "failed", "error": "rank 0 [died]"}, (), 1, "failed (rank 0 [died])"),
        ({"status": "failed"}, ("--max-slowdown", "5%"), 3, "fail: "),
        ({"seconds": 1.05}, ("--max-slowdown", "5%"), 3, "undecided: "),
        (OTHER_WORK | H100, ("--max-memory-growth=5%", "--any-work", "--any-hardware"), 0, "pass"),
        ({}, ("--any-work",), 2, "add --max-slowdown"),
        ({}, ("--json", "--markdown"), 2, "choose one"),
        ({}, ("nothing",), 2, "no run 'nothing'"),
    ],
)
def test_exit_codes(bench, candidate, flags, code, text):
    runs = write_run(bench.results), write_run(bench.results, **candidate)
    outcome = bench("compare", *(run.path for run in runs), *flags, code=code)
    assert text in (outcome.stderr if code == 2 else outcome.stdout)


def test_markdown_has_a_row_for_each_run_and_one_bad_run_fails_the_gate(bench):
    keys = ({}, {"swept": {"layout": "Et*7|t*5L"}}, {"seconds": 1.25, "memory": 2**31})
    first, second, third = (write_run(bench.results, **own).result.run_id for own in keys)
    flags = ("--markdown", "--max-slowdown", "5%")
    lines = bench("compare", first, second, third, *flags, code=3).stdout.splitlines()
    assert lines[2:5] == [
        f"| {first} (fsdp) | 1,000 | baseline | 1.00 GiB |  |  |",
        rf"| {second} (fsdp layout=Et\*7\|t\*5L) | 1,000 | 1.00 (0.99–1.01) inconclusive "
        "| 1.00 GiB (+0.0%) | verified (curves only) | pass |",
        f"| {third} (fsdp) | 800 | 0.80 (0.79–0.81) slower "
        "| 2.00 GiB (+100.0%) | verified (curves only) | fail |",
    ]
    assert lines[-1].startswith("- gate: fail: The speed ratio is 0.792 to 0.808")


def test_no_waiver_is_advised_for_a_run_that_crashed(tmp_path):
    found = judged(tmp_path, SLOWDOWN, {"status": "failed", "work_id": None})
    assert found.gate == "fail"
    assert "--any-work" not in str(found.gate_reasons)


@pytest.mark.parametrize(
    ("baseline", "candidate", "gate"),
    [
        ("passed", "unchecked", "undecided"),
        ("passed", "passed", "pass"),
        ("unchecked", "unchecked", "pass"),
    ],
)
def test_a_change_that_blinds_the_audit_does_not_pass(tmp_path, baseline, candidate, gate):
    def audited(status):
        checks = {name: {"status": status} for name in CHECKS}
        return {"audit": {"status": status, "checks": checks}}

    found = judged(tmp_path, SLOWDOWN, audited(candidate), audited(baseline))
    assert found.gate == gate
    assert ("could check nothing" in str(found.gate_reasons)) == (gate == "undecided")
