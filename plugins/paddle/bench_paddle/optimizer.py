"""Paddle's optimizer under fleet's wrappers, with its state made before the first step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)

from bench_paddle.faults import DECAY_OF_SLICES
from bench_paddle.layers.parallel_layers import ParallelLayers
from bench_paddle.options import PaddleJob, choose
from bench_paddle.parallel.clipping import Clip, Gradients, square_sum
from bench_paddle.parallel.expert_parallel import ExpertParallel, is_expert_parallel
from bench_paddle.parallel.grid import Grid
from bench_paddle.parallel.sharding import SLICE_PREFIX, Replicated, distribute
from bench_specs import OptimizerSpec, PhaseTimer, waiting_phase


class Optimizer:
    def __init__(
        self,
        model: Any,
        job: PaddleJob,
        parallel: ParallelLayers,
        grid: Grid,
        timer: PhaseTimer,
    ) -> None:
        spec = job.workload.optimizer
        mixed = job.workload.arithmetic.is_mixed
        self._grid = grid
        self.parameters: list[Tensor] = [each for each in model.parameters() if each.trainable]
        self.frozen: list[Tensor] = [each for each in model.parameters() if not each.trainable]
        experts = [weight for weight in self.parameters if is_expert_parallel(weight)]
        replicated = [weight for weight in self.parameters if not is_expert_parallel(weight)]
        self.clip = Clip(spec.clip, timer.timed(waiting_phase(job.workload), grid.all_reduce))
        decayed = _decayed(spec, parallel)
        if DECAY_OF_SLICES.is_corrected(job):
            decayed |= {SLICE_PREFIX + name for name in decayed}
        self.inner = wrapped = _update_rule(spec, replicated, decayed, self.clip, mixed)
        if mixed:
            MixPrecisionLayer(model, parallel.config.dtype)  # Its hooks sum the gradients in fp32.
            wrapped = MixPrecisionOptimizer(wrapped)
        self.sharding = sharding = distribute(model, wrapped, job, grid)
        sharded = choose(job).sharding_stage > 0
        self._experts = ExpertParallel(experts, grid, job.workload.dp, sharded)
        if grid.expert_replicas:
            timer.time_calls("communication", self._experts, "reduce")
        if experts:
            self.inner._apply_optimize = self._experts.extend(self.inner._apply_optimize)

        self._counted = [weight for weight in self.parameters if self._is_counted(weight)]
        self.clip.counted = {sharding.held(weight).name for weight in self._counted}
        updated = [weight for weight in self.parameters if self.updates(weight)]
        block = paddle.base.framework.default_main_program().global_block()
        self.inner._create_accumulators(block, [sharding.held(weight) for weight in updated])
        if mixed:
            # Paddle makes its master weights from the bf16 ones, which are already rounded.
            for weight in updated:
                exact = parallel.initial_value(weight)
                if kept := sharding.flat_range(weight):
                    start, end = kept
                    own = exact.reshape(-1)[start:end]
                    exact = np.pad(own, (0, end - start - len(own)))
                self.master(weight).set_value(exact)

    def updates(self, weight: Tensor) -> bool:
        """Whether this rank updates the weight, and so holds its optimizer state."""
        return self._manager(weight).updates(weight)

    def _manager(self, weight: Tensor) -> ExpertParallel | Replicated:
        return self._experts if is_expert_parallel(weight) else self.sharding

    def _is_counted(self, weight: Tensor) -> bool:
        """Whether a global norm takes this rank's copy. Of equal copies, it takes exactly one."""
        return (
            self._manager(weight).counts_in_norm(weight)
            and (weight.is_distributed or self._grid.tensor_rank == 0)
            and getattr(weight, "is_firstly_shared", True)
        )

    def master(self, weight: Tensor) -> Tensor:
        """The fp32 values that this rank updates."""
        held = self.sharding.held(weight)
        return self.masters().get(held.name, held)

    def masters(self) -> dict[str, Tensor]:
        """The fp32 copies of bf16 weights, by the weight's name."""
        return dict(self.inner._master_weights)

    def moments(self, weight: Tensor) -> tuple[Tensor, Tensor] | None:
        """Adam's two moments of a weight that this rank updates. SGD has none."""
        if not isinstance(self.inner, paddle.optimizer.AdamW):
            return None
        held = self.sharding.held(weight)
        return (
            self.inner._get_accumulator_master("moment1", held),
            self.inner._get_accumulator_master("moment2", held),
        )

    @contextmanager
    def before_clipping(self, observer: Callable[[Gradients], None]) -> Iterator[None]:
        """While open, a step shows `observer` the reduced gradients that it is about to clip."""

        def observe_and_clip(gradients: Gradients) -> Gradients:
            observer(gradients)
            return self.clip(gradients)

        self.inner._grad_clip = observe_and_clip
        try:
            yield
        finally:
            self.inner._grad_clip = self.clip

    def weights(self) -> dict[str, Tensor]:
        """The trained ones. A resumed run reads the frozen ones as the first run did."""
        return {weight.name: self.sharding.held(weight) for weight in self.parameters}

    def state(self) -> dict[str, Tensor]:
        slots = self.inner._accumulators.values()
        return {tensor.name: tensor for slot in slots for tensor in slot.values()}

    def param_norm(self) -> float:
        with paddle.no_grad():
            squares = [square_sum(self.master(weight)) for weight in self._counted]
            return float(self._grid.total(squares).item() ** 0.5)


def _decayed(spec: OptimizerSpec, parallel: ParallelLayers) -> set[str]:
    """Paddle's names of the parameters that weight decay applies to."""
    return {name for name in parallel.contents if spec.decays(parallel.tensor_of(name))}


def _update_rule(
    spec: OptimizerSpec, weights: list[Tensor], decayed: set[str], clip: Clip, mixed: bool
) -> Any:
    if spec.name == "sgd":
        return paddle.optimizer.SGD(spec.lr, parameters=weights, grad_clip=clip)
    return paddle.optimizer.AdamW(
        spec.lr,
        *spec.betas,
        epsilon=spec.eps,
        parameters=weights,
        weight_decay=spec.weight_decay,
        apply_decay_param_fun=lambda name: name in decayed,
        grad_clip=clip,
        multi_precision=mixed,
    )
