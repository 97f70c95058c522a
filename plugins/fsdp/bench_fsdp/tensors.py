"""Plain tensors and DTensors handled alike, without the cost of importing DTensor."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def local(tensor: Any) -> Tensor:
    """The elements that this rank holds."""
    held: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return held


def splits(tensor: Any) -> list[tuple[int, int, int]]:
    """How a tensor is cut, as (dimension, pieces, this rank's piece); tp's cut before FSDP's."""
    cuts = [
        (placement.dim, tensor.device_mesh.size(axis), tensor.device_mesh.get_local_rank(axis))
        for axis, placement in enumerate(getattr(tensor, "placements", ()))
        if not placement.is_replicate()
    ]
    return cuts[::-1]


def held_bytes(tensors: Iterable[Tensor]) -> int:
    """The memory behind these tensors on this rank, padding included and shared storage once."""
    with torch.no_grad():
        storages = [local(tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
