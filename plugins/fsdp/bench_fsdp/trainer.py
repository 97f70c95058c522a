"""The trainer that bench's loop drives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from bench_fsdp.grid import Grid
from bench_fsdp.optimizer import StageOptimizers
from bench_fsdp.options import FsdpOptions, compiles, replicas
from bench_fsdp.strategies import build_stage_module
from bench_fsdp.strategies.base import StageModule
from bench_specs import (
    Batch,
    Built,
    Profiler,
    RoutingTotals,
    StepOutput,
    TrainerContext,
    waiting_phase,
)
from bench_specs.fp8_check import Product
from bench_specs.kit.torch_packing import Packing
from bench_specs.sampling import Sampler
from bench_specs.torch_model import ModelRecorder, routing_totals
from bench_specs.torch_model.describing import dtypes_by_role, memory_metrics, model_settings
from bench_specs.torch_model.fp8 import ProductRecorder, compile_products
from bench_specs.torch_shards import held_bytes
from bench_specs.torch_support import barrier, choose_cpu_matmul

if TYPE_CHECKING:
    from bench_fsdp.pipeline import Pipeline

Placed = tuple[Tensor, Tensor, Packing | None]


class FsdpTrainer:
    """One rank's stages and optimizers. Without ep, a step waits for the device only at its end."""

    def __init__(self, context: TrainerContext[FsdpOptions]) -> None:
        self._job = context.job
        self._timer = context.timer
        workload = context.job.workload
        self._grid = grid = Grid.join(context)
        tuned = grid.device.type == "cpu" and context.job.options.cpu_tuning is not False
        self._tuning = {"matmul": choose_cpu_matmul(workload)} if tuned else {}
        held = context.job.layout.of_rank(grid.rank("pp"), workload.pp)
        self._stages = [build_stage_module(stage, context, grid) for stage in held]
        for stage in self._stages:
            if "activation" in stage.compiled:
                stage.compiled += compile_products(stage.model)
        self._optimizers = StageOptimizers(self._stages, workload, grid)
        self._recorders = list(map(self._make_recorder, self._stages, self._optimizers.per_stage))
        self._has_optimizer_state = False
        self._pipeline: Pipeline | None = None
        if workload.pp > 1:
            from bench_fsdp import pipeline

            self._pipeline = pipeline.Pipeline(self._stages, context, grid)

    def describe(self) -> Built:
        grid = self._grid
        stage = self._stages[0]
        optimizer = self._optimizers.per_stage[0]
        parameters = self._optimizers.parameters
        master = self._optimizers.trained[0].dtype
        frozen = [each for each in parameters if not each.requires_grad]
        dtypes = dtypes_by_role(
            self._job.workload,
            compute=stage.compute_dtype,
            master=master,
            reduction=stage.reduce_dtype,
            frozen=frozen,
        )
        settings = stage.settings()
        settings |= model_settings([held.model for held in self._stages], stage.compiled)
        settings["fused_optimizer"] = bool(optimizer.defaults["fused"])
        settings |= self._tuning
        if self._pipeline:
            settings["schedule"] = type(self._pipeline.schedule).__name__
        notes = list(stage.notes)
        experts = [each for held in self._stages for each in held.model.routed_experts()]
        if experts and grid.size("tp") > 1:
            notes.append("Every tp rank runs the routed experts whole; ep would divide them.")
        if grid.context_group:
            settings["context_parallel"] = "all-to-all over heads"
        if grid.device.type == "cpu":
            notes.append("On a CPU the gradient norm is an exact sum, in place of torch's own.")
            if self._job.options.cpu_offload:
                notes.append("On a CPU, cpu_offload runs but has nothing to move.")
        return Built(
            world_size=dist.get_world_size(),
            data_rank=grid.data_rank,
            pipeline_rank=grid.rank("pp"),
            tensor_rank=grid.rank("tp"),
            context_rank=grid.context_group.rank() if grid.context_group else None,
            experts=list(experts[0].held) if experts else None,
            layers=[int(index) for stage in self._stages for index in stage.model.layers],
            parameters=held_bytes(self._optimizers.trained) // master.itemsize
            + held_bytes(frozen) // stage.compute_dtype.itemsize,
            dtypes=dtypes,
            settings=settings,
            notes=notes,
        )

    def metrics(self) -> dict[str, float]:
        optimizers = self._optimizers
        return memory_metrics(optimizers.parameters, optimizers.per_stage, self._grid.device)

    def place(self, batch: Batch) -> Placed:
        device = self._grid.device
        sequence = self._stages[0].model.sequence
        inputs, labels = torch.from_numpy(batch.inputs), torch.from_numpy(batch.labels)
        packing = Packing.of(batch, device)
        return sequence.cut(inputs).to(device), sequence.cut(labels).to(device), packing

    def train_step(self, batches: Sequence[Placed], lr: float, loss_tokens: int) -> StepOutput:
        workload = self._job.workload
        for stage in self._stages:
            stage.model.balancing.clear()
        # Every strategy averages gradients over the replicas, and the loss is a sum over them.
        losses = self._run_micro_batches(batches, scale=replicas(workload) / loss_tokens)
        with self._timer.phase("backward"):
            for stage in self._stages:
                stage.finish_gradients()
        if self._pipeline:
            with self._timer.phase("idle"):
                self._pipeline.sum_tied_gradients()
        for recorder in self._recorders:
            recorder.record_gradients()
        with self._timer.phase("optimizer"):
            squares = self._optimizers.gradient_squares()
            with self._timer.phase(waiting_phase(workload)):
                totals = self._sum_over_ranks(losses, squares)
            self._optimizers.step(lr, totals[1].sqrt())
        self._has_optimizer_state = bool(workload.optimizer.rule.state)
        loss, squared_norm = totals.tolist()
        return StepOutput(loss / workload.tp / loss_tokens, squared_norm**0.5)

    def compiles(self) -> bool:
        return bool(compiles(self._job))

    def rehearse(self, batches: Sequence[Placed], loss_tokens: int) -> None:
        self._run_micro_batches(batches, scale=1 / loss_tokens)
        for stage, optimizer in zip(self._stages, self._optimizers.per_stage, strict=True):
            stage.finish_gradients()
            optimizer.zero_grad()

    def evaluate(self, batches: Sequence[Placed], loss_tokens: int) -> float:
        with torch.no_grad():
            losses = self._run_micro_batches(batches, scale=None)
        for stage in self._stages:
            stage.reshard()
        return self._sum_over_ranks(losses).item() / self._job.workload.tp / loss_tokens

    def param_norm(self) -> float:
        return self._sum_over_ranks(self._optimizers.weight_squares()).sqrt().item()

    def mark_real_tokens(self, real: Sequence[NDArray[np.bool_]]) -> None:
        for stage in self._stages:
            stage.model.balancing.mark_real_tokens(real, self._grid.device)

    def routing_totals(self) -> RoutingTotals:
        stages = [stage.model.balancing for stage in self._stages]
        return routing_totals(stages, self._job.workload, self._grid.device)

    def sample_state(self, sampler: Sampler) -> None:
        for recorder in self._recorders:
            recorder.sample_state(sampler)

    @contextmanager
    def watch_step(self, sampler: Sampler) -> Iterator[None]:
        with ExitStack() as stack:
            for recorder in self._recorders:
                stack.enter_context(recorder.watch_step(sampler))
            yield

    def unconverted(self) -> Mapping[tuple[str, int], str]:
        return self._products().unconverted()

    def watch_products(self, record: Callable[[Product], None]) -> AbstractContextManager[None]:
        return self._products().watch_products(record)

    def profiler(self) -> Profiler:
        from bench_specs.torch_profiler import TorchProfiler

        return TorchProfiler(self._grid.device)

    def save(self, folder: Path) -> None:
        from bench_fsdp import checkpoint

        checkpoint.save(self._modules_and_optimizers(), folder, self._has_optimizer_state)

    def load(self, folder: Path) -> None:
        from bench_fsdp import checkpoint

        self._has_optimizer_state = checkpoint.load(self._modules_and_optimizers(), folder)

    def barrier(self) -> None:
        barrier(self._grid.device)

    def close(self) -> None:
        dist.destroy_process_group()

    def _products(self) -> ProductRecorder:
        models = [stage.model for stage in self._stages]
        return ProductRecorder(models, compiles_layers=compiles(self._job) is True)

    def _make_recorder(self, stage: StageModule, optimizer: torch.optim.Optimizer) -> ModelRecorder:
        tp_shard = (self._grid.size("tp"), self._grid.rank("tp"))
        return ModelRecorder(
            stage.model,
            optimizer,
            parameters=stage.parameters,
            flat_shards=stage.flat_shards(),
            sequence_shard=tp_shard if self._job.options.sequence_parallel else (1, 0),
        )

    def _run_micro_batches(self, batches: Sequence[Placed], scale: float | None) -> list[Tensor]:
        """Each micro-batch's summed loss; with a `scale`, also the gradients of the scaled sum."""
        with self._tensor_parallel():
            if self._pipeline:
                return self._pipeline.run(batches, scale)
            stage = self._stages[0]
            if scale is None:
                return [stage.module(*batch) for batch in batches]
            losses = []
            for number, batch in enumerate(batches, 1):
                with stage.micro_batch(last=number == len(batches)):
                    with self._timer.phase("forward"):
                        loss = stage.module(*batch)
                    with self._timer.phase("backward"):
                        (loss * scale).backward()
                losses.append(loss.detach())
            return losses

    def _tensor_parallel(self) -> AbstractContextManager[None]:
        if self._job.workload.tp == 1:
            return nullcontext()
        from bench_specs.kit.torch_tensor_parallel import tensor_parallel_step

        return tensor_parallel_step(self._optimizers.parameters)

    def _sum_over_ranks(self, *sums: Sequence[Tensor]) -> Tensor:
        """The total of each list of scalars over all ranks, in one collective."""
        device = self._grid.device
        # Not every accelerator's collectives take float64.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        totals = torch.zeros(len(sums), dtype=dtype, device=device)
        for total, terms in zip(totals, sums, strict=True):
            if terms:
                total.copy_(torch.stack(list(terms)).sum(dtype=dtype))
        if dist.get_world_size() > 1:
            dist.all_reduce(totals)
        return totals

    def _modules_and_optimizers(self) -> list[tuple[nn.Module, torch.optim.Optimizer]]:
        modules = [stage.module for stage in self._stages]
        return list(zip(modules, self._optimizers.per_stage, strict=True))
