"""Paddle's optimizer under fleet's wrappers, with its state made before the first step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)

from bench_paddle.clipping import Clip, square_sum
from bench_paddle.grid import Grid
from bench_paddle.kit import Kit
from bench_paddle.options import PaddleJob
from bench_paddle.sharding import SLICE, distribute
from bench_specs import OptimizerSpec


class Optimizer:
    def __init__(
        self,
        model: Any,
        job: PaddleJob,
        kit: Kit,
        grid: Grid,
        computing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        spec, mixed = job.workload.optimizer, job.workload.precision == "bf16"
        self._grid = grid
        self.clip = Clip(spec.clip, grid, computing)
        self.inner = wrapped = _update_rule(spec, model.parameters(), self.clip, mixed)
        if mixed:
            MixPrecisionLayer(model, kit.dtype)  # Its hooks add up the gradients in fp32.
            wrapped = MixPrecisionOptimizer(wrapped)
        self.sharding = sharding = distribute(model, wrapped, job, grid)

        self._counted = [weight for weight in sharding.parameters if self._counts(weight)]
        self.clip.counted = {sharding.held(weight).name for weight in self._counted}
        updated = [weight for weight in sharding.parameters if sharding.updates(weight)]
        block = paddle.base.framework.default_main_program().global_block()
        self.inner._create_accumulators(block, [sharding.held(weight) for weight in updated])
        if mixed:
            # Paddle makes its master weights from the bf16 ones, which are already rounded.
            for weight in updated:
                exact = sharding.cut(weight, kit.sources[weight.name]())
                self.master(weight).set_value(np.ascontiguousarray(exact))

    def _counts(self, weight: Tensor) -> bool:
        """Whether this rank's copy is the one, of all that the ranks hold alike, in a norm."""
        return (
            self.sharding.answers_for(weight)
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

    def weights(self) -> dict[str, Tensor]:
        return {weight.name: self.sharding.held(weight) for weight in self.sharding.parameters}

    def state(self) -> dict[str, Tensor]:
        slots = self.inner._accumulators.values()
        return {tensor.name: tensor for slot in slots for tensor in slot.values()}

    def param_norm(self) -> float:
        with paddle.no_grad():
            squares = [square_sum(self.master(weight)) for weight in self._counted]
            return float(self._grid.total(squares).item() ** 0.5)


def _update_rule(spec: OptimizerSpec, weights: list[Tensor], clip: Clip, mixed: bool) -> Any:
    if spec.name == "sgd":
        return paddle.optimizer.SGD(spec.lr, parameters=weights, grad_clip=clip)
    decayed = {weight.name for weight in weights if weight.ndim == 2}
    return paddle.optimizer.AdamW(
        spec.lr,
        *spec.betas,
        epsilon=spec.eps,
        parameters=weights,
        weight_decay=spec.weight_decay,
        apply_decay_param_fun=lambda name: name.removeprefix(SLICE) in decayed,
        grad_clip=clip,
        multi_precision=mixed,
    )
