"""Costs in seconds, solved from short runs of the real framework on a two-stage pipeline."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bench_specs import (
    AXES,
    BenchError,
    InputError,
    LayoutCosts,
    ModelSpec,
    PartCost,
    Result,
    Workload,
)
from bench_specs.result import StageLoad
from corecli.layout.chain import simulator
from corecli.layout.costs import conditions
from corecli.layout.problem import pipeline_of
from corecli.layout.schedule import Floats, Pipeline
from corecli.metrics.environment import usable_cores
from corecli.run.execute import run_once
from corecli.util.output import stderr

_MOST_LAYERS = 6
_MOST_STEPS = 15
_KEPT = {
    *("frameworks", "seq_len", "micro_batch", "precision", "fp8", "device", "env"),
    *("recompute", "launcher", "nodes", "step_timeout", "optimizer", "plugins"),
    *("keep_memory", "pin_cores", "start_timeout"),
    *(axis for axis in AXES if axis not in ("pp", "vpp")),
}


class Measured(NamedTuple):
    pipeline: Pipeline
    stages: Sequence[StageLoad]


def profile_costs(workload: Workload) -> LayoutCosts:
    if len(workload.frameworks) != 1:
        raise InputError("a profile times one framework; name it with --framework.")
    model = workload.model
    alike = [_with_every_layer_like(model, layer) for layer in range(model.layers)]
    by_kind: dict[ModelSpec, LayoutCosts] = {}
    for kind in dict.fromkeys(alike):
        uniform = workload.model_copy(update={"model": kind})
        runs = [_measure(trial.to_json()) for trial in trials(uniform)]
        by_kind[kind] = solve([measured for _, measured in runs], layers=1)
    # A trial has settled the device and the threads, which the workload may leave open.
    settled = Workload.model_validate(runs[0][0].workload).model_copy(update={"model": model})
    return replace(
        by_kind[alike[-1]],
        layers=tuple(by_kind[kind].layers[0] for kind in alike),
        conditions=conditions(settled),
    )


def _with_every_layer_like(model: ModelSpec, layer: int) -> ModelSpec:
    """A trial is too short for a model's own mix, such as DeepSeek-V3's three dense layers first.

    So each kind of layer gets trials of its own.
    """
    changes: dict[str, Any] = {"full_attention_layers": 0}
    if layer < model.full_attention_layers:
        changes["sliding_window"] = None
    if model.experts:
        # Under ep, the model must keep its experts even if no layer of the trial has them.
        dense_layers = 0 if model.has_experts(layer) else _MOST_LAYERS + 1
        changes["experts"] = model.experts.model_copy(update={"dense_layers": dense_layers})
    return model.model_copy(update=changes)


def trials(workload: Workload) -> list[Workload]:
    """Layers on either stage part them from the embedding and the head; few and many
    micro-batches part a transfer from a step's overhead.
    """
    many = min(max(2, math.ceil(workload.model.layers / workload.pp)), _MOST_LAYERS)
    warm_up = min(max(1, workload.warmup_steps), 3)
    keys: dict[str, Any] = workload.model_dump(include=_KEPT) | {
        "pp": 2,
        "warmup_steps": warm_up,
        "steps": min(max(workload.steps, warm_up + 2), _MOST_STEPS),
        "threads": workload.threads or max(1, usable_cores() // workload.devices),
        "model": workload.model.model_copy(update={"layers": many + 1}),
    }
    # A trial has no virtual stages, so an option that asks for their schedule is left out.
    options = keys["plugins"].get(workload.frameworks[0], {})
    for name in [name for name, value in options.items() if value == "interleaved"]:
        del options[name]
    samples = workload.micro_batch * workload.dp
    return [
        Workload(**keys, layout=layout, global_batch=micro_batches * samples)
        for layout, micro_batches in ((f"{many},1", 8), (f"1,{many}", 4), (f"{many},1", 2))
    ]


@cache
def _measure(keys: str) -> tuple[Result, Measured]:
    """Cached, since the runs of a sweep often share their trials."""
    trial = Workload.model_validate_json(keys)
    stderr.print(f"Profiling layout {trial.layout} with {trial.micro_batches} micro-batches.")
    result, _ = run_once(trial)
    if result.pipeline is None:
        raise BenchError(
            f"{result.framework.name} does not time its stages, so it cannot be profiled; "
            "plan by flops instead."
        )
    return result, Measured(pipeline_of(trial), result.pipeline.stages)


def solve(runs: Sequence[Measured], layers: int) -> LayoutCosts:
    """Least squares in relative error, with no cost below 0."""
    held = np.array(
        [
            (stage.pipeline_rank == 0, len(stage.layers), stage.pipeline_rank == 1)
            for run in runs
            for stage in run.stages
        ],
        float,
    )
    phases = np.concatenate([_phases(run) for run in runs])
    scales = phases[:, :2].sum(axis=1)
    by_part = np.array([_fit(held, phase, scales) for phase in phases.T]).T
    embedding, layer, head = (PartCost(*map(float, part)) for part in by_part)
    transfer, overhead = _communication(runs)
    return LayoutCosts("seconds", embedding, (layer,) * layers, head, (), transfer, overhead)


def _phases(run: Measured) -> Floats:
    """[stages, 3]: a micro-batch's forward and backward, and the step's optimizer."""
    totals = [(s.forward_seconds, s.backward_seconds, s.optimizer_seconds or 0) for s in run.stages]
    count = run.pipeline.micro_batches
    each: Floats = np.array(totals) / [count, count, 1]
    return each


def _communication(runs: Sequence[Measured]) -> tuple[float, float]:
    """What is left of each step once its own measured phases have been simulated."""
    rows = []
    left = []
    steps = []
    for run in runs:
        (forward, backward, optimizer) = _phases(run).T
        first = run.stages[0]
        step = first.forward_seconds + first.backward_seconds + optimizer[0] + first.idle_seconds
        nudge = step / run.pipeline.micro_batches / 100
        plain, nudged = (
            simulator(run.pipeline).makespans(forward[None], backward[None], transfer)[0]
            for transfer in (0, nudge)
        )
        rows.append(((nudged - plain) / nudge, 1))  # The transfers on the critical path.
        left.append(step - plain - optimizer.max())
        steps.append(step)
    transfer, overhead = _fit(np.array(rows), np.array(left), np.array(steps))
    return float(transfer), float(overhead)


def _fit(rows: Floats, values: Floats, scales: Floats) -> Floats:
    from scipy.optimize import nnls

    solution: Floats = nnls(rows / scales[:, None], values / scales)[0]
    return solution
