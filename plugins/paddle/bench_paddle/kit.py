"""What one rank's layers share: their settings, constant tensors and source of weights."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

from bench_paddle.options import PaddleJob, choose
from bench_paddle.weights import Array, Share
from bench_specs import Weights
from bench_specs.rope import rope_frequencies

MASKED = -1e9
"""Added to a logit, it leaves no share of a softmax."""


class Kit:
    def __init__(self, job: PaddleJob, weights: Weights, tensor_rank: int) -> None:
        workload, choices = job.workload, choose(job)
        self.model, self.seq_len, self.tp = workload.model, workload.seq_len, workload.tp
        self.recompute, self.fused = workload.recompute, choices.fused_kernels
        self.sequence_parallel = job.options.sequence_parallel
        self.dtype = "bfloat16" if workload.precision == "bf16" else "float32"
        multiple = choices.vocab_multiple
        self.vocab_rows = -(-self.model.vocab // (multiple * self.tp)) * multiple
        """Each tp rank's rows of the embedding and the head, padding included."""
        self.share = Share(weights, self.tp, tensor_rank)
        self.sources: dict[str, Callable[[], Array]] = {}
        """Each parameter's initial value in fp32, by Paddle's name for it."""

    def load(self, parameter: Tensor, source: Callable[..., Array], *arguments: Any) -> None:
        self.sources[parameter.name] = read = partial(source, *arguments)
        value = np.ascontiguousarray(read())
        parameter.set_value(value if self.dtype == "float32" else self.constant(value))

    def load_replicated(self, parameter: Tensor, name: str, layer: int | None) -> None:
        """A vector that acts on the residual stream, of which a rank may see only a part."""
        self.load(parameter, self.share.whole, name, layer)
        if self.sequence_parallel:
            sequence.mark_as_sequence_parallel_parameter(parameter)

    def widening(self, parts: list[str], layer: int, width: int, bias: bool) -> Any:
        """Projections of the residual stream, fused into one whose outputs tp divides."""
        if self.tp == 1:
            linear = nn.Linear(self.model.hidden, width, bias_attr=None if bias else False)
        else:
            kind = meta_parallel.ColumnParallelLinear
            kind = sequence.ColumnSequenceParallelLinear if self.sequence_parallel else kind
            linear = kind(self.model.hidden, width, has_bias=bias, gather_output=False)
        for name, parameter in linear.named_parameters():
            self.load(parameter, self.share.columns, [f"{part}.{name}" for part in parts], layer)
        return linear

    def narrowing(self, part: str, layer: int, width: int, bias: bool) -> Any:
        """A projection back to the residual stream, whose inputs tp divides."""
        if self.tp == 1:
            linear = nn.Linear(width, self.model.hidden, bias_attr=None if bias else False)
        else:
            kind = meta_parallel.RowParallelLinear
            kind = sequence.RowSequenceParallelLinear if self.sequence_parallel else kind
            linear = kind(width, self.model.hidden, has_bias=bias, input_is_parallel=True)
        self.load(linear.weight, self.share.rows, f"{part}.weight", layer)
        if bias:
            self.load_replicated(linear.bias, f"{part}.bias", layer)
        return linear

    def constant(self, value: Array) -> Tensor:
        return paddle.to_tensor(value).astype(self.dtype)

    @cached_property
    def rotation(self) -> tuple[Tensor, Tensor]:
        """Cosines and sines, as [1, positions, 1, head_dim]."""
        angles = np.outer(np.arange(self.seq_len, dtype=np.float32), rope_frequencies(self.model))
        angles = np.tile(angles, 2)[None, :, None, :]
        return self.constant(np.cos(angles)), self.constant(np.sin(angles))

    @cached_property
    def future(self) -> Tensor:
        """The causal mask, which unfused attention would otherwise build in every call."""
        return self.constant(np.triu(np.full([self.seq_len] * 2, MASKED, np.float32), 1))

    @cached_property
    def padding(self) -> Tensor | None:
        """The mask for this rank's logits, if any lie past the vocabulary's end."""
        tokens = self.share.rank * self.vocab_rows + np.arange(self.vocab_rows)
        padded = tokens >= self.model.vocab
        return paddle.to_tensor(padded * MASKED, "float32") if padded.any() else None
