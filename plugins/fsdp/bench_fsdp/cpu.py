"""FSDP2's collectives for a CPU. It changes where buffers come from and how they travel.

FSDP takes a fresh buffer for each collective, counting on a caching allocator, and gloo then copies
it. glibc seldom reuses such aligned blocks, so a sharded rank would outgrow an unsharded one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

NOTE = "bench_fsdp.cpu ran FSDP2's collectives in place, since gloo would copy their buffers."


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """NumPy asks malloc for no alignment, so a freed buffer serves the next of its size."""
        memory = np.empty(math.prod(size) * dtype.itemsize, np.uint8)
        return torch.from_numpy(memory).view(dtype).view(*size)


class AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        """FSDP's input is this rank's slice of the output already."""
        for rank, part in enumerate(output_tensor.chunk(group.size())):
            dist.broadcast(part, group=group, group_src=rank)


class ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any
    ) -> None:
        """The all-reduce that gloo would run on a copy; FSDP has no further use for the input."""
        dist.all_reduce(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
