"""What torch cannot honour. Each check yields its reasons, the most basic first."""

import math
from collections.abc import Iterator

from bench_fsdp.options import (
    SHARDING_OPTIONS,
    FsdpJob,
    replicas,
    schedule,
    shard_size,
    syncs_every_micro_batch,
)
from bench_specs import model_tensors, tp_refusals
from bench_specs.kit import torch_modes


def refusals(job: FsdpJob) -> Iterator[str]:
    if job.options.cpu_tuning and job.device.kind != "cpu":
        yield "fsdp.cpu_tuning needs --device cpu."
    yield from torch_modes.refusals(job)
    yield from _strategy(job)
    if job.options.strategy == "fsdp1":
        yield from _fsdp1(job)
    if job.workload.model.implementation == "transformers":
        yield from _transformers(job)
    yield from _tensor_parallel(job)
    yield from _context_parallel(job)
    yield from _expert_parallel(job)
    yield from _pipeline(job)
    if job.workload.checkpoint_every:
        yield from _checkpoint(job)


def _replica_axes(job: FsdpJob) -> str:
    workload = job.workload
    return f"dp {workload.dp}" + (f" × cp {workload.cp}" if workload.cp > 1 else "")


def _strategy(job: FsdpJob) -> Iterator[str]:
    options = job.options
    count = replicas(job.workload)
    axes = _replica_axes(job)
    strategy = options.strategy
    if strategy == "none" and count > 1:
        yield f"fsdp.strategy none cannot keep {axes} replicas in step; use fsdp2 or ddp."
    unused = {
        "ddp": SHARDING_OPTIONS,
        "none": (*SHARDING_OPTIONS, "reduce_dtype", "gradient_sync"),
    }
    for name in options.changed(*unused.get(strategy, ())):
        yield f"fsdp.{name} has no meaning for fsdp.strategy {strategy}; leave it out or use fsdp2."
    if strategy != "hsdp" and options.changed("shard_size"):
        yield "fsdp.shard_size needs fsdp.strategy=hsdp."
    if strategy == "hsdp" and count % options.shard_size:
        yield f"{axes} is not a multiple of fsdp.shard_size {options.shard_size}; change either."
    if options.wrap != "size" and options.changed("min_params"):
        yield "fsdp.min_params needs fsdp.wrap=size."
    if options.reduce_dtype == "bf16" and not job.workload.arithmetic.is_mixed:
        yield "fsdp.reduce_dtype bf16 would round an fp32 run's gradients; use --precision bf16."


def _fsdp1(job: FsdpJob) -> Iterator[str]:
    options = job.options
    workload = job.workload
    if workload.tp > 1 or workload.pp > 1:
        yield "fsdp.strategy fsdp1 runs without tp and pp only; use fsdp2."
    if options.reshard_after_backward is not None:
        yield "fsdp.reshard_after_backward is not a setting of fsdp1; leave it out or use fsdp2."
    for name in ("forward_prefetch", "backward_prefetch"):
        if (units := getattr(options, name)) > 1:
            yield f"fsdp.{name} {units}: fsdp1 gathers at most one unit ahead; use 0, 1 or fsdp2."
    if workload.micro_batches == 1:
        return
    if syncs_every_micro_batch(job):
        if options.cpu_offload and options.corrections:
            yield "fsdp1 cannot add up offloaded gradients; leave fsdp.gradient_sync out."
    elif workload.arithmetic.is_mixed and options.reduce_dtype == "fp32":
        yield (
            "fsdp1 adds up gradients in bf16 when it reduces only after the last micro-batch; "
            "use fsdp2, or accept that with fsdp.reduce_dtype=bf16."
        )


def _transformers(job: FsdpJob) -> Iterator[str]:
    options = job.options
    if options.wrap == "size":
        yield "fsdp.wrap size: transformers' layers may read a module's weights without calling it."
    if options.compile is True:
        yield "fsdp.compile true applies only to bench's own layers; use fusions."
    if options.sequence_parallel:
        yield "fsdp.sequence_parallel: transformers' tp plans leave the sequence whole."
    tensors = model_tensors(job.workload.model, job.workload.lora).values()
    if options.strategy == "fsdp1" and any(tensor.frozen for tensor in tensors):
        yield "fsdp1 cannot flatten this model's untrained weights with the others; use fsdp2."


def _tensor_parallel(job: FsdpJob) -> Iterator[str]:
    options = job.options
    workload = job.workload
    tp = workload.tp
    if tp == 1:
        if options.sequence_parallel:
            yield "fsdp.sequence_parallel needs tp above 1."
        return
    if options.strategy == "ddp":
        yield (
            "fsdp.strategy ddp cannot hold tp's DTensor weights; "
            "for plain replicas use fsdp.strategy=hsdp with fsdp.shard_size=1."
        )
    model = workload.model
    if model.trace:
        return  # What tp must divide follows from the model's own plan, which the core has checked.
    sizes = ["heads"]
    if not model.latent_attention:
        sizes.append("kv_heads")
    if not model.has_experts(0):
        sizes.append("ffn")
    yield from tp_refusals(model, tp, sizes)
    if model.experts and model.has_experts(model.layers - 1):
        if (width := model.experts.shared * model.experts.ffn) % tp:
            yield f"the shared experts' width {width} is not a multiple of tp {tp}; change either."
        if options.sequence_parallel:
            yield "fsdp.sequence_parallel does not run with experts; leave it out, or use --cp."
    if options.sequence_parallel and workload.seq_len % (tp * workload.cp):
        axes = f"tp {tp}" + (f" × cp {workload.cp}" if workload.cp > 1 else "")
        yield f"fsdp.sequence_parallel needs seq_len {workload.seq_len} to be a multiple of {axes}."


def _context_parallel(job: FsdpJob) -> Iterator[str]:
    workload = job.workload
    heads = workload.model.heads // workload.tp
    if heads % workload.cp:
        yield (
            f"cp {workload.cp} does not divide a rank's {heads} attention heads, which context "
            "parallelism deals out during attention; use a cp that divides them."
        )


def _expert_parallel(job: FsdpJob) -> Iterator[str]:
    options = job.options
    ep = job.workload.ep
    if ep == 1:
        return
    if options.strategy not in ("fsdp2", "hsdp"):
        yield f"ep needs fsdp.strategy fsdp2 or hsdp, not {options.strategy}."
    if options.strategy == "hsdp" and options.shard_size % ep:
        yield f"fsdp.shard_size {options.shard_size} is not a multiple of ep {ep}; change either."
    if replicas(job.workload) % ep:
        yield (
            f"fsdp deals experts out over dp and cp, not over tp, and {_replica_axes(job)} is not "
            f"a multiple of ep {ep}; raise dp."
        )


def _pipeline(job: FsdpJob) -> Iterator[str]:
    options = job.options
    workload = job.workload
    pp = workload.pp
    vpp = workload.vpp
    count = workload.micro_batches
    if pp == 1:
        if options.schedule:
            yield f"fsdp.schedule {options.schedule} needs pp above 1."
        return
    name = schedule(job)
    if name == "interleaved" and vpp == 1:
        yield "fsdp.schedule interleaved needs vpp above 1."
    if name != "interleaved" and vpp > 1:
        yield f"fsdp.schedule {name} runs one stage a rank, not vpp {vpp}; use interleaved."
    if name == "1f1b" and count < pp:
        yield (
            f"torch's 1F1B needs at least pp {pp} micro-batches a step and has {count}; "
            "lower micro_batch, raise global_batch or use fsdp.schedule=gpipe."
        )
    if name == "interleaved" and count % (rounds := max(1, count // pp)):
        yield (
            f"torch's interleaved schedule cannot deal {count} micro-batches into {rounds} equal "
            f"rounds; choose batch sizes that give a multiple of pp {pp}."
        )
    if options.gradient_sync == "every":
        yield "fsdp.gradient_sync every: torch's pipelines reduce once a step; leave it out."
    if options.reshard_after_backward:
        yield "fsdp.reshard_after_backward: torch's pipelines keep weights gathered; leave it out."


def _checkpoint(job: FsdpJob) -> Iterator[str]:
    """torch's checkpoints misplace some uneven shards, and the run would fail at its first save.

    FSDP2 cuts each tp rank's rows. The checkpoint code takes the rows that one FSDP rank holds over
    all tp ranks, and cuts them by tp, which can give other sizes.
    """
    model = job.workload.model
    tp = job.workload.tp
    shards = shard_size(job)
    tables = {"vocab": model.vocab}
    if model.family == "gpt2" and job.options.sequence_parallel:
        tables["max_positions"] = model.max_positions
    for name, rows in tables.items():
        by_tp_rank = [_chunk_sizes(tp_rows, shards) for tp_rows in _chunk_sizes(rows, tp)]
        if any(list(held) != _chunk_sizes(sum(held), tp) for held in zip(*by_tp_rank, strict=True)):
            yield (
                f"torch cannot save model.{name} {rows} split over tp {tp} and {shards} FSDP "
                "shards; make it a multiple of tp, use fsdp.strategy=hsdp with "
                "fsdp.shard_size=2, or leave out --checkpoint-every."
            )


def _chunk_sizes(length: int, pieces: int) -> list[int]:
    """As `torch.chunk` cuts: the last pieces may be short or empty."""
    longest = math.ceil(length / pieces)
    return [max(0, min(longest, length - index * longest)) for index in range(pieces)]
