"""The bytes that a part keeps from one micro-batch's forward pass for its backward pass.

For GPT in 16 bits with dropout, a layer's add up to the T·b·h·(10 + 24/t + 5aT/(ht)) of
Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models".
"""

import math
from typing import NamedTuple

from bench_specs import Execution
from corecli.estimate.parts import FP32_BYTES, Part, Setting
from corecli.layout.execution import as_in_transformers

_MASK_BYTES = 1


class Activation(NamedTuple):
    """What an MLP's activation takes, in tensors as wide as the MLP."""

    kept: int
    """With its output, which the next product keeps."""
    traffic: int
    """Read and written in the forward pass."""


def activation_of(setting: Setting) -> Activation:
    execution = setting.execution
    if setting.model.family != "gpt2":
        return Activation(3, 3) if execution.fused_activation else Activation(4, 5)
    if execution.composed_gelu and setting.model.activation == "gelu_tanh":
        return Activation(5, 18)  # It is eight operators.
    return Activation(2, 2)


def layer_bytes(setting: Setting, part: Part) -> float:
    """Under selective recomputation, without the scores. Full recomputation is the caller's."""
    trace = setting.model.trace
    attends = (
        trace is None
        or trace.layer(part.layer).attention
        or not trace.layer(part.layer).saved_bytes
    )
    scores = score_bytes(setting) if attends and setting.workload.recompute != "selective" else 0
    scores *= setting.workload.tp / setting.attention_ranks(part)
    return _by_formula(setting, part) * traced_share(setting, part) + scores


def traced_share(setting: Setting, part: Part) -> float:
    """What a traced layer keeps, over what the formulas give the likest of bench's own layers.

    The trace knows the architecture, and the formulas know what other kernels and splits change.
    """
    workload = setting.workload
    trace = workload.model.trace
    if trace is None or not (saved := trace.layer(part.layer).saved_bytes):
        return 1.0
    unsplit = dict.fromkeys(workload.axes, 1) | {"precision": "bf16"}
    if split := setting.planned_split(part):
        # A plan may leave whole much that the formulas would divide.
        saved -= round(split.saved_bytes * (1 - 1 / workload.tp))
        unsplit["tp"] = workload.tp
    workload = workload.model_copy(update=unsplit)
    as_traced = Setting(workload, as_in_transformers(Execution(), workload))
    return saved * as_traced.tokens / _by_formula(as_traced, part)


def _by_formula(setting: Setting, part: Part) -> float:
    hidden = setting.model.hidden
    mask = _MASK_BYTES if setting.execution.dropout else 0
    norms = 2 * hidden * (_norm_bytes(setting) + setting.width + mask)
    kept = setting.stream_tokens * norms + _attention(setting) + _feed_forward(setting, part)
    kept += _gathered_input(setting) * (1 if part.has_experts else 2)
    if part.frozen:
        # A product's input is kept only for the gradient of its weight, or of its adapter.
        stream = stream_bytes(setting)
        inputs = {"q": stream, "gate": stream, "down": inner_bytes(setting, part)}
        kept -= sum(size for name, size in inputs.items() if name not in part.adapted)
    else:
        kept -= _not_kept(setting, part)
    return kept


def per_op_bytes(setting: Setting, part: Part) -> float:
    """The layer's input, attention's output, and the outputs of q, v, gate and down."""
    model = setting.model
    value_heads = model.heads if model.latent_attention else model.kv_heads
    per_token = model.heads * (model.head_dim + model.value_dim) + value_heads * model.value_dim
    attention = setting.tokens * per_token * setting.width / setting.workload.tp
    # Under tp, down's partial sums are whole, and both blocks' reductions are kept too.
    reduction = stream_bytes(setting) if setting.workload.tp > 1 else 0
    kept = stream_bytes(setting) + attention + reduction + inner_bytes(setting, part)
    if setting.execution.keeps_last_product:
        kept += setting.tokens * model.hidden * setting.width + reduction
    return kept


def _not_kept(setting: Setting, part: Part) -> float:
    """What is saved by recomputing single modules, and by keeping the products' inputs in fp8."""
    model = setting.model
    modules = setting.execution.recomputed_modules
    narrowing = 1 - 1 / setting.width if setting.keeps_fp8 else 0
    # A norm's output is a product's input, unless it goes to a router.
    normed = stream_bytes(setting) * (1 if part.has_experts else 2)
    saved = normed * (1 if "layernorm" in modules else narrowing)
    if ("moe" if part.has_experts else "mlp") in modules:
        saved += _feed_forward(setting, part)
    elif part.has_experts:
        saved += inner_bytes(setting, part) * (1 if "moe_act" in modules else narrowing)
        saved += setting.routed_rows * model.hidden * setting.width * narrowing
    else:
        saved += inner_bytes(setting, part) * narrowing
    if setting.workload.cp > 1:  # The second copy of attention's output is a product's input.
        saved += _attention_output(setting) * narrowing
    if latent := model.latent_attention:
        ranks = (latent.q_rank or 0) + latent.kv_rank
        saved += setting.stream_tokens * ranks * setting.width * narrowing
    if latent and "mla_up_proj" in modules:
        per_head = 2 * model.head_dim + model.value_dim
        if setting.execution.latent_values == "view":
            per_head += model.head_dim - latent.rope_dim
        saved += setting.tokens * model.heads * per_head * setting.width / setting.workload.tp
    return saved


def head_bytes(setting: Setting, part: Part) -> float:
    """The inputs of the norm and the head, and the logits; again for each MTP layer."""
    inputs = stream_bytes(setting) * ((not part.frozen) + _norm_bytes(setting) / setting.width)
    inputs += _gathered_input(setting)
    logit_bytes = setting.execution.logit_bytes
    if trace := setting.model.trace:
        logit_bytes += trace.kept_logits * setting.width
    return (inputs + logits(setting, part) * logit_bytes) * len(part.products)


def logits(setting: Setting, head: Part) -> float:
    return setting.tokens * head.products[0].outputs


def stream_bytes(setting: Setting) -> float:
    """One tensor of the residual stream."""
    return setting.stream_tokens * setting.model.hidden * setting.width


def score_bytes(setting: Setting) -> float:
    """The softmax's output; with dropout, also its mask and its output."""
    execution = setting.execution
    workload = setting.workload
    if execution.fused_attention:
        return 0
    if execution.dropout:
        each = 2 * setting.width + _MASK_BYTES
    else:  # The softmax is in fp32, and is copied if the activations are narrower.
        each = FP32_BYTES + (setting.width if setting.width < FP32_BYTES else 0)
    return setting.tokens * workload.model.heads / workload.tp * workload.seq_len * each


def inner_bytes(setting: Setting, part: Part) -> float:
    """One tensor as wide as the MLP, or as the experts that a token visits."""
    model = setting.model
    split = setting.tokens / setting.workload.tp
    if model.experts is None or not part.has_experts:
        return split * model.ffn * setting.width
    return (setting.routed_rows + split * model.experts.shared) * model.experts.ffn * setting.width


def key_value_bytes(setting: Setting) -> float:
    model = setting.model
    heads = model.heads if model.latent_attention else model.kv_heads
    values = heads * (model.head_dim + model.value_dim) / setting.workload.tp
    return setting.tokens * values * setting.width


def _gathered_input(setting: Setting) -> float:
    """The other tp ranks' tokens of a product's input, where those are kept too."""
    if setting.execution.regathers_inputs:
        return 0
    return (setting.tokens - setting.stream_tokens) * setting.model.hidden * setting.width


def _norm_bytes(setting: Setting) -> int:
    return setting.width if setting.execution.fused_norms else setting.execution.unfused_norm_bytes


def _attention(setting: Setting) -> float:
    workload = setting.workload
    model = setting.model
    per_head = setting.tokens * setting.width / workload.tp
    output = _attention_output(setting)
    keys_and_values = key_value_bytes(setting)
    kept = per_head * model.heads * model.head_dim + keys_and_values + output
    if setting.execution.keeps_unrotated and model.family == "llama" and not model.latent_attention:
        kept += per_head * (model.heads + model.kv_heads) * model.head_dim
    if model.qk_norm:
        normed = (model.heads + model.kv_heads) * model.head_dim
        kept += per_head * normed * _norm_bytes(setting) / setting.width
    if latent := model.latent_attention:
        ranks = (latent.q_rank or 0) + latent.kv_rank
        kept += setting.stream_tokens * ranks * (_norm_bytes(setting) + setting.width)
        if setting.execution.latent_values == "view":
            kept += per_head * model.heads * (model.head_dim - latent.rope_dim)
        elif setting.execution.latent_values == "padded" and model.head_dim > model.value_dim:
            # The output is padded too, and the next product keeps a copy without the padding.
            kept += per_head * model.heads * 2 * (model.head_dim - model.value_dim) + output
    if workload.cp > 1:
        kept += output + keys_and_values * (key_value_copies(setting) - 1)
    return kept


def _attention_output(setting: Setting) -> float:
    model = setting.model
    return setting.tokens * model.heads * model.value_dim * setting.width / setting.workload.tp


def key_value_copies(setting: Setting) -> int:
    """Before an all-to-all, key and value heads are repeated until cp divides them."""
    workload = setting.workload
    model = setting.model
    if setting.execution.context_exchange == "ring" or model.latent_attention:
        return 1
    return workload.cp // math.gcd(workload.cp, max(1, model.kv_heads // workload.tp))


def _feed_forward(setting: Setting, part: Part) -> float:
    model = setting.model
    kept = activation_of(setting).kept * inner_bytes(setting, part)
    if model.experts and part.has_experts:
        # A token is copied to each of its experts. Unless the activation applies the router's
        # weight, each answer is kept to be weighted.
        copies = 1 if setting.execution.fused_activation else 2
        copies += setting.execution.keeps_sorted_answers
        kept += copies * setting.routed_rows * model.hidden * setting.width
        routing = 2 * model.experts.count + model.hidden * setting.execution.router_keeps_fp32
        kept += setting.stream_tokens * routing * FP32_BYTES
    return kept
