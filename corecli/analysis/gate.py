"""The regression gate. It passes only on evidence: what cannot be shown is `undecided`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from bench_specs import InputError, Result
from corecli.analysis.compare import BROKEN, Comparison
from corecli.analysis.differences import hardware
from corecli.analysis.speed_ratio import (
    BEYOND_MORE_REPEATS,
    NO_INTERVAL,
    TOO_FEW_REPEATS,
    takes_run_flags,
)
from corecli.plugins.python_path import folders_of
from corecli.same_work.watched import new_failures

SIDES = ("baseline", "candidate")

Findings = Iterator[tuple[Literal["fail", "undecided"], str]]


@dataclass(frozen=True)
class Gate:
    """Limits are fractions of the baseline."""

    max_slowdown: float | None = None
    max_memory_growth: float | None = None
    any_work: bool = False
    any_hardware: bool = False

    def judge(self, found: Comparison, baseline: Result, candidate: Result) -> None:
        """Fill `found.gate` and its reasons, those that fail it first."""
        findings = list(_statuses(found, baseline, candidate))
        # Of a run that crashed, it is no news that its work cannot be verified.
        if found.same_work == "mismatch" or {baseline.status, candidate.status}.isdisjoint(BROKEN):
            findings += self._work(found)
        if doubts := list(self._doubts(baseline, candidate)):
            findings = doubts
        elif not any(outcome == "fail" for outcome, _ in findings):
            findings += self._hardware(found, baseline, candidate)
            if unmeasured := list(_unmeasured_checkouts(baseline, candidate)):
                findings += unmeasured
            else:
                findings += self._speed(found, baseline, candidate)
                findings += self._memory(found, baseline, candidate)
        findings.sort(key=lambda finding: finding[0] != "fail")
        found.gate = findings[0][0] if findings else "pass"
        found.gate_reasons = list(dict.fromkeys(reason for _, reason in findings)) or None

    def needs_more_repeats(self, found: Comparison, baseline: Result, candidate: Result) -> bool:
        """Whether noise in the speed is all that leaves a judged comparison undecided."""
        obstacles = [
            *_statuses(found, baseline, candidate),
            *self._doubts(baseline, candidate),
            *self._work(found),
            *self._hardware(found, baseline, candidate),
            *_unmeasured_checkouts(baseline, candidate),
            *self._memory(found, baseline, candidate),
            *(text for text in found.warnings if text in BEYOND_MORE_REPEATS),
        ]
        return found.gate == "undecided" and found.speed_ratio is not None and not obstacles

    def _doubts(self, baseline: Result, candidate: Result) -> Findings:
        """Where a side was not what it should be, nothing that it shows is the change's doing."""
        codes = ["foreign_code", "lacks_untracked_file"]
        if not self.any_work:
            codes.append("repeats_differ")
        for result in (baseline, candidate):
            for code in codes:
                yield from (("undecided", text) for text in result.warnings_with(code))

    def _work(self, found: Comparison) -> Findings:
        if found.same_work == "mismatch":
            yield "fail", f"The work mismatches: {found.reason}."
        elif found.same_work != "verified" and not self.any_work:
            remedy = "Run the baseline's workload again, or waive this with --any-work."
            if found.same_work == "unverified":
                remedy = "Remedy that, or waive it with --any-work."
            yield "undecided", f"The work is {found.same_work}: {found.reason}. {remedy}"

    def _hardware(self, found: Comparison, baseline: Result, candidate: Result) -> Findings:
        if self.any_hardware:
            return
        remedy = "Measure both on the same hardware, or waive this with --any-hardware."
        if found.hardware_difference:
            yield "undecided", f"The hardware differs: {found.hardware_difference}. {remedy}"
        for result in (baseline, candidate):
            if hardware(result) is None:
                yield "undecided", f"The hardware of {result.run_id} is not known. {remedy}"

    def _speed(self, found: Comparison, baseline: Result, candidate: Result) -> Findings:
        if self.max_slowdown is None:
            return
        has_flags = takes_run_flags(baseline, candidate)
        if obstacles := [text for text in found.warnings if text in BEYOND_MORE_REPEATS]:
            yield "undecided", obstacles[0]
        elif found.speed_ratio is None:
            remedy = "raise --steps above" if has_flags else "it needs timed steps after its"
            yield "undecided", f"A run has no speed; {remedy} --warmup-steps."
        elif TOO_FEW_REPEATS in found.warnings:
            yield "undecided", TOO_FEW_REPEATS
        elif found.speed_ratio_interval is None:
            remedy = "Raise --steps or --repeat." if has_flags else "Train for more steps."
            yield "undecided", f"{NO_INTERVAL} {remedy}"
        else:
            low, high = found.speed_ratio_interval
            floor = 1 - self.max_slowdown
            shown = f"The speed ratio is {low:.3f} to {high:.3f}"
            limit = f"the {floor:.3f} that --max-slowdown {_percent(self.max_slowdown)} allows"
            if high < floor:
                yield "fail", f"{shown}, below {limit}."
            elif low < floor:
                remedy = _remedy(found, candidate) if has_flags else ""
                yield "undecided", f"{shown}, on both sides of {limit}{remedy}."

    def _memory(self, found: Comparison, baseline: Result, candidate: Result) -> Findings:
        if self.max_memory_growth is None:
            return
        if found.memory_ratio is None:
            ours, theirs = (r.summary.memory_source or "absent" for r in (baseline, candidate))
            cause = f"Peak memory cannot be compared ({theirs} against {ours})"
            yield "undecided", f"{cause}; run both to the end on the same kind of device."
        elif found.memory_ratio > 1 + self.max_memory_growth:
            limit = f"--max-memory-growth {_percent(self.max_memory_growth)}"
            yield "fail", f"Peak memory grew by {found.memory_ratio - 1:.2%}, more than {limit}."


def _remedy(found: Comparison, candidate: Result) -> str:
    if found.pairing and candidate.pairing and candidate.pairing.sequential:
        return ""  # `bench gate` adds how long deciding would take.
    if found.paired:
        return "; raise --repeat to narrow it"
    return "; raise --repeat to narrow it, or measure both runs together with `bench gate`"


def make_gate(
    max_slowdown: str | None, max_memory_growth: str | None, any_work: bool, any_hardware: bool
) -> Gate | None:
    """The gate that the flags ask for, if any."""
    if max_slowdown is None and max_memory_growth is None:
        if any_work or any_hardware:
            raise InputError(
                f"--any-{'work' if any_work else 'hardware'} waives a condition of the gate; "
                "add --max-slowdown or --max-memory-growth."
            )
        return None
    slowdown = _fraction("--max-slowdown", max_slowdown)
    if slowdown is not None and slowdown >= 1:
        raise InputError(f"--max-slowdown {max_slowdown} could never fail; use less than 100%.")
    growth = _fraction("--max-memory-growth", max_memory_growth)
    return Gate(slowdown, growth, any_work, any_hardware)


def _fraction(flag: str, text: str | None) -> float | None:
    """The sign is required, since a bare 0.5 could mean a half or half a percent."""
    if text is None:
        return None
    if not re.fullmatch(r"(\d{1,9}(\.\d*)?|\.\d+) ?%|0", text.strip(), re.ASCII):
        raise InputError(f"{flag} takes a percentage of 0 or more, such as 5%, not {text!r}.")
    return float(text.strip().rstrip("%")) / 100


def _percent(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def _unmeasured_checkouts(baseline: Result, candidate: Result) -> Findings:
    """A side that imported nothing from the folders which set it apart ran some other code."""
    for side, result, other in zip(
        SIDES, (baseline, candidate), (candidate, baseline), strict=True
    ):
        own = [folder for folder in _python_path(result) if folder not in _python_path(other)]
        unused = " ".join(result.warnings_with("unused_python_path"))
        if own and all(f" {folder}, " in unused for folder in own):
            cause = f"The {side} imported nothing from {' or '.join(own)}"
            yield "undecided", f"{cause}; set its env.PYTHONPATH to the package's parent folder."


def _python_path(result: Result) -> list[str]:
    return folders_of(result.known.env.get("PYTHONPATH", ""))


def _was_audited(result: Result) -> bool:
    return result.audit is not None and result.audit.status != "unchecked"


def _statuses(found: Comparison, baseline: Result, candidate: Result) -> Findings:
    for side, result in zip(SIDES, (baseline, candidate), strict=True):
        name = f"The {side} {result.run_id}"
        if result.status in BROKEN:
            yield "fail", f"{name} {result.status}."
        elif result.status != "ok":
            yield "undecided", f"{name} is {result.status}; the gate needs a whole run."
    for name, check in new_failures(baseline, candidate).items():
        yield "fail", f"The candidate fails its audit's check {name}: {check.reason}."
    if _was_audited(baseline) and candidate.audit and not _was_audited(candidate):
        yield "undecided", "The candidate's audit could check nothing, and the baseline's could."
    for text in found.lost_steps or ():
        yield "undecided", f"{text} The gate needs a whole run."
