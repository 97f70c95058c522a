"""The one function that turns a run's steps into its summary."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bench_specs.device import Device
from bench_specs.model import ModelSpec
from bench_specs.result import Result, Step, StepTimes, Summary
from corecli.analysis.processes import by_repeat, wall_spans
from corecli.analysis.uncertainty import interval, speed_uncertainty
from corecli.models import counts

CONVENTION: counts.Convention = "causal"


def summarize(result: Result, steps: Sequence[Step], device: Device | None) -> None:
    """Fill `result.summary`, for a whole run or a part of one. What is unknown stays absent.

    A peak that the summary already holds, such as a measured one, is kept.
    """
    summary = Summary(
        devices=math.prod(result.workload.get(axis, 1) for axis in ("dp", "cp", "tp", "pp"))
    )
    summary.peak_tflops, summary.peak_source = _peak(result, device)
    measured = [step for step in steps if step.measured and step.seconds]
    summary.measured_steps = len(measured)
    _totals(summary, result, steps)
    if measured:
        _speeds(summary, result, steps, measured)
    _flops(summary, result, measured or steps)
    _memory(summary, result)
    _energy(summary, result)
    result.summary = summary


def perplexity(loss: float) -> float:
    """e to the loss, which a diverging run takes past the largest float."""
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def _totals(summary: Summary, result: Result, steps: Sequence[Step]) -> None:
    def telling(repeat: list[Step]) -> tuple[bool, int]:
        return any(not math.isfinite(step.loss or 0) for step in repeat), len(repeat)

    # Repeats do the same work, so one stands for all: one that diverged, else the longest.
    curve = max(by_repeat(steps), key=telling, default=[])
    trained = [step for step in curve if not step.skipped]
    summary.trained_steps = len(trained)
    summary.skipped_steps = len(curve) - len(trained)
    if batch := result.workload.get("global_batch"):
        summary.consumed_samples = len(curve) * batch
    if all(step.tokens is not None for step in trained):
        summary.trained_tokens = sum(step.tokens or 0 for step in trained)
    if losses := [step.loss for step in trained if step.loss is not None]:
        summary.final_loss, summary.final_perplexity = losses[-1], perplexity(losses[-1])
    if losses := [step.eval_loss for step in curve if step.eval_loss is not None]:
        summary.final_eval_loss = losses[-1]


def _speeds(
    summary: Summary, result: Result, steps: Sequence[Step], measured: Sequence[Step]
) -> None:
    times = [step.seconds or 0.0 for step in measured]
    seconds = math.fsum(times)
    summary.step_seconds = _step_times(times)
    batch, seq_len = result.workload.get("global_batch"), result.workload.get("seq_len")
    if batch:
        summary.samples_per_second = batch * len(measured) / seconds
    if any(step.tokens is None for step in measured):
        return
    tokens = sum(step.tokens or 0 for step in measured)
    summary.tokens_per_second = tokens / seconds
    summary.tokens_per_second_per_device = tokens / seconds / (summary.devices or 1)
    if uncertainty := speed_uncertainty(steps):
        summary.tokens_per_second_interval = interval(tokens / seconds, uncertainty)
    if spans := wall_spans(steps):
        # Unix times round to a microsecond, which must not lift this above the rate without gaps.
        wall = max(math.fsum(end - start for start, end in spans), seconds)
        summary.wall_tokens_per_second = tokens / wall
    if batch and seq_len:
        summary.padding_fraction = 1 - tokens / (batch * seq_len * len(measured))


def _step_times(times: Sequence[float]) -> StepTimes:
    p5, median, p95, p99 = np.percentile(times, [5, 50, 95, 99]).tolist()
    return StepTimes(
        mean=math.fsum(times) / len(times),
        median=median,
        stdev=float(np.std(times, ddof=1)) if len(times) > 1 else None,
        min=min(times),
        p5=p5,
        p95=p95,
        p99=p99,
        max=max(times),
    )


def _flops(summary: Summary, result: Result, steps: Sequence[Step]) -> None:
    if "model" not in result.workload:
        return
    model = ModelSpec.model_validate(result.workload["model"])
    summary.parameters = counts.parameters(model)
    if not (seq_len := result.workload.get("seq_len")):
        return
    # A token of a padded sample attends within that sample, so steps differ in FLOPs per token.
    tokens_at: Counter[float] = Counter()
    for step in steps:
        tokens_at[step.attended_keys or seq_len] += step.tokens or 0
    tokens_at = +tokens_at or Counter({seq_len: 1})
    summary.flops_convention = CONVENTION
    summary.flops_per_token = math.fsum(
        counts.flops_per_token(model, length, CONVENTION) * (tokens / tokens_at.total())
        for length, tokens in tokens_at.items()
    )
    if speed := summary.tokens_per_second_per_device:
        summary.tflops_per_device = speed * summary.flops_per_token / 1e12
        if summary.peak_tflops:
            summary.mfu = summary.tflops_per_device / summary.peak_tflops


def _peak(result: Result, device: Device | None) -> tuple[float | None, str | None]:
    if result.summary.peak_tflops:
        return result.summary.peak_tflops, result.summary.peak_source
    given = result.workload.get("peak_tflops")
    if isinstance(given, int | float):
        return given, "user"
    info, precision = result.environment.device, result.workload.get("precision")
    if given is None and device and info and info.model and precision:
        peak = device.peak_tflops(info.model, precision)
        return peak, "datasheet" if peak else None
    return None, None


def _memory(summary: Summary, result: Result) -> None:
    memories = [rank.memory for rank in result.ranks or () if rank.memory]
    if not memories:
        return
    fullest = max(memories, key=lambda memory: memory.peak_bytes)
    summary.peak_memory_bytes, summary.memory_source = fullest.peak_bytes, fullest.source
    reserved = [memory.reserved_bytes for memory in memories if memory.reserved_bytes is not None]
    summary.peak_reserved_bytes = max(reserved, default=None)


def _energy(summary: Summary, result: Result) -> None:
    """Mean power is taken over the measured steps and their gaps, and so is the wall rate."""
    by_collector: dict[str, list[float]] = {}
    for name, series in (result.metrics or {}).items():
        if name.endswith(".power_watts"):
            by_collector.setdefault(re.sub(r"^node\d+\.", "", name), []).append(series.mean)
    # The power of some nodes would pass for that of all.
    whole = [each for each in by_collector.values() if len(each) == result.workload.get("nodes", 1)]
    if whole and summary.wall_tokens_per_second:
        summary.joules_per_token = sum(whole[0]) / summary.wall_tokens_per_second
