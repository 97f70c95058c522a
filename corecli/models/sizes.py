"""How many weights each part of a model has."""

from dataclasses import astuple, dataclass
from typing import Self

from bench_specs import ModelSpec


@dataclass(frozen=True)
class Size:
    parameters: int = 0
    matmul: int = 0
    """Weights that every token is multiplied by; of routed experts, only those it visits."""
    routed: int = 0
    """The parameters that are in routed experts."""
    replicated: int = 0
    """The parameters that tensor parallelism does not split."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: int) -> Self:
        return type(self)(*(count * times for count in astuple(self)))


def embedding_size(model: ModelSpec) -> Size:
    """Tables are looked up, not multiplied."""
    positions = model.max_positions * model.hidden if model.family == "gpt2" else 0
    return Size(model.vocab * model.hidden + positions, replicated=positions)


def head_size(model: ModelSpec) -> Size:
    """With the final norm. Each MTP layer's prediction goes through the same head."""
    matrix = model.vocab * model.hidden
    return _norm(model) + Size(0 if model.tied else matrix, matrix * (1 + model.mtp_layers))


def layer_size(model: ModelSpec, layer: int) -> Size:
    return _norm(model) + _attention(model) + _norm(model) + _feed_forward(model, layer)


def mtp_size(model: ModelSpec) -> Size:
    """A layer like the last one, three norms, and a projection of two joined states."""
    joining = _linear(2 * model.hidden, model.hidden)
    return layer_size(model, model.layers - 1) + joining + _norm(model) * 3


def is_sparse(model: ModelSpec, layer: int) -> bool:
    return model.experts is not None and layer >= model.experts.dense_layers


def value_dim(model: ModelSpec) -> int:
    return model.latent_attention.value_dim if model.latent_attention else model.head_dim


def _attention(model: ModelSpec) -> Size:
    hidden, queries, bias = model.hidden, model.heads * model.head_dim, model.qkv_bias
    size = _linear(model.heads * value_dim(model), hidden, model.output_bias)
    if model.qk_norm:
        size += _unsplit(2 * model.head_dim)
    latent = model.latent_attention
    if latent is None:
        return size + _linear(hidden, queries + 2 * model.kv_heads * model.head_dim, bias)
    if latent.q_rank is None:
        size += _linear(hidden, queries)
    else:
        size += _linear(hidden, latent.q_rank, bias) + _unsplit(latent.q_rank)
        size += _linear(latent.q_rank, queries)
    expanded = model.heads * (model.head_dim - latent.rope_dim + latent.value_dim)
    size += _linear(hidden, latent.kv_rank + latent.rope_dim, bias) + _unsplit(latent.kv_rank)
    return size + _linear(latent.kv_rank, expanded)


def _feed_forward(model: ModelSpec, layer: int) -> Size:
    experts = model.experts
    if experts is None or not is_sparse(model, layer):
        return _mlp(model, model.ffn)
    one = _mlp(model, experts.ffn)
    routed = experts.count * one.parameters
    size = Size(routed + experts.shared * one.parameters, routed=routed)
    size += Size(matmul=(experts.active + experts.shared) * one.matmul)
    # The router is a parameter but, as in Megatron's figures, counts for no FLOPs.
    return size + _unsplit(experts.count * model.hidden)


def _mlp(model: ModelSpec, width: int) -> Size:
    inner = width if model.family == "gpt2" else 2 * width  # Gate and up.
    bias = model.mlp_bias
    return _linear(model.hidden, inner, bias) + _linear(width, model.hidden, bias)


def _linear(inputs: int, outputs: int, bias: bool = False) -> Size:
    return Size(inputs * outputs + bias * outputs, inputs * outputs)


def _norm(model: ModelSpec) -> Size:
    return _unsplit(model.hidden * (2 if model.family == "gpt2" else 1))


def _unsplit(parameters: int) -> Size:
    return Size(parameters, replicated=parameters)
