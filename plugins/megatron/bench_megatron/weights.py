"""This rank's slice of the initial weights, for each of Megatron's parameters."""

import re
from collections.abc import Iterator

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel

from bench_specs import Weights

_PARTS = {
    "embedding.word_embeddings.": "embedding",
    "embedding.position_embeddings.": "positions",
    "input_layernorm.": "attention_norm",
    "self_attention.linear_qkv.": "qkv",
    "self_attention.linear_proj.": "o",
    "pre_mlp_layernorm.": "mlp_norm",
    "mlp.linear_fc1.": "up",
    "mlp.linear_fc2.": "down",
    "decoder.final_layernorm.": "final_norm",
    "output_layer.": "head",
    # Transformer Engine folds each norm into the linear layer that follows it.
    "self_attention.linear_qkv.layer_norm_": "attention_norm",
    "mlp.linear_fc1.layer_norm_": "mlp_norm",
}
_NAME = re.compile(r"(?:decoder\.layers\.(\d+)\.)?(.+)(weight|bias)")


def initial_values(
    model: GPTModel, weights: Weights
) -> Iterator[tuple[torch.nn.Parameter, torch.Tensor]]:
    """Each parameter with its fp32 value, made one at a time on the host."""
    for name, parameter in model.named_parameters():
        match = _NAME.fullmatch(name)
        if match is None or match[2] not in _PARTS:
            raise LookupError(f"Megatron built the parameter {name}, for which there is no weight")
        layer = model.decoder.layers[int(match[1])].layer_number - 1 if match[1] else None
        value = _slice(weights, _PARTS[match[2]], match[3], layer, len(parameter))
        if value.shape != parameter.shape:
            raise LookupError(f"Megatron's {name} is {parameter.shape}, not {value.shape}")
        yield parameter, value


def _slice(weights: Weights, part: str, kind: str, layer: int | None, rows: int) -> torch.Tensor:
    rank = parallel_state.get_tensor_model_parallel_rank()
    ranks = parallel_state.get_tensor_model_parallel_world_size()

    def whole(name: str) -> torch.Tensor:
        return torch.from_numpy(weights.part(f"{name}.{kind}", layer))

    def own(tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return tensor.chunk(ranks, dim)[int(rank)]

    if part in ("embedding", "head"):
        real = whole(part)[rank * rows : (rank + 1) * rows]
        padding = real.new_zeros(rows - len(real), real.shape[1])
        return torch.cat([real, padding]) if len(padding) else real
    if part == "qkv":  # For each KV head: its queries, its key, its value.
        groups = [whole(name).unflatten(0, (weights.model.kv_heads, -1)) for name in "qkv"]
        return own(torch.cat(groups, dim=1).flatten(0, 1))
    if part == "up":
        names = ("gate", "up") if weights.model.family == "llama" else ("up",)
        return torch.cat([own(whole(name)) for name in names])
    if part in ("o", "down") and kind == "weight":
        return own(whole(part), dim=1)
    return whole(part)
