"""Which estimates have been checked against measured runs, and how far off those were."""

import math
from typing import Any, Literal

from bench_specs import Workload
from bench_specs.update_rules import DEFAULT_OPTIMIZER
from corecli.estimate.step import Estimate
from corecli.hardware.datasheets import is_built_in

CHECKED_ON = (
    "22 Megatron runs on one node of B200s, with a loss that works in place, each parallel setting "
    "left out of the fit"
)
MEASURED_ERROR = {
    "time_mean": 0.027,
    "time_worst": 0.083,
    "memory_mean": 0.002,
    "memory_worst": 0.009,
}
"""As `python -m benchmarks.estimate` reports them. A test fails if they are stale."""

Kind = Literal["checked", "dense_megatron", "dense", "experts"]
_RUNS: dict[Kind, str] = {
    "checked": "Megatron runs on one node of B200s",
    "dense_megatron": "published runs of dense models on Megatron",
    "dense": "published runs of dense models on FSDP",
    "experts": "published runs of models with experts on Megatron",
}
RANGE_SHARE = 0.9
RANGES: dict[Kind, tuple[float, float]] = {
    "checked": (0.96, 1.07),
    "dense": (0.81, 1.47),
    "dense_megatron": (0.9, 1.09),
    "experts": (0.84, 1.18),
}
"""Measured over estimated seconds, for that share of the runs of each kind, whose model or device
was left out of the fit. A test fails if they are stale."""
CPU_RANGE = (0.7, 1.45)
"""From the worst miss of `benchmarks.estimate_cpu`, either way."""
LEARNED_ROUTING = 1.24
"""Uneven loads have made a step up to so much longer, and nearly all measured runs had none."""


def seconds_range(estimate: Estimate) -> tuple[float, float]:
    low, high = CPU_RANGE if estimate.cluster.device == "cpu" else RANGES[kind_of(estimate)]
    if has_uneven_loads(estimate.workload):
        high *= LEARNED_ROUTING
    return estimate.step_seconds * low, estimate.step_seconds * high


def has_uneven_loads(workload: Workload) -> bool:
    experts = workload.model.experts
    return workload.ep > 1 and experts is not None and experts.routing == "learned"


def kind_of(estimate: Estimate) -> Kind:
    """Which measured runs are the likest."""
    workload = estimate.workload
    if not unchecked(estimate):
        return "checked"
    if workload.model.routed_experts:
        return "experts"
    return "dense_megatron" if workload.frameworks == ("megatron",) else "dense"


def accuracy(estimate: Estimate) -> dict[str, Any]:
    """A range, and a measured error for the settings that were checked closely."""
    made = {"step_seconds_range": list(seconds_range(estimate)), "range_from": _source(estimate)}
    if reasons := unchecked(estimate):
        return made | {"extrapolated": True, "extrapolated_in": reasons}
    error = MEASURED_ERROR | {"checked_on": CHECKED_ON}
    return made | {"extrapolated": False, "measured_error": error}


def _source(estimate: Estimate) -> str:
    if estimate.cluster.device == "cpu":
        return "the worst miss on 12 FSDP runs on one CPU"
    source = f"{RANGE_SHARE:.0%} of the held-out {_RUNS[kind_of(estimate)]}"
    if has_uneven_loads(estimate.workload):
        source += f", and {LEARNED_ROUTING - 1:.0%} more at the top for learned routing"
    return source


def unchecked(estimate: Estimate) -> list[str]:
    workload = estimate.workload
    cluster = estimate.cluster
    execution = estimate.execution
    model = workload.model
    replicated = workload.dp * workload.cp > 1
    overlapped = execution.overlaps_gradients or execution.overlaps_weights
    nodes = math.ceil(workload.devices / cluster.node_size(workload))
    tokens = workload.micro_batch * workload.seq_len // workload.cp
    beyond = {
        "the device": not (cluster.hardware and is_built_in(cluster.hardware, "NVIDIA B200")),
        "the framework": workload.frameworks != ("megatron",),
        "a calibration": bool(cluster.factors),
        "several nodes": nodes > 1,
        "more than 8 devices": nodes == 1 and workload.devices > 8,
        "more than 2 pipeline stages": workload.pp > 2,
        "a pipeline with tp or cp": workload.pp > 1 and workload.tp * workload.cp > 1,
        "recomputation": workload.recompute != "none" or bool(execution.recomputed_modules),
        "fp32": not workload.arithmetic.is_mixed,
        "fp8": workload.arithmetic.has_scaled_products,
        "gradients in bf16": execution.gradient_bytes == 2,
        "the dispatcher": execution.fused_dispatch,
        "CUDA graphs": execution.graphs,
        "the optimizer": workload.optimizer.name != DEFAULT_OPTIMIZER,
        "the sharding": replicated and execution.sharding_stage != 1,
        "overlap": (replicated and overlapped)
        or execution.overlaps_tp
        or execution.overlaps_experts,
        "tp without sequence parallelism": workload.tp > 1 and not execution.sequence_parallel,
        "an interleaved pipeline": workload.vpp > 1,
        "unfused kernels": not (execution.fused_attention and execution.fused_accumulation),
        "the architecture": not _is_like_those_measured(workload),
        "a narrow model": model.hidden < 4096,
        "short sequences": workload.seq_len < 4096,
        "a small micro-batch": tokens < 4096,
        "experts without ep": bool(model.routed_experts) and workload.ep == 1,
        "experts under tp or cp": bool(model.routed_experts) and workload.tp * workload.cp > 1,
        "LoRA": workload.lora is not None,
        "packing": bool(workload.pack),
        "MTP layers": model.mtp_layers > 0,
    }
    return [name for name, applies in beyond.items() if applies]


def _is_like_those_measured(workload: Workload) -> bool:
    """Llama 3 is dense with plain attention, and DeepSeek-V3 has experts and latent attention."""
    model = workload.model
    return (
        model.family == "llama"
        and not (model.unimplemented or model.window(model.layers - 1, workload.seq_len))
        and bool(model.routed_experts) == bool(model.latent_attention)
    )
