"""What bench knows of an architecture that only transformers has: a trace of each kind of layer."""

import math
from typing import Literal, NamedTuple

from bench_specs.base import Spec

Role = Literal["embedding", "projection", "router", "norm", "adapter", "other"]


class TracedTensor(NamedTuple):
    name: str
    """Within a layer, it is relative to the layer."""
    shape: tuple[int, ...]
    role: Role
    uses: int = 0
    """How many times a token is multiplied by it; of a stack, by each expert that it visits."""
    stacked: bool = False
    """Whether its first dimension counts the routed experts."""
    frozen: bool = False
    """Whether the loss gives it no gradient, as it gives none to sparse attention's indexer."""
    adaptable: bool = False
    """Whether it is the matrix of a plain linear module that the forward pass calls."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class TracedAttention(Spec):
    """One call of softmax attention."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None = None
    chunk: int | None = None
    """A token attends only within its own run of this many positions."""


class PlannedSplit(Spec):
    """What tensor parallelism splits of a layer, if it follows transformers' plan."""

    styles: tuple[tuple[str, str], ...]
    """Each module that the plan names, with its style."""
    saved_bytes: int
    """Those of the layer's that are divided among the ranks."""
    attention: bool
    """Whether each rank attends with only its own heads."""


class TracedPart(Spec):
    """A kind of layer, or what lies before or after the layers."""

    tensors: tuple[TracedTensor, ...]
    attention: tuple[TracedAttention, ...] = ()
    other_flops: int = 0
    """A token's, forward and backward, in convolutions and in linear attention's products."""
    saved_bytes: int = 0
    """What a token keeps for the backward pass, in bf16 and with fused attention."""
    split: PlannedSplit | None = None

    @property
    def has_experts(self) -> bool:
        return any(tensor.stacked for tensor in self.tensors)


class Trace(Spec):
    """It is stored with a result, which can then be read where transformers is not installed."""

    model_type: str
    layer_list: str
    """The name of the module that lists the layers, such as `model.layers`."""
    embedding: TracedPart
    kinds: tuple[TracedPart, ...]
    order: tuple[int, ...]
    """Each layer's place in `kinds`."""
    head: TracedPart
    counted_up_to: int | None = None
    """The longest sequence whose FLOPs are known, if there is such a limit. It may be 0."""
    why_uncounted: str | None = None
    fused_attention: bool = True
    """Whether its class has a fused kernel. gpt-oss's, for one, keeps all of its scores."""
    kept_logits: int = 0
    """How many copies of the logits it keeps before the loss. Gemma 2's cap, for one, keeps one."""
    sensitivity: float = 1.0
    """How many times more than an ordinary model it magnifies rounding."""

    def layer(self, index: int) -> TracedPart:
        return self.kinds[self.order[index]]
