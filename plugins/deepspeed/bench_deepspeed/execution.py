"""How DeepSpeed holds and runs a job, for estimates."""

from dataclasses import replace
from typing import Any

from bench_deepspeed.config import engine_config
from bench_deepspeed.config_file import dotted
from bench_deepspeed.config_keys import OFFLOAD_PARAMETERS, REDUCTION_DTYPE, ZERO
from bench_deepspeed.options import DeepSpeedJob, casts_weights, compiles, uses_bf16_optimizer
from bench_specs import Execution
from bench_specs.tensors import layer_tensors

_ALL_REDUCE_BUCKET = 500_000_000
"""Without ZeRO's buckets, DeepSpeed copies up to this many gradient elements into one tensor."""
_LIVE_PARAMETERS = 1_000_000_000
"""DeepSpeed's default for `stage3_max_live_parameters` and for `stage3_max_reuse_distance`."""


def execution(job: DeepSpeedJob) -> Execution:
    workload = job.workload
    model = workload.model
    zero = job.options.zero
    keys = dotted(engine_config(job))
    layer = sum(tensor.size for tensor in layer_tensors(model, model.layers - 1))
    keeps_bf16_gradients = uses_bf16_optimizer(job) and not keys.get("bf16.immediate_grad_update")
    overlaps = keys.get(f"{ZERO}overlap_comm", zero == 3) is True
    execution = Execution(
        sharding_stage=zero,
        master_weights=casts_weights(job),
        # In fp32, ZeRO 3 updates its shards in place unless the optimizer is offloaded.
        fp32_master_weights=zero in (1, 2) or job.options.offload,
        update_bytes=_update_bytes(job, layer * model.layers // workload.pp),
        gradient_bytes=6 if keeps_bf16_gradients else 4,
        reduce_bytes=2 if keys[REDUCTION_DTYPE] == "bf16" else 4,
        gathered_layers=_gathered_layers(job, keys, layer),
        offloads_optimizer=job.options.offload,
        offloads_weights=keys.get(OFFLOAD_PARAMETERS) == "cpu" and job.options.offload,
        schedule="1f1b",
        overlaps_gradients=overlaps,
        overlaps_weights=zero == 3,
        fp8_experts=False,
        sdpa=True,
        latent_values="padded",
        fused_rotation=False,
        recomputation_stops_early=True,
        fused_norms=job.device.kind != "cpu" or model.family == "gpt2",
        fused_activation=compiles(job) and model.routed_experts is None,
    )
    if not compiles(job):
        return execution
    # A compiled loss keeps the logits as they are, and makes their gradient in one kernel.
    width = workload.arithmetic.bytes
    return replace(execution, logit_bytes=width, peak_logit_bytes=2 * width)


def _update_bytes(job: DeepSpeedJob, stage_parameters: int) -> float:
    """The gradients are copied into a flat tensor: the rank's shard of them, or all of them."""
    if job.options.offload:
        return 0
    if job.options.zero == 0:
        return 4 * min(1, _ALL_REDUCE_BUCKET / stage_parameters)
    if uses_bf16_optimizer(job):  # A buffer that fills a bucket alone is reduced in place.
        return 4 * job.workload.dp if stage_parameters < _ALL_REDUCE_BUCKET else 0
    return 4


def _gathered_layers(job: DeepSpeedJob, keys: dict[str, Any], layer: int) -> int:
    """ZeRO 3 keeps the last layers gathered, where the backward pass will soon need them again."""
    if job.workload.dp == 1:
        return 0
    live = keys.get(f"{ZERO}stage3_max_live_parameters", _LIVE_PARAMETERS)
    reuse_distance = keys.get(f"{ZERO}stage3_max_reuse_distance", _LIVE_PARAMETERS)
    kept: int = min(live, reuse_distance // 2) // layer
    return min(job.workload.model.layers, 2 + kept)
