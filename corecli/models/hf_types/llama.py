"""The configs of dense Llama-like models."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from corecli.models.hf_types.rotary import Rotary


class Llama(Rotary):
    attention_bias: bool = False
    mlp_bias: bool = False

    def fields(self) -> dict[str, Any]:
        bias = self.attention_bias
        return super().fields() | {"qkv_bias": bias, "output_bias": bias, "mlp_bias": self.mlp_bias}


class Mistral(Rotary):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def window(self) -> tuple[int | None, int]:
        return self.sliding_window, 0


class Qwen2(Rotary):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: NonNegativeInt = 28

    def window(self) -> tuple[int | None, int]:
        return self.sliding_window if self.use_sliding_window else None, self.max_window_layers

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"qkv_bias": True}  # No key says so.


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def fields(self) -> dict[str, Any]:
        bias = self.attention_bias
        return super().fields() | {"qkv_bias": bias, "output_bias": bias, "qk_norm": True}
