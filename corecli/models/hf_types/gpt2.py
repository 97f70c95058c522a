"""GPT-2's config."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from corecli.models.hf_types.base import Config, present, spelled

_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
}


class Gpt2(Config):
    vocab_size: PositiveInt = 50257
    n_positions: PositiveInt = spelled(1024, "max_position_embeddings", "n_positions")
    n_embd: PositiveInt = spelled(768, "hidden_size", "n_embd")
    n_layer: PositiveInt = spelled(12, "num_hidden_layers", "n_layer")
    n_head: PositiveInt = spelled(12, "num_attention_heads", "n_head")
    n_inner: PositiveInt | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    tie_word_embeddings: bool = True
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    reorder_and_upcast_attn: bool = False

    def fields(self) -> dict[str, Any]:
        return super().fields() | {
            "family": "gpt2",
            "vocab": self.vocab_size,
            "hidden": self.n_embd,
            "layers": self.n_layer,
            "heads": self.n_head,
            "ffn": self.n_inner,
            "max_positions": self.n_positions,
            "activation": _ACTIVATIONS.get(self.activation_function),
            "norm_eps": self.layer_norm_epsilon,
        }

    def unimplemented(self) -> list[str]:
        activation = self.activation_function
        return super().unimplemented() + present(
            {
                f"activation_function {activation}": activation not in _ACTIVATIONS,
                "scale_attn_weights false": not self.scale_attn_weights,
                "scale_attn_by_inverse_layer_idx": self.scale_attn_by_inverse_layer_idx,
                "reorder_and_upcast_attn": self.reorder_and_upcast_attn,
            }
        )
