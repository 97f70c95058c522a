"""How torch's wrappers hold and run a job, for estimates."""

from bench_fsdp.options import (
    FsdpJob,
    compiles,
    compiles_loss,
    reshards_after_backward,
    reshards_after_forward,
    schedule,
    shard_size,
    strategy,
    syncs_every_micro_batch,
)
from bench_specs import Execution

_DTENSOR_COST = 5.0
"""Under tp, an operator's sharding is worked out in Python before it runs on the local shard."""


def execution(job: FsdpJob) -> Execution:
    options = job.options
    workload = job.workload
    sharded = strategy(job) not in ("ddp", "none")
    kept_between = not reshards_after_backward(job) and options.strategy != "fsdp1"
    compiled_layers = compiles(job) is True
    kept_logit_bytes, peak_logit_bytes = _logit_bytes(job)
    return Execution(
        sharding_stage=3 if sharded else 0,
        shard_size=shard_size(job),
        master_weights=False,
        reduce_bytes=2 if options.reduce_dtype == "bf16" else 4,
        keeps_gathered=(
            "layer" if reshards_after_forward(job) else "step" if kept_between else "micro_batch"
        ),
        gathered_layers=1 + max(options.forward_prefetch, options.backward_prefetch),
        reduces_every_micro_batch=syncs_every_micro_batch(job),
        offloads_optimizer=options.cpu_offload,
        offloads_weights=options.cpu_offload,
        sequence_parallel=options.sequence_parallel,
        regathers_inputs=False,
        schedule=schedule(job),
        context_exchange="all_to_all",
        overlaps_stages=workload.vpp > 1,
        fp8_experts=False,
        sdpa=True,
        latent_values="padded",
        recomputation_stops_early=True,
        keeps_last_product=not (compiled_layers and workload.model.routed_experts is None),
        fused_norms=job.device.kind != "cpu" or compiled_layers or workload.model.family == "gpt2",
        fused_rotation=compiled_layers,
        fused_activation=bool(compiles(job)) and workload.model.routed_experts is None,
        logit_bytes=kept_logit_bytes,
        peak_logit_bytes=peak_logit_bytes,
        operator_cost=_DTENSOR_COST if workload.tp > 1 and not compiled_layers else 1.0,
    )


def _logit_bytes(job: FsdpJob) -> tuple[int, int]:
    """For each logit, what the loss keeps for the backward pass, and the most that it holds."""
    if compiles_loss(job):
        # It keeps the logits as they are, and makes their gradient in one kernel.
        width = job.workload.arithmetic.bytes
        return width, 2 * width
    # The loss over a split vocabulary is made of plain operators, each with its own output.
    return 4, 16 if job.workload.tp > 1 else 12
