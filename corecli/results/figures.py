"""Everything in a result that follows from its steps."""

from collections.abc import Sequence
from pathlib import Path

from bench_specs import Result, Step
from bench_specs.result import SkippedSteps
from corecli.analysis.summary import summarize
from corecli.metrics.sampler import metrics_files, summarize_metrics
from corecli.plugins.manager import get_plugins
from corecli.results.store import own_checkpoints


def fill_figures(result: Result, steps: Sequence[Step], folder: Path) -> None:
    result.skipped = _skipped(steps, result.workload["global_batch"]) or None
    result.checkpoints = list(own_checkpoints(folder)) or None
    nodes = [summarize_metrics(file, steps) for file in metrics_files(folder)]
    result.metrics = {name: each for series in nodes for name, each in series.items()} or None
    summarize(result, steps, get_plugins().devices.get(result.workload["device"]))


def _skipped(steps: Sequence[Step], global_batch: int) -> list[SkippedSteps]:
    spans: list[SkippedSteps] = []
    for step in steps:
        if not step.skipped or (step.repeat or 1) > 1:
            continue
        number, reason = step.step, step.skip_reason or ""
        follows = spans and spans[-1].last_step == number - 1 and spans[-1].reason == reason
        first = spans.pop().first_step if follows else number
        spans.append(
            SkippedSteps(
                first_step=first,
                last_step=number,
                first_sample=(first - 1) * global_batch,
                last_sample=number * global_batch - 1,
                reason=reason,
            )
        )
    return spans
