"""Megatron-LM's dump of its arguments, as bench's keys."""

from collections.abc import Mapping
from typing import Any

_KEYS = {
    "devices": "world_size",
    "seq_len": "seq_length",
    "global_batch": "global_batch_size",
    "micro_batch": "micro_batch_size",
    "dp": "data_parallel_size",
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
}
_SHAPE = {
    "vocab": "vocab_size",
    "hidden": "hidden_size",
    "layers": "num_layers",
    "heads": "num_attention_heads",
    "head_dim": "kv_channels",
    "ffn": "ffn_hidden_size",
    "max_positions": "max_position_embeddings",
}
# With any of these, the model is not one that the arguments below describe.
_OTHER_MODELS = (
    *("multi_latent_attention", "mtp_num_layers", "window_size", "glu_activation"),
    *("moe_shared_expert_intermediate_size", "experimental_attention_variant", "quick_geglu"),
)


def workload_keys(arguments: Mapping[str, str]) -> dict[str, Any]:
    keys: dict[str, Any] = _counts(arguments, _KEYS)
    if "world_size" in arguments:
        lower = [name for name in ("fp8", "bf16", "fp16") if _on(arguments, name)]
        keys["precision"] = lower[0] if lower else "fp32"
    if keys.get("dp", 0) * keys.get("tp", 1) * keys.get("pp", 1) * keys.get("cp", 1) != keys.get(
        "devices"
    ):
        keys.pop("dp", None)  # A fork has an axis of its own.
    if kind := arguments.get("building"):
        shape = _counts(arguments, _SHAPE)
        name = f"{kind}, {shape.get('layers', '?')} layers of {shape.get('hidden', '?')}"
        keys["model"] = {"name": name} | (_gpt(arguments, shape) if kind == "GPT" else {})
    return keys


def _gpt(arguments: Mapping[str, str], shape: dict[str, Any]) -> dict[str, Any]:
    """ModelSpec's fields, or none where the model is of neither family."""
    gated, biased = _on(arguments, "swiglu"), arguments.get("add_bias_linear") != "False"
    rotary = "rope" in arguments.get("position_embedding_type", "")
    rotary |= _on(arguments, "use_rotary_position_embeddings")
    rms = arguments.get("normalization", "").lower() == "rmsnorm"
    if not gated == rotary == rms or any(_on(arguments, name) for name in _OTHER_MODELS):
        return {}
    groups = _counts(arguments, {"kv_heads": "num_key_value_heads"})
    if _on(arguments, "group_query_attention"):
        groups = _counts(arguments, {"kv_heads": "num_query_groups"})
    fields = shape | groups | {"family": "llama" if gated else "gpt2"}
    fields |= {"tied": not _on(arguments, "untie_embeddings_and_output_weights")}
    fields |= {"output_bias": biased, "mlp_bias": biased, "qk_norm": _on(arguments, "qk_layernorm")}
    fields["qkv_bias"] = biased or _on(arguments, "add_qkv_bias")
    if arguments.get("num_experts", "None") not in ("None", "[1]", "1"):
        names = {"count": "num_experts", "active": "moe_router_topk", "ffn": "moe_ffn_hidden_size"}
        if arguments.get("moe_layer_freq", "1") != "1":
            return {}
        fields["experts"] = {"ffn": shape.get("ffn")} | _counts(arguments, names)
    return fields


def _counts(arguments: Mapping[str, str], names: Mapping[str, str]) -> dict[str, int]:
    values = {key: arguments.get(name, "") for key, name in names.items()}
    return {key: int(text) for key, text in values.items() if text.isdecimal() and int(text)}


def _on(arguments: Mapping[str, str], name: str) -> bool:
    return arguments.get(name, "None") not in ("None", "False", "0")
