"""Clipping by the global norm, with the kernels of Paddle's own clips.

Those keep the norm to themselves, and fleet puts a different one in place for each kind of
parallelism. This one stays, and needs one collective.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import paddle
from paddle import Tensor
from paddle.nn import clip

from bench_paddle.grid import Grid, local_sum

Gradients = list[tuple[Tensor, Tensor]]


class Clip(clip.GradientClipBase):  # type: ignore[misc]
    def __init__(
        self, limit: float, grid: Grid, computing: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__()
        self._limit, self._grid, self._computing = limit, grid, computing
        self.counted: set[str] = set()
        """The tensors that this rank, and no other, adds to a norm."""
        self.norm: Tensor = None
        """The last step's, before clipping."""

    def __call__(self, gradients: Gradients) -> Gradients:
        with self._computing():
            squares = local_sum(
                [square_sum(grad) for weight, grad in gradients if weight.name in self.counted]
            )
        self.norm = self._grid.add_up(squares).sqrt()
        if self._limit:
            with self._computing():
                factor = (self._limit / self.norm.clip(min=self._limit)).astype(paddle.float32)
                for _, grad in gradients:
                    grad.multiply_(factor)
        return gradients


def square_sum(tensor: Tensor) -> Tensor:
    return clip._squared_l2_norm(tensor)
