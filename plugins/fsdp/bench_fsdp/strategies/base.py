"""A stage's model with no data parallelism, and what the strategies override."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from bench_fsdp.grid import Grid
from bench_fsdp.loading import materialize
from bench_fsdp.model import Transformer
from bench_fsdp.options import FsdpOptions
from bench_fsdp.tensors import DTYPES, splits
from bench_specs import TrainerContext


class Part:
    """One stage of the model on this rank, ready to train."""

    def __init__(self, model: Transformer, context: TrainerContext[FsdpOptions], grid: Grid):
        self.model, self.job, self.weights, self.grid = model, context.job, context.weights, grid
        self.compute_dtype = DTYPES[self.job.workload.precision]
        self.reduce_dtype = DTYPES[self.job.options.reduce_dtype]
        self.notes: list[str] = []
        self.module = self.wrap()
        """What to call: the model, or the wrapper round it."""
        # Taken now: while FSDP has a unit gathered, the model shows stand-ins.
        self.parameters = dict(model.named_parameters())

    def wrap(self) -> nn.Module:
        """Give the meta model its weights, and return what to call."""
        materialize(self.model, self.weights, self.grid.device)
        if self.compute_dtype != torch.float32:
            self.model.autocast = self.compute_dtype
        return self.model

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds a forward and backward pass. A pipeline schedule does this by itself."""
        return nullcontext()

    def reshard(self) -> None:
        """Free what a forward pass with no backward pass has left gathered."""

    def pieces(self, parameter: nn.Parameter) -> int:
        """Into how many shards the parameter is cut."""
        return math.prod(pieces for _, pieces, _ in splits(parameter))

    def settings(self) -> dict[str, Any]:
        return {"data_parallel": "none"}
