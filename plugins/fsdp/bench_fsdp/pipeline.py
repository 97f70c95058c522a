"""A step through `torch.distributed.pipelining`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
)

from bench_fsdp.grid import Grid
from bench_fsdp.options import FsdpOptions, schedule
from bench_fsdp.strategies.base import Part
from bench_fsdp.tensors import local
from bench_specs import BenchError, PhaseTimer, TrainerContext
from bench_specs.timer import Phase


class _TimedStage(PipelineStage):
    """The schedules send and receive outside these methods, so no wait is counted."""

    def __init__(self, part: Part, timer: PhaseTimer) -> None:
        workload, stage = part.job.workload, part.model.stage
        length = workload.seq_len // (workload.tp if part.job.options.sequence_parallel else 1)
        # Given the shapes, torch needs no trial pass to find them.
        with torch.device("meta"):
            tokens = torch.empty(workload.micro_batch, workload.seq_len, dtype=torch.int64)
            hidden = torch.empty(
                (workload.micro_batch, length, workload.model.hidden),
                dtype=torch.float32 if part.model.autocast else part.compute_dtype,
                requires_grad=True,
            )
            loss = torch.empty((), requires_grad=True)
        super().__init__(
            part.module,
            stage.index,
            len(part.job.layout.stages),
            part.grid.device,
            input_args=tokens if stage.embedding else hidden,
            output_args=loss if stage.head else hidden,
            group=part.grid.mesh.get_group("pp"),
        )
        self._timer = timer

    def _phase(self, name: Phase) -> AbstractContextManager[None]:
        return self._timer.phase(name) if self.has_backward else nullcontext()

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self._phase("forward"):
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self._phase("backward"):
            return super().backward_one_chunk(*args, **kwargs)

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        with self._phase("backward"):
            super().perform_reduce_grad(grad_scale_factor)


class Pipeline:
    """This rank's stages under their schedule."""

    def __init__(self, parts: Sequence[Part], context: TrainerContext[FsdpOptions], grid: Grid):
        if not hasattr(PipelineStage, "perform_reduce_grad"):
            raise BenchError(f"torch {torch.__version__} is too old for pp; install torch 2.13.")
        job = context.job
        stages: Any = [_TimedStage(part, context.timer) for part in parts]
        kind: Any = {
            "1f1b": Schedule1F1B,
            "gpipe": ScheduleGPipe,
            "interleaved": ScheduleInterleaved1F1B,
        }[schedule(job)]
        self.schedule = kind(
            stages if job.workload.vpp > 1 else stages[0],
            job.workload.micro_batches,
            loss_fn=self._scale_loss,
            scale_grads=False,
        )
        self._first, self._device = parts[0].model.stage.embedding, grid.device
        self._scale = 1.0
        self._losses: list[Tensor] = []
        self._tied = _tied_copy(parts, grid) if job.workload.model.tied else None

    def run(self, batches: Sequence[tuple[Tensor, Tensor]], scale: float | None) -> list[Tensor]:
        """The summed loss of each micro-batch, on the head's rank.

        With a `scale`, it also leaves the gradients of `scale` times their sum.
        """
        inputs, labels = (torch.cat(column) for column in zip(*batches, strict=True))
        self._scale, self._losses = scale or 1.0, []
        run = self.schedule.eval if scale is None else self.schedule.step
        run(*[inputs] * self._first, labels=labels, target=labels, return_outputs=False)
        return self._losses

    def _scale_loss(self, loss: Tensor, _labels: Tensor) -> Tensor:
        self._losses.append(loss.detach())
        return loss * self._scale

    @torch.no_grad()
    def sum_tied_gradients(self) -> None:
        """Both copies get the sum, and so take the same update. Under tp, once both are split."""
        if self._tied is None:
            return
        weight, ends = self._tied
        gradient = local(weight.grad)
        total = gradient.to(self._device)  # The same tensor, unless it is offloaded.
        dist.all_reduce(total, group=ends)
        gradient.copy_(total)


def _tied_copy(parts: Sequence[Part], grid: Grid) -> tuple[Tensor, dist.ProcessGroup] | None:
    """This rank's copy of the tied weight, and the group that it forms with the other's rank."""
    pairs = grid.mesh.mesh[[0, -1]].flatten(1).T.tolist()
    ends, _ = dist.new_subgroups_by_enumeration(pairs)
    for part in parts:
        for name in ("tok_embeddings.weight", "lm_head.weight"):
            if name in part.parameters:
                return part.parameters[name], ends
    return None
