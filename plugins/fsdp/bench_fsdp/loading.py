"""Fills a meta model with the initial weights, a tensor at a time."""

import torch
from torch import Tensor

from bench_fsdp.model import Transformer
from bench_fsdp.tensors import local, splits
from bench_specs import Weights

_PARTS = {"tok_embeddings": "embedding", "norm": "final_norm", "lm_head": "head"}


def materialize(model: Transformer, weights: Weights, device: torch.device) -> None:
    model.to_empty(device=device)
    model.tie()
    for name, parameter in model.named_parameters():
        fill(parameter, name, weights)


@torch.no_grad()
def fill(parameter: Tensor, name: str, weights: Weights) -> None:
    """Copy in this rank's shard of the weight `name`. No rank talks to another."""
    *path, part, kind = name.split(".")
    layer = int(path[1]) if path else None
    values = torch.from_numpy(weights.part(f"{_PARTS.get(part, part)}.{kind}", layer))
    for dim, pieces, piece in splits(parameter):
        # As torch.chunk cuts: the last pieces are short, or empty.
        size = -(-values.shape[dim] // pieces)
        values = values[(slice(None),) * dim + (slice(piece * size, (piece + 1) * size),)]
    local(parameter).copy_(values)
