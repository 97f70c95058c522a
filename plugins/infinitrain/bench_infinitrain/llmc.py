"""Weights and tokens in llm.c's file formats."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench_specs import Batch, Weights, Workload

_GPT2_FP32 = (20240326, 3)
_TOKENS_32_BITS = (20240801, 7)
_LAYER = (("attention_norm",), ("q", "k", "v"), ("o",), ("mlp_norm",), ("up",), ("down",))


def _header(*values: int) -> bytes:
    return np.array(values, "<i4").tobytes().ljust(1024, b"\0")


def write_weights(weights: Weights, path: Path) -> None:
    """Each kind of tensor for all layers in turn, matrices as [outputs, inputs]."""
    model = weights.model
    names: list[tuple[str, int | None]] = [("embedding.weight", None), ("positions.weight", None)]
    for parts in _LAYER:
        for kind in ("weight", "bias"):
            names += [(f"{part}.{kind}", layer) for layer in range(model.layers) for part in parts]
    names += [("final_norm.weight", None), ("final_norm.bias", None)]
    shape = (model.max_positions, model.vocab, model.layers, model.heads, model.hidden, model.vocab)
    with path.open("wb") as file:
        file.write(_header(*_GPT2_FP32, *shape))
        for name, layer in names:
            file.write(weights.part(name, layer).astype("<f4", copy=False).tobytes())


def write_tokens(samples: Callable[[int, int], Batch], workload: Workload, path: Path) -> None:
    """A last row holds the last label; InfiniTrain takes whole rows, and trains on all but one."""
    size, length = workload.global_batch, workload.seq_len
    with path.open("wb") as file:
        file.write(_header(*_TOKENS_32_BITS, (workload.steps * size + 1) * length))
        for step in range(workload.steps):
            batch = samples(step * size, size)
            file.write(batch.inputs.astype("<u4").tobytes())
        file.write(np.full(length, batch.labels[-1, -1], "<u4").tobytes())
