"""The parts of both model families. Each loads its own weights as it is made.

The residual stream is [tokens, hidden], which fleet's sequence parallelism cuts by rows.
"""

from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence
from paddle.incubate.nn import functional as fused
from paddle.nn import functional

from bench_paddle.kit import Kit


class Part(nn.Layer):  # type: ignore[misc]
    def __init__(self, kit: Kit) -> None:
        super().__init__()
        self.kit = kit


class Embedding(Part):
    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        kind = meta_parallel.VocabParallelEmbedding if kit.tp > 1 else nn.Embedding
        self.table = kind(kit.vocab_rows * kit.tp, kit.model.hidden)
        kit.load(self.weight, kit.share.vocabulary, "embedding.weight", kit.vocab_rows)
        self.positions = None
        if kit.model.family == "gpt2":
            self.positions = nn.Embedding(kit.model.max_positions, kit.model.hidden)
            kit.load(self.positions.weight, kit.share.whole, "positions.weight", None)

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.table(tokens)
        if self.positions is not None:
            x = x + self.positions(paddle.arange(self.kit.seq_len))
        x = x.flatten(0, 1)
        return sequence.ScatterOp.apply(x) if self.kit.sequence_parallel else x


class Norm(Part):
    """LayerNorm for GPT-2, RMSNorm for Llama."""

    def __init__(self, kit: Kit, part: str = "final_norm", layer: int | None = None) -> None:
        super().__init__(kit)
        self.weight = self.create_parameter([kit.model.hidden], dtype=kit.dtype)
        if kit.model.family == "gpt2":
            self.bias = self.create_parameter([kit.model.hidden], dtype=kit.dtype, is_bias=True)
        for name, parameter in self.named_parameters():
            kit.load_replicated(parameter, f"{part}.{name}", layer)

    def forward(self, x: Tensor) -> Tensor:
        model = self.kit.model
        if model.family == "gpt2":
            return functional.layer_norm(x, [model.hidden], self.weight, self.bias, model.norm_eps)
        if self.kit.fused:
            normed, _ = fused.fused_rms_norm_ext(x, self.weight, model.norm_eps)
            return normed
        wide = _cast(x, "float32")
        scale = paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + model.norm_eps)
        return _cast(wide * scale, self.kit.dtype) * self.weight


class Block(Part):
    def __init__(self, kit: Kit, index: int) -> None:
        super().__init__(kit)
        model, self.index = kit.model, index
        queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
        inner = ["gate", "up"] if model.family == "llama" else ["up"]
        self.attention_norm = Norm(kit, "attention_norm", index)
        self.qkv = kit.widening(["q", "k", "v"], index, queries + 2 * keys, model.qkv_bias)
        self.output = kit.narrowing("o", index, queries, model.output_bias)
        self.mlp_norm = Norm(kit, "mlp_norm", index)
        self.up = kit.widening(inner, index, len(inner) * model.ffn, model.mlp_bias)
        self.down = kit.narrowing("down", index, model.ffn, model.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._run("full", self._body, x)

    def _body(self, x: Tensor) -> Tensor:
        x = x + self.output(self._attention(self.qkv(self.attention_norm(x))))
        inner, activation = self.up(self.mlp_norm(x)), self.kit.model.activation
        if activation == "silu":
            return x + self.down(functional.swiglu(inner))
        return x + self.down(functional.gelu(inner, approximate=activation == "gelu_tanh"))

    def _attention(self, qkv: Tensor) -> Tensor:
        kit, model = self.kit, self.kit.model
        heads = [count // kit.tp for count in (model.heads, model.kv_heads, model.kv_heads)]
        q, k, v = qkv.reshape([-1, kit.seq_len, sum(heads), model.head_dim]).split(heads, axis=2)
        if model.family == "llama":
            q, k = self._rotate(q, k)
        return self._run("selective", self._attend, q, k, v).reshape([qkv.shape[0], -1])

    def _rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = self.kit.rotation
        if self.kit.fused:
            # Paddle's "neox style" pairs neighbours; Hugging Face's weights pair the two halves.
            q, k, _ = fused.fused_rotary_position_embedding(
                q, k, sin=sin, cos=cos, use_neox_rotary_style=False
            )
            return q, k
        return q * cos + _quarter_turn(q) * sin, k * cos + _quarter_turn(k) * sin

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attend = functional.scaled_dot_product_attention
        if self.kit.fused:
            return attend(q, k, v, is_causal=True)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return attend(q, k, v, attn_mask=self.kit.future)

    def _run(self, level: str, function: Any, *inputs: Tensor) -> Tensor:
        if self.kit.recompute == level and paddle.is_grad_enabled():
            return recompute(function, *inputs, preserve_rng_state=False)  # Nothing is drawn.
        return function(*inputs)


class Head(Part):
    """This tp rank's logits. `tied` is the embedding's weight, where this rank holds it."""

    def __init__(self, kit: Kit, tied: Tensor | None = None) -> None:
        super().__init__(kit)
        if tied is not None:
            self.weight = tied
            return
        self.weight = self.create_parameter([kit.vocab_rows, kit.model.hidden], dtype=kit.dtype)
        self.weight.is_distributed = kit.tp > 1
        if kit.model.tied:
            self.weight.is_firstly_shared = False  # fleet's mark for a pipeline's second copy.
        kit.load(self.weight, kit.share.vocabulary, "head.weight", kit.vocab_rows)

    def forward(self, x: Tensor) -> Tensor:
        if self.kit.sequence_parallel:
            x = sequence.AllGatherOp.apply(x)
        elif self.kit.tp > 1:
            groups = paddle.distributed.fleet.get_hybrid_communicate_group()
            x = mp_ops._c_identity(x, groups.get_model_parallel_group())
        logits = _cast(paddle.matmul(x, self.weight, transpose_y=True), "float32")
        return logits if self.kit.padding is None else logits + self.kit.padding


def _quarter_turn(x: Tensor) -> Tensor:
    first, second = x.chunk(2, axis=-1)
    return paddle.concat([-second, first], axis=-1)


def _cast(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == getattr(paddle, dtype) else x.astype(dtype)
