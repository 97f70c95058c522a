"""Initial weights: named as in Hugging Face's checkpoints, and served one tensor at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from bench_specs.model import ModelSpec

_GPT2 = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "attention_norm": "transformer.h.{}.ln_1",
    "q": "transformer.h.{}.attn.c_attn",
    "k": "transformer.h.{}.attn.c_attn",
    "v": "transformer.h.{}.attn.c_attn",
    "o": "transformer.h.{}.attn.c_proj",
    "mlp_norm": "transformer.h.{}.ln_2",
    "up": "transformer.h.{}.mlp.c_fc",
    "down": "transformer.h.{}.mlp.c_proj",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}
_LLAMA = {
    "embedding": "model.embed_tokens",
    "attention_norm": "model.layers.{}.input_layernorm",
    "q": "model.layers.{}.self_attn.q_proj",
    "k": "model.layers.{}.self_attn.k_proj",
    "v": "model.layers.{}.self_attn.v_proj",
    "o": "model.layers.{}.self_attn.o_proj",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}
_MODULES = {"gpt2": _GPT2, "llama": _LLAMA}


def tensor_shapes(model: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Every parameter's Hugging Face name and shape. A tied head is not listed."""
    gpt2, hidden = model.family == "gpt2", model.hidden
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    modules, shapes = _MODULES[model.family], {}

    def add(part: str, layer: int | None, shape: tuple[int, ...], bias: bool = False) -> None:
        module = modules[part].format(layer)
        shapes[f"{module}.weight"] = shape[::-1] if gpt2 and layer is not None else shape
        if bias:
            shapes[f"{module}.bias"] = shape[:1]

    add("embedding", None, (model.vocab, hidden))
    if gpt2:
        add("positions", None, (model.max_positions, hidden))
    projections = {"q": 3 * hidden} if gpt2 else {"q": queries, "k": keys, "v": keys}
    for layer in range(model.layers):
        add("attention_norm", layer, (hidden,), gpt2)
        for part, width in projections.items():
            add(part, layer, (width, hidden), model.qkv_bias)
        add("o", layer, (hidden, queries), model.output_bias)
        add("mlp_norm", layer, (hidden,), gpt2)
        for part in ("up",) if gpt2 else ("gate", "up"):
            add(part, layer, (model.ffn, hidden), model.mlp_bias)
        add("down", layer, (hidden, model.ffn), model.mlp_bias)
    add("final_norm", None, (hidden,), gpt2)
    if not model.tied:
        add("head", None, (model.vocab, hidden))
    return shapes


class Weights(ABC):
    """A source of one model's initial weights. Nothing is kept: ask only for what a rank owns."""

    def __init__(self, model: ModelSpec) -> None:
        self.model = model
        self.shapes = tensor_shapes(model)

    @abstractmethod
    def tensor(self, name: str) -> NDArray[np.float32]:
        """A new, writable array for a name in `shapes`, laid out as Hugging Face has it."""

    def part(self, name: str, layer: int | None = None) -> NDArray[np.float32]:
        """The same weights under names that both families share; matrices are [out, in].

        `name` is a part followed by `.weight` or `.bias`. The parts of a `layer` (from 0) are
        attention_norm, q, k, v, o, mlp_norm, gate (llama), up and down; the others are embedding,
        positions (gpt2), final_norm and head (the embedding, if tied). May be a strided view.
        """
        part, kind = name.split(".")
        if part == "head" and self.model.tied:
            part = "embedding"
        tensor = self.tensor(f"{_MODULES[self.model.family][part].format(layer)}.{kind}")
        if self.model.family == "gpt2" and layer is not None:
            tensor = tensor.T
            if part in ("q", "k", "v"):
                start = "qkv".index(part) * self.model.hidden
                tensor = tensor[start : start + self.model.hidden]
        return tensor
