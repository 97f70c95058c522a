"""A candidate against a baseline: the same work? How much faster? See docs/reference/compare.md."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

from bench_specs import Result, Step
from bench_specs.breakdown import PartDifference
from corecli.analysis.common_steps import without_data
from corecli.analysis.differences import (
    Difference,
    environment_differences,
    hardware_difference,
    precision_difference,
    setting_differences,
)
from corecli.analysis.explanation import bearing_settings, explain_operators, explain_step
from corecli.analysis.pauses import pause_warning
from corecli.analysis.speed_ratio import shared_pairing, speed_ratio
from corecli.results.curve import Curve
from corecli.results.damage import lost_steps, refuse_contradiction
from corecli.results.store import StoredRun
from corecli.same_work.verdict import SameWork, same_work
from corecli.same_work.watched import script_among_frameworks, shared_failures

BROKEN = ("failed", "diverged")
DATA_LEFT_OUT = "The script's wait for data is left out, as it is of a framework's steps."


class Comparison(SameWork):
    """One candidate. Ratios are candidate over baseline; a mismatched or broken run has none."""

    speed_ratio: float | None = None
    """Of tokens per second per device; above 1 is faster."""
    total_speed_ratio: float | None = None
    speed_ratio_interval: tuple[float, float] | None = None
    """The 95% interval of `speed_ratio`."""
    speed: Literal["faster", "slower", "inconclusive"] | None = None
    compared_steps: int | None = None
    """For runs of one work: the measured steps that both have, over which the ratio is taken."""
    compared_speeds: tuple[float, float] | None = None
    """The baseline's and the candidate's tokens per second per device over those steps, where
    that is not their speed over all of their own, or where a script's wait for data is left out."""
    pauses: list[str] | None = None
    """The warnings that name a step which took so long that it moves the ratio."""
    paired: bool = False
    """Whether the two runs took turns with each other step by step."""
    pairing: Literal["step", "repeat"] | None = None
    """How they took turns, if they did."""
    paired_repeats: int | None = None
    explanation: list[PartDifference] | None = None
    """Both runs' seconds in each part of a step, the largest difference first."""
    operator_explanation: list[PartDifference] | None = None
    """The same by class of operator, where both runs were profiled."""
    explanation_settings: list[Difference] | None = None
    """The settings that differ and bear on the parts which hold most of the difference."""
    memory_ratio: float | None = None
    """Of peak memory, where both runs measured it in the same way."""
    precision_difference: str | None = None
    hardware_difference: str | None = None
    setting_differences: list[Difference] = []
    environment_differences: list[Difference] = []
    warnings: list[str] = []
    lost_steps: list[str] | None = None
    """The warnings that name steps which a run's `steps.jsonl` has lost, or holds twice."""
    gate: Literal["pass", "fail", "undecided"] | None = None
    gate_reasons: list[str] | None = None
    """Why it failed, and what would decide the rest."""
    seconds_to_decide: float | None = None
    """From an undecided `bench gate`: the time that a decision would take, in all."""


class LoadedRun(StoredRun):
    """Reads and checks its steps once, however many runs it is compared with."""

    @cached_property
    def _steps(self) -> list[Step]:
        return super().steps()

    def steps(self) -> list[Step]:
        return self._steps

    @cached_property
    def _curve(self) -> Curve:
        curve = super().curve()
        refuse_contradiction(self, curve)
        return curve

    def curve(self) -> Curve:
        return self._curve


def loaded(run: StoredRun) -> StoredRun:
    return LoadedRun(run.path, run.result) if type(run) is StoredRun else run


def compare(
    baseline: StoredRun, candidate: StoredRun, tolerance: float | None = None, verbose: bool = False
) -> Comparison:
    baseline, candidate = loaded(baseline), loaded(candidate)
    leaves_out_data = script_among_frameworks(baseline.result, candidate.result)
    if leaves_out_data:
        baseline, candidate = without_data(baseline), without_data(candidate)
    first, second = baseline.result, candidate.result
    lost = [text for run in (baseline, candidate) if (text := lost_steps(run.result, run.curve()))]
    found = Comparison(
        **dict(same_work(baseline, candidate, tolerance, verbose)),
        precision_difference=precision_difference(first, second),
        hardware_difference=hardware_difference(first, second),
        setting_differences=setting_differences(first, second),
        environment_differences=environment_differences(first, second),
        warnings=list(dict.fromkeys([*_warnings(first, second), *lost])),
        lost_steps=list(dict.fromkeys(lost)) or None,
    )
    if pairing := shared_pairing(first, second):
        found.pairing = pairing.by
        found.paired = pairing.by == "step"
    if found.same_work != "mismatch" and first.status not in BROKEN and second.status not in BROKEN:
        _speed(found, baseline, candidate)
        ours = first.summary.tokens_per_second_per_device
        if leaves_out_data and ours and found.speed_ratio and not found.compared_speeds:
            found.compared_speeds = (ours, ours * found.speed_ratio)
        _memory(found, first, second)
        _explain(found, baseline, candidate)
    return found


def headline(result: Result) -> dict[str, Any]:
    """What `--json` says of each run itself."""
    figures = {"tokens_per_second", "tokens_per_second_per_device", "peak_memory_bytes", "mfu"}
    names = {"run_id": result.run_id, "framework": result.framework.name, "status": result.status}
    return names | result.summary.model_dump(include=figures, exclude_none=True)


def _speed(found: Comparison, baseline: StoredRun, candidate: StoredRun) -> None:
    ratio = speed_ratio(baseline, candidate)
    found.speed_ratio = ratio.per_device
    found.total_speed_ratio = ratio.total
    found.speed_ratio_interval = ratio.bounds
    found.speed = ratio.verdict
    found.compared_steps = ratio.steps
    found.paired_repeats = ratio.repeats
    found.compared_speeds = ratio.speeds
    found.warnings += ratio.warnings
    if ratio.per_device:
        pauses = (pause_warning(run.curve(), run.result.run_id) for run in (baseline, candidate))
        found.pauses = list(dict.fromkeys(filter(None, pauses))) or None
        found.warnings += found.pauses or ()


def _explain(found: Comparison, baseline: StoredRun, candidate: StoredRun) -> None:
    found.operator_explanation = explain_operators(baseline.result, candidate.result)
    if found.speed_ratio and (parts := explain_step(baseline, candidate)):
        found.explanation = parts
        found.explanation_settings = bearing_settings(baseline.result, candidate.result, parts)


def _memory(found: Comparison, baseline: Result, candidate: Result) -> None:
    ours, theirs = baseline.summary, candidate.summary
    same_source = ours.memory_source == theirs.memory_source
    if same_source and ours.peak_memory_bytes and theirs.peak_memory_bytes:
        found.memory_ratio = theirs.peak_memory_bytes / ours.peak_memory_bytes


def _warnings(baseline: Result, candidate: Result) -> Iterator[str]:
    for result in (baseline, candidate):
        if result.status != "ok":
            cause = f" ({result.error})" if result.error else ""
            yield f"The status of {result.run_id} is {result.status}{cause}."
        elif not result.summary.tokens_per_second:
            yield f"{result.run_id} has no measured step, and so no speed."
        yield from result.warnings_with("unused_python_path")
    for name, check in shared_failures(baseline, candidate).items():
        yield f"Both runs fail their audit's check {name}: {check.reason}."
    if baseline.run_id == candidate.run_id:
        yield f"{baseline.run_id} is compared with itself."
    if script_among_frameworks(baseline, candidate):
        yield DATA_LEFT_OUT
    elif baseline.timing_basis != candidate.timing_basis:
        yield (
            f"The steps were timed differently (timing_basis {candidate.timing_basis} against "
            f"{baseline.timing_basis}), so the ratio holds more than the trainers' speed."
        )
