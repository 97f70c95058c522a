"""One run, for a person to read."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from bench_specs import Result
from bench_specs.intervals import format_intervals, merge_intervals
from bench_specs.result import PipelineLoad, Summary
from corecli.output import format_bytes, table
from corecli.results.store import StoredRun

Rows = Iterator[tuple[str, str]]


def print_summary(run: StoredRun, console: Console) -> None:
    result = run.result
    for rows in (_setting(result), _speed(result.summary), _training(result)):
        for name, value in rows:
            console.print(Text.assemble((f"{name:<13}", "bold"), value))
    if result.pipeline:
        console.print()
        _print_load(result.pipeline, console)
    if result.nodes:
        console.print()
        _print_ranks(result, console)
    if result.prediction:
        console.print(_against_prediction(result, result.prediction))
    console.print(f"\nStored in {run.path}")


def stack_lines(result: Result) -> Iterator[str]:
    for stall in (result.stalls or ())[:2]:
        if stall.stack:
            yield f"Python stack of rank {stall.rank}, innermost last:"
            yield from (f"  {frame}" for frame in stall.stack)


def parallelism(workload: dict[str, object]) -> str:
    axes = [f"{axis} {workload[axis]}" for axis in ("dp", "tp", "pp", "vpp") if workload[axis] != 1]
    return ", ".join(axes) or "1 rank"


def _setting(result: Result) -> Rows:
    workload, framework, environment = result.workload, result.framework, result.environment
    yield "run", f"{result.run_id}: {result.status}" + (f", {result.error}" if result.error else "")
    yield "framework", f"{framework.name} {framework.version or ''}".strip()
    size = f", {result.summary.parameters:,} parameters" if result.summary.parameters else ""
    yield "model", f"{workload['model']['name']}{size}, {workload['weights']} weights"
    batch = f"{workload['global_batch']} × {workload['seq_len']} tokens a step"
    yield "data", f"{workload['data']}, {batch}, micro-batch {workload['micro_batch']}"
    hardware = (environment.device and environment.device.model) or environment.cpu
    device = workload["device"] + (f" ({hardware})" if hardware else "")
    yield "device", f"{device}, {parallelism(workload)}, {workload['precision']}"
    if result.nodes:
        yield "nodes", ", ".join(node.hostname or "?" for node in result.nodes)
    if result.work_id:
        yield "work", result.work_id
    if result.tags:
        yield "tags", ", ".join(result.tags)


def _speed(summary: Summary) -> Rows:
    if summary.tokens_per_second:
        speed = f"{summary.tokens_per_second:,.0f} tokens/s"
        if interval := summary.tokens_per_second_interval:
            speed += f" (95%: {interval[0]:,.0f} to {interval[1]:,.0f})"
        yield "speed", f"{speed}, {summary.tokens_per_second_per_device:,.0f} per device"
    if times := summary.step_seconds:
        spread = f"5% to 95%: {times.p5 * 1e3:,.1f} to {times.p95 * 1e3:,.1f} ms"
        count = f"{summary.measured_steps} measured steps"
        yield "step time", f"median {times.median * 1e3:,.1f} ms ({spread}) over {count}"
    if summary.padding_fraction:
        yield "padding", f"{summary.padding_fraction:.1%} of positions, not counted as tokens"
    if summary.tflops_per_device:
        compute = f"{summary.tflops_per_device:.3g} TFLOP/s per device ({summary.flops_convention})"
        if summary.mfu:
            compute += (
                f", MFU {summary.mfu:.1%} of {summary.peak_tflops:.4g} ({summary.peak_source})"
            )
        yield "compute", compute
    if summary.peak_memory_bytes:
        yield "peak memory", f"{format_bytes(summary.peak_memory_bytes)} ({summary.memory_source})"
    if summary.joules_per_token:
        yield "energy", f"{summary.joules_per_token:.3g} J per token"


def _training(result: Result) -> Rows:
    summary = result.summary
    if summary.final_loss is not None:
        yield "final loss", f"{summary.final_loss:.4f} (perplexity {summary.final_perplexity:.5g})"
    if summary.final_eval_loss is not None:
        yield "eval loss", f"{summary.final_eval_loss:.4f}"
    if summary.trained_steps is not None:
        steps = f"{summary.trained_steps} trained, {summary.skipped_steps} skipped"
        yield "steps", f"{steps}; {summary.trained_tokens or 0:,} tokens trained"
    for span in result.skipped or ():
        steps = format_intervals(((span.first_step, span.last_step),))
        yield "skipped", f"{steps} (samples {span.first_sample}-{span.last_sample}): {span.reason}"
    if result.checkpoints:
        yield "checkpoints", "after steps " + ", ".join(map(str, result.checkpoints))
    if origin := result.resumed_from:
        yield "resumed", f"from {origin.run_id} after step {origin.step}"


def _against_prediction(result: Result, plan: dict[str, Any]) -> str:
    parts = [f"efficiency {plan['efficiency']:.1%}"]
    if result.pipeline:
        parts[0] += f" (measured {result.pipeline.efficiency:.1%})"
    if plan["unit"] == "seconds":
        parts.append(f"a step of {plan['step_time'] * 1e3:,.1f} ms")
        if times := result.summary.step_seconds:
            error = plan["step_time"] / times.mean - 1
            parts[-1] += f" (measured mean {times.mean * 1e3:,.1f} ms; error {error:+.1%})"
    if "speedup" in plan:
        parts.append(f"{plan['speedup']:.2f} times the even split's speed")
    return f"Predicted from {plan['cost']}: {', '.join(parts)}."


def _print_load(load: PipelineLoad, console: Console) -> None:
    times = (">forward ms", ">backward ms", ">optimizer ms", ">idle ms")
    stages = table("stage", "layers", *times, ">peak memory")
    for stage in load.stages:
        seconds = (
            *(stage.forward_seconds, stage.backward_seconds),
            *(stage.optimizer_seconds, stage.idle_seconds),
        )
        stages.add_row(
            str(stage.pipeline_rank),
            format_intervals(merge_intervals((layer, layer) for layer in stage.layers)),
            *("" if value is None else f"{value * 1e3:,.1f}" for value in seconds),
            format_bytes(stage.peak_memory_bytes) if stage.peak_memory_bytes else "",
        )
    console.print(stages)
    console.print(
        f"Layout {load.layout}: the bottleneck is stage {load.bottleneck_rank}; "
        f"efficiency {load.efficiency:.1%}, imbalance bubble {load.imbalance_bubble:.1%}."
    )


def _print_ranks(result: Result, console: Console) -> None:
    ranks = table(">rank", ">node", ">step ms", ">busy ms", ">peak memory")
    for rank in result.ranks or ():
        times = (f"{s * 1e3:,.1f}" if s else "" for s in (rank.step_seconds, rank.busy_seconds))
        memory = format_bytes(rank.memory.peak_bytes) if rank.memory else ""
        ranks.add_row(str(rank.rank), str(rank.node), *times, memory)
    console.print(ranks)
