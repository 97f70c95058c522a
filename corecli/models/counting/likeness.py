"""The nearest of bench's own architectures to a traced one, for the estimate's formulas."""

from functools import lru_cache
from typing import Any

from bench_specs import ModelSpec
from bench_specs.kit.any_model.own_configs import config_keys
from bench_specs.model import LatentAttention
from bench_specs.trace import TracedPart, TracedTensor

_COMPOSED_GELUS = ("gelu_new", "gelu_fast")
"""transformers writes these out in plain operators, as it does GPT-2's."""


def likeness(model: ModelSpec) -> ModelSpec:
    """The model, with the family, the latents and the shared experts that its trace shows.

    It keeps the trace, and is no model to be trained.
    """
    return _of_traced(model) if model.trace else model


@lru_cache(maxsize=16)
def _of_traced(model: ModelSpec) -> ModelSpec:
    assert model.trace is not None
    config = config_keys(model)
    layers = model.trace.kinds
    changes: dict[str, Any] = {"family": "llama", "latent_attention": _latents(model, config)}
    if all(_is_like_gpt2(model, layer) for layer in layers):
        activation = config.get("activation_function") or config.get("hidden_act")
        changes["family"] = "gpt2"
        changes["activation"] = "gelu_tanh" if activation in _COMPOSED_GELUS else "gelu"
    if experts := model.experts:
        shared = max(
            sum(each.size for each in _mlp_matrices(layer) if "shared" in each.name)
            for layer in layers
        )
        groups = config.get("n_group") or 1
        changes["experts"] = experts.model_copy(
            update={
                "shared": round(shared / (3 * model.hidden * experts.ffn)),
                "groups": groups,
                "active_groups": config.get("topk_group") or groups,
            }
        )
    return model.model_copy(update=changes)


def _is_like_gpt2(model: ModelSpec, layer: TracedPart) -> bool:
    """Whether it has LayerNorms, and an MLP with no gate."""
    biased_norms = any(each.role == "norm" and each.name.endswith("bias") for each in layer.tensors)
    weights = sum(each.size for each in _mlp_matrices(layer))
    return biased_norms and weights == 2 * model.hidden * model.ffn


def _mlp_matrices(layer: TracedPart) -> list[TracedTensor]:
    return [
        each
        for each in layer.tensors
        if each.uses and "attn" not in each.name and "attention" not in each.name
    ]


def _latents(model: ModelSpec, config: dict[str, Any]) -> LatentAttention | None:
    """transformers' classes with latent attention all take DeepSeek's keys."""
    sizes = [config.get(key) for key in ("kv_lora_rank", "qk_rope_head_dim", "v_head_dim")]
    if not all(sizes) or model.kv_heads != model.heads:
        return None
    named = dict(zip(("kv_rank", "rope_dim", "value_dim"), sizes, strict=True))
    return LatentAttention.model_validate(named | {"q_rank": config.get("q_lora_rank") or None})
