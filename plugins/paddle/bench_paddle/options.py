"""The options under `plugins.paddle`, and what those left open come to."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt

from bench_specs import FrameworkOptions, Job, Words


class PaddleOptions(FrameworkOptions):
    """Options of Paddle's fleet."""

    script: str | None = None
    """Run this script on PaddleNLP's Trainer, such as its `run_pretrain.py`, and read its log."""
    args: Words = ()
    """More arguments for `script`. They replace bench's own."""
    sharding_stage: Annotated[int, Field(ge=0, le=3)] = 1
    """What is divided over dp: 0 nothing, 1 the optimizer state, 2 the gradients too, 3 the
    weights too."""
    sequence_parallel: bool = False
    """Split the norms and the residual stream by token, over the tp ranks."""
    overlap: bool = False
    """Reduce gradients over dp during the backward pass: in a pipeline, or at sharding stage 2."""
    fused_kernels: bool | None = None
    """Use Paddle's fused RMSNorm, RoPE and attention kernels. Default: on CUDA."""
    vocab_multiple: PositiveInt | None = None
    """Pad each tp rank's vocabulary to a multiple of this. Default: 128 on a GPU, 1 on a CPU."""
    cpu_tuning: bool | None = None
    """Turn Paddle's stride kernels off, and MKL's AVX code on for AMD. Default: on a CPU."""


PaddleJob = Job[PaddleOptions]


@dataclass(frozen=True)
class Choices:
    """The options whose effect follows from the job, with those filled in."""

    sharding_stage: int
    """0 for a single replica, which has nobody to share with."""
    fused_kernels: bool
    vocab_multiple: int
    cpu_tuning: bool


def choose(job: PaddleJob) -> Choices:
    options, cpu = job.options, job.device.kind == "cpu"
    return Choices(
        sharding_stage=options.sharding_stage if job.workload.dp > 1 else 0,
        fused_kernels=_or(options.fused_kernels, job.device.kind == "cuda"),
        vocab_multiple=options.vocab_multiple or (1 if cpu else 128),
        cpu_tuning=_or(options.cpu_tuning, cpu),
    )


def _or(asked: bool | None, default: bool) -> bool:
    return default if asked is None else asked
