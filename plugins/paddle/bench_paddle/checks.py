"""What Paddle cannot train exactly, found without importing it."""

from collections.abc import Iterator

from bench_paddle.flags import INTERLEAVING_NEEDS
from bench_paddle.options import PaddleJob
from bench_specs import Workload


def refusals(job: PaddleJob) -> Iterator[str]:
    """Each reason why the job cannot run, with its remedy."""
    workload = job.workload
    for name in ("heads", "kv_heads", "ffn"):
        if (size := getattr(workload.model, name)) % workload.tp:
            yield (
                f"model.{name} {size} is not a multiple of tp {workload.tp}; "
                "use a tp that divides it."
            )
    if workload.precision == "bf16" and workload.optimizer.name == "sgd":
        yield "Paddle's SGD takes no fp32 gradients for bf16 weights; use adamw or fp32."
    yield from _interleaving(workload)
    yield from _options(job)


def _interleaving(workload: Workload) -> Iterator[str]:
    pp, count = workload.pp, workload.micro_batches
    if workload.vpp == 1:
        return
    if pp < 3:
        yield INTERLEAVING_NEEDS
    if count < pp:
        yield (
            f"fleet's interleaved schedules need at least pp {pp} micro-batches, but a step has "
            f"{count}; lower micro_batch or raise global_batch."
        )


def _options(job: PaddleJob) -> Iterator[str]:
    options, workload = job.options, job.workload
    stage, pipelined = options.sharding_stage, workload.pp > 1
    tokens = workload.micro_batch * workload.seq_len
    if stage > 1 and workload.dp == 1:
        yield f"paddle.sharding_stage {stage} needs dp above 1; raise dp or leave the option out."
    if stage > 1 and pipelined:
        yield f"fleet's pipelines cannot run paddle.sharding_stage {stage}; use 0 or 1."
    needs = [
        ("args", options.script is not None, "paddle.script"),
        ("sequence_parallel", workload.tp > 1, "tp above 1"),
        ("sequence_parallel", stage < 2, "paddle.sharding_stage 0 or 1"),
        (
            "sequence_parallel",
            tokens % workload.tp == 0,
            f"micro_batch × seq_len to be a multiple of tp {workload.tp}, which {tokens} is not",
        ),
        ("overlap", workload.dp > 1, "dp above 1"),
        ("overlap", pipelined or stage == 2, "a pipeline or paddle.sharding_stage=2"),
        # fleet adds up a tied weight's two gradients only once each has gone to its own owner.
        (
            "overlap",
            not (pipelined and stage == 1 and workload.model.tied),
            "paddle.sharding_stage=0 in a pipeline with tied embeddings",
        ),
        ("overlap", not options.sequence_parallel, "paddle.sequence_parallel off"),
        ("cpu_tuning", job.device.kind == "cpu", "--device cpu"),
    ]
    for option, met, need in needs:
        if getattr(options, option) and not met:
            yield f"paddle.{option} needs {need}; change that or leave the option out."
