"""Comparisons for a person to read: on a terminal, or in a pull request."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table

from bench_specs import Result
from corecli.analysis.compare import BROKEN, DATA_LEFT_OUT, Comparison
from corecli.analysis.differences import Difference
from corecli.display.explanation import explanation_lines
from corecli.display.ranking import label
from corecli.display.verdict import (
    TENSOR_HEADERS,
    describe_correction,
    explain,
    format_ratio,
    limits_of_verdict,
    tensor_cells,
    verdict_words,
)
from corecli.same_work.tensors import TensorDifference
from corecli.util.output import format_bytes, markdown_text, one_line, table

Candidates = Sequence[tuple[Result, Comparison]]
Rows = Iterator[tuple[str, str]]


def print_comparisons(baseline: Result, candidates: Candidates, console: Console) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row("baseline", _heading(baseline, candidates))
    for result, found in candidates:
        grid.add_row()
        grid.add_row("candidate", _heading(result, [(result, found)]))
        for name, text in (*_ratios(found), *_why(found, baseline, result), *_details(found)):
            failed = {"same work": found.same_work == "mismatch", "gate": found.gate != "pass"}
            grid.add_row(name, text, style="red" if failed.get(name) else None)
    console.print(grid, soft_wrap=False)
    for result, found in candidates:
        if found.tensors:
            console.print(f"\nThe first step of {result.run_id}; sizes are root mean squares.")
            listing = table(*TENSOR_HEADERS)
            for column in listing.columns:
                column.no_wrap = column.header != "tensor"
                column.overflow = "fold"
            for row in found.tensors:
                listing.add_row(*tensor_cells(row), style="red" if row.differs else None)
            console.print(listing, soft_wrap=False)


def markdown(baseline: Result, candidates: Candidates) -> str:
    headers = ["run", "tokens/s per device", "ratio (95%)", "peak memory", "same work", "gate"]
    own_speed = _speed(baseline) + _over_all_steps(candidates)
    rows = [[_name(baseline), own_speed, "baseline", _memory(baseline), "", ""]]
    notes = []
    for result, found in candidates:
        growth = f" ({found.memory_ratio - 1:+.1%})" if found.memory_ratio else ""
        speed = "" if found.same_work == "mismatch" else _speed(result)
        if found.compared_speeds:
            speed = _compared_speeds(found)
        memory = _memory(result) + growth
        rows.append(
            [_name(result), speed, _ratio(found), memory, verdict_words(found), found.gate or ""]
        )
        notes += ["", f"**{markdown_text(result.run_id)}**", ""]
        if why := explanation_lines(found, baseline, result):
            notes.append("- why: " + markdown_text(" ".join(why)))
        for name, text in _details(found):
            notes.append(f"- {name}: " + markdown_text("; ".join(text.splitlines())))
        if found.tensors:
            notes += ["", *_tensor_table(found.tensors)]
    columns = len(headers) if any(found.gate for _, found in candidates) else len(headers) - 1
    rule = ["---", "--:", "---", "--:", "---", "---"]
    lines = [headers, rule, *([markdown_text(cell) for cell in row] for row in rows)]
    return "\n".join([*(f"| {' | '.join(line[:columns])} |" for line in lines), *notes]) + "\n"


def _tensor_table(rows: Sequence[TensorDifference]) -> list[str]:
    headers = [header.lstrip(">") for header in TENSOR_HEADERS]
    rule = ["--:" if header.startswith(">") else "---" for header in TENSOR_HEADERS]
    cells = ([markdown_text(cell) for cell in tensor_cells(row)] for row in rows)
    return [f"| {' | '.join(line)} |" for line in (headers, rule, *cells)]


def _name(result: Result) -> str:
    status = "" if result.status == "ok" else f", {result.status}"
    return f"{result.run_id} ({label(result)}{status})"


def _heading(result: Result, candidates: Candidates) -> str:
    speed = _speed(result)
    speed = speed and f"{speed} tokens/s per device{_over_all_steps(candidates)}"
    memory = _memory(result)
    figures = (speed, memory and f"peak memory {memory}")
    return f"{_name(result)}\n{', '.join(filter(None, figures))}".strip()


def _over_all_steps(candidates: Candidates) -> str:
    """Marks a speed which is not the one in a ratio."""
    differing = [found for _, found in candidates if found.compared_speeds]
    if any(DATA_LEFT_OUT in found.warnings for found in differing):
        return " as it ran"
    return " over all its steps" if differing else ""


def _compared_speeds(found: Comparison) -> str:
    assert found.compared_speeds is not None
    ours, theirs = found.compared_speeds
    without_data = ", without the wait for data" if DATA_LEFT_OUT in found.warnings else ""
    return f"{theirs:,.0f} against {ours:,.0f} over the steps in common{without_data}"


def _speed(result: Result) -> str:
    speed = result.summary.tokens_per_second_per_device
    return f"{speed:,.0f}" if speed and result.status not in BROKEN else ""


def _memory(result: Result) -> str:
    peak = result.summary.peak_memory_bytes
    return format_bytes(peak) if peak else ""


def _ratio(found: Comparison) -> str:
    if found.speed_ratio is None:
        return "not ranked"
    work = "different work" if found.same_work == "different" else None
    beside = (work, found.precision_difference, found.hardware_difference)
    return "; ".join([f"{format_ratio(found)} {found.speed}", *filter(None, beside)])


def _ratios(found: Comparison) -> Rows:
    yield "speed ratio", _ratio(found)
    if found.compared_speeds:
        yield "", f"in tokens/s per device, {_compared_speeds(found)}"
    if found.total_speed_ratio and found.total_speed_ratio != found.speed_ratio:
        yield "", f"that is per device; over all devices, {found.total_speed_ratio:.2f}"
    if found.memory_ratio:
        yield "memory", f"{found.memory_ratio - 1:+.1%}"


def _why(found: Comparison, baseline: Result, candidate: Result) -> Rows:
    if lines := explanation_lines(found, baseline, candidate):
        yield "why", "\n".join(lines)


def _details(found: Comparison) -> Rows:
    yield "same work", explain(found)
    if limits := limits_of_verdict(found):
        yield "caveat", limits
    for correction in found.corrections or ():
        yield "corrected", describe_correction(correction)
    if found.pairing:
        count = found.paired_repeats
        repeats = f", in {count} repeat{'s' * (count > 1)}" if count else ""
        yield "measured", f"in turns, {found.pairing} by {found.pairing}{repeats}"
    if found.setting_differences:
        yield "settings", _listed(found.setting_differences)
    if found.environment_differences:
        yield "environment", _listed(found.environment_differences)
    for warning in found.warnings:
        yield "warning", warning
    if found.gate:
        reasons = " ".join(found.gate_reasons or ())
        yield "gate", f"{found.gate}: {reasons}" if reasons else found.gate


def _listed(differences: Sequence[Difference]) -> str:
    def shown(value: object) -> str:
        return "not set" if value is None else one_line(str(value)) or "empty"

    return "\n".join(
        f"{d.key}: {shown(d.baseline)} in the baseline, {shown(d.candidate)} in the candidate"
        for d in differences
    )
