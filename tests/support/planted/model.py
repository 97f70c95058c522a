"""GPT-2 and Llama as functions of weights that carry Hugging Face's names."""

import math

import torch
from torch.nn import functional

from bench_specs.rope import rope_frequencies


def multiply(x, weight, bias=None):
    """A linear layer that sums in fp32 and rounds once, as a bf16 kernel does.

    torch's own bf16 kernel is 20 times slower on a CPU that has no bf16 instructions.
    """
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else x.dtype
    with torch.autocast("cpu", enabled=False):
        operands = (each.to(dtype).float() for each in (x, weight, bias) if each is not None)
        return functional.linear(*operands).to(dtype)


class Model:
    def __init__(self, spec, tensors, options):
        self.spec, self.tensors, self.options = spec, tensors, options

    def logits(self, tokens):
        gpt2 = self.spec.family == "gpt2"
        table = self.tensors["transformer.wte.weight" if gpt2 else "model.embed_tokens.weight"]
        x = functional.embedding(tokens, table)
        if gpt2:
            x = x + self.tensors["transformer.wpe.weight"][: tokens.shape[1]]
        for layer in range(self.spec.layers - (self.options.bug == "layer_dropped")):
            x = self.gpt2_layer(x, layer) if gpt2 else self.llama_layer(x, layer)
        x = self.norm(x, "transformer.ln_f" if gpt2 else "model.norm")
        return multiply(x, self.tensors.get("lm_head.weight", table))

    def gpt2_layer(self, x, layer):
        at = f"transformer.h.{layer}"
        qkv = self.linear(self.norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn").chunk(3, -1)
        x = x + self.linear(self.attend(*map(self.heads, qkv)), f"{at}.attn.c_proj")
        erf = self.spec.activation == "gelu" or self.options.bug == "erf_gelu"
        inner = self.linear(self.norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc")
        inner = functional.gelu(inner, approximate="none" if erf else "tanh")
        return x + self.linear(inner, f"{at}.mlp.c_proj")

    def llama_layer(self, x, layer):
        at = f"model.layers.{layer}"
        normed = self.norm(x, f"{at}.input_layernorm")
        q, k, v = (self.heads(self.linear(normed, f"{at}.self_attn.{p}_proj")) for p in "qkv")
        attended = self.attend(self.rotate(q), self.rotate(k), v)
        x = x + self.linear(attended, f"{at}.self_attn.o_proj")
        normed = self.norm(x, f"{at}.post_attention_layernorm")
        gate, up = (self.linear(normed, f"{at}.mlp.{p}_proj") for p in ("gate", "up"))
        return x + self.linear(functional.silu(gate) * up, f"{at}.mlp.down_proj")

    def linear(self, x, name):
        weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        return multiply(x, weight.T if self.spec.family == "gpt2" else weight, bias)

    def norm(self, x, name):
        weight, eps = self.tensors[f"{name}.weight"], self.spec.norm_eps
        if self.spec.family == "gpt2":
            return functional.layer_norm(x, weight.shape, weight, self.tensors[f"{name}.bias"], eps)
        return functional.rms_norm(x, weight.shape, weight, eps)

    def heads(self, x):
        return x.unflatten(-1, (-1, self.spec.head_dim)).transpose(1, 2)

    def rotate(self, x):
        frequencies = torch.from_numpy(rope_frequencies(self.spec))
        angles = torch.outer(torch.arange(x.shape[2]), frequencies)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = (x[..., ::2], x[..., 1::2]) if self.options.bug == "wrong_rope" else x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def attend(self, q, k, v):
        k, v = (x.repeat_interleave(self.spec.heads // self.spec.kv_heads, 1) for x in (k, v))
        causal = self.options.bug != "no_mask"
        if self.options.attention == "fused":
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        else:
            scores = q @ k.mT / math.sqrt(self.spec.head_dim)
            if causal:
                scores = scores + torch.full(scores.shape[-2:], -math.inf).triu(1)
            mixed = scores.softmax(-1).to(v.dtype) @ v
        return mixed.transpose(1, 2).flatten(2)
