"""One forward pass on the meta device, through one layer of each kind.

A product's backward pass costs twice its forward pass, so no backward pass is run. That also avoids
torch's formula for a convolution's, which ignores groups.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from bench_specs.kit.any_model.building import hidden_states, layer_list, logits_of
from bench_specs.trace import TracedAttention

aten = torch.ops.aten

BEFORE, AFTER = -1, -2
"""The places outside the layers."""
_STAND_IN = "bench_trace"
_SHORTEST_CHUNK = 64
_SPARSE = "its attention is sparse or compressed"


@dataclass
class Seen:
    """What happened in one place, over the whole sequence."""

    attention: list[TracedAttention] = field(default_factory=list)
    other_flops: int = 0
    saved_bytes: int = 0
    split_bytes: int = 0
    """Those of the saved bytes that the model's tp plan divides among the ranks."""
    splits_attention: bool = False


class Tracer(TorchDispatchMode):
    """Books each product and each saved tensor to the place at which the forward pass is."""

    def __init__(self, model: Any, traced_layers: list[int], styles: Mapping[str, str]) -> None:
        """`traced_layers` gives, for each layer, the first of its kind. `styles` is the plan."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._traced_layers = traced_layers
        self._place = BEFORE
        self._outputs: dict[int, Any] = {}
        self._masks: dict[Tensor, int | None] = {}
        self._weights = {_storage(each): each for each in model.parameters()}
        self._kept: dict[int, Tensor] = {_storage(each): each for each in model.buffers()}
        self._kept |= self._weights
        self.styles = styles
        self._split: dict[int, Tensor] = {}
        """By storage, all that is made from a split product's output, until it is summed again."""
        self.length = _length(model.config)
        self.seen: defaultdict[int, Seen] = defaultdict(Seen)
        self.products: Counter[Tensor] = Counter()
        """The multiplications that each parameter took part in."""
        self.trained: set[Tensor] = set()
        self.kept_logits = 0
        self._kept_after_layers: list[torch.Size] = []
        self.called: set[nn.Module] = set()
        """The linear modules that were called. Some layers only read such a module's weights."""
        self.limits: dict[str, int] = {}
        """Each reason why FLOPs are not known beyond some length, with that length."""

    def run(self) -> None:
        """The model is of no other use afterwards."""
        model = self._model
        for index, layer in enumerate(layer_list(model)[1]):
            layer.forward = partial(self._layer, index, layer.forward)
        for module in model.modules():
            if type(module) is nn.Linear:
                module.register_forward_pre_hook(lambda called, _: self.called.add(called))
        for name, module in model.named_modules():
            self._follow_split(module, self.styles.get(name, ""))
        if model._can_set_attn_implementation():
            transformers.AttentionInterface.register(_STAND_IN, self._attend)
            transformers.AttentionMaskInterface.register(_STAND_IN, self._mask)
            model.config._attn_implementation = _STAND_IN
        else:
            model.config._attn_implementation = "eager"
        if any("indexer" in path for path, _ in model.named_modules()):
            # Where there are no more keys than a query may choose, it chooses them all.
            self.limits[_SPARSE] = getattr(model.config, "index_topk", None) or 0
        tokens = torch.zeros(1, self.length, dtype=torch.long, device="meta")
        with self, torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor):
            logits = logits_of(model, tokens)
        self.trained = set(_leaves(logits))
        self.kept_logits = self._kept_after_layers.count(logits.shape)

    def _follow_split(self, module: nn.Module, style: str) -> None:
        def mark(tensor: Tensor) -> None:
            self._split[_storage(tensor)] = tensor

        def unmark(tensor: Tensor) -> None:
            self._split.pop(_storage(tensor), None)

        if style == "colwise":
            module.register_forward_hook(lambda _module, _inputs, output: mark(output))
        if style == "rowwise_split_input":
            module.register_forward_pre_hook(lambda _module, inputs: mark(inputs[0]))
        if style.startswith("rowwise"):
            module.register_forward_hook(lambda _module, _inputs, output: unmark(output))

    def _layer(self, index: int, forward: Any, *arguments: Any, **named: Any) -> Any:
        first = self._traced_layers[index]
        if first == index:
            self._place = index
            # All of the layers share what they are given besides the states, such as RoPE's angles.
            for each in _tensors_in((arguments, named)):
                if not each.requires_grad:
                    self._kept.setdefault(_storage(each), each)
            self._outputs[index] = forward(*arguments, **named)
            self._place = AFTER
            return self._outputs[index]
        # A layer like an earlier one hands its input on, in the form of that one's output.
        earlier = self._outputs[first]
        states = arguments[0] if arguments else named["hidden_states"]
        return states if earlier is hidden_states(earlier) else (states, *earlier[1:])

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        if operator is aten._local_scalar_dense.default and arguments[0].is_meta:
            # The masks' code asks such things as "is nothing padded?" and "is nothing packed?"
            return True if arguments[0].dtype == torch.bool else 0
        output = operator(*arguments, **named)
        packet = operator.overloadpacket
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if any(_storage(each) in self._split for each in _tensors_in(arguments)):
            self._split |= {_storage(each): each for each in _tensors_in(output)}
        if packet in (aten._to_copy, aten.clone) and _storage(tensors[0]) in self._weights:
            self._weights[_storage(output)] = self._weights[_storage(tensors[0])]
            self._outputs[_storage(output)] = output  # Else its address could be used again.
        elif packet is aten._grouped_mm:  # torch's counter has no formula for it, and gives 0.
            self._product(packet, tensors[:2], 2 * tensors[0].numel() * output.shape[-1], output)
        elif packet in flop_registry:
            flops = flop_registry[packet](*arguments, **named, out_val=output)
            self._product(packet, tensors[-2:], flops, output)
        return output

    def _product(self, packet: Any, factors: list[Tensor], flops: int, output: Tensor) -> None:
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in factors)):
            return
        seen = self.seen[self._place]
        weights = [self._weights.get(_storage(each)) for each in factors]
        weight = next((each for each in weights if each is not None), None)
        scores = (self.length, self.length)
        if packet is aten.convolution:
            # What is computed on the padding is thrown away.
            seen.other_flops += 3 * flops * self.length // max(self.length, output.shape[-1])
        elif weight is not None:
            self.products[weight] += flops // 2
        elif output.shape[-2:] == scores:
            heads, _, width = factors[0].shape
            seen.splits_attention |= _storage(output) in self._split
            seen.attention.append(
                TracedAttention(heads=heads, kv_heads=heads, head_dim=width, value_dim=width)
            )
            for key in ("sliding_window", "window_size", "attention_window_size"):
                if isinstance(window := getattr(self._model.config, key, None), int):
                    self.limits["its attention has a window of its own making"] = window
        elif factors[0].shape[-2:] == scores and seen.attention:
            seen.attention[-1] = seen.attention[-1].model_copy(
                update={"value_dim": output.shape[-1]}
            )
        else:
            seen.other_flops += 3 * flops

    def _save(self, tensor: Tensor) -> Tensor:
        address = _storage(tensor)
        if address not in self._kept and address not in self._weights:
            self._kept[address] = tensor
            seen, size = self.seen[self._place], tensor.untyped_storage().nbytes()
            seen.saved_bytes += size
            if self._place == AFTER:
                self._kept_after_layers.append(tensor.shape)
            seen.split_bytes += size * (address in self._split)
        return tensor

    def _mask(self, local_size: int | None = None, **named: Any) -> Tensor:
        shape = (1, 1, self.length, self.length)
        mask = torch.empty(shape, dtype=named.get("dtype"), device="meta")
        self._masks[mask] = local_size
        return mask

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **named: Any,
    ) -> tuple[Tensor, None]:
        """Stands in for a fused kernel, whose FLOPs follow from its shapes and its mask."""
        config = self._model.config
        is_plain = attention_mask is None or attention_mask in self._masks
        if key.shape[2] != self.length:
            self.limits[_SPARSE] = 0
        elif not is_plain:
            self.limits.setdefault(_SPARSE, 0)
        reach = None if attention_mask is None else self._masks.get(attention_mask)
        is_chunk = reach == getattr(config, "attention_chunk_size", None)
        attention = TracedAttention(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            head_dim=query.shape[3],
            value_dim=value.shape[3],
            window=None if is_chunk else reach,
            chunk=reach if is_chunk else None,
        )
        self.seen[self._place].attention.append(attention)
        self.seen[self._place].splits_attention |= _storage(query) in self._split
        # A fused kernel also trains what is added to the scores, such as gpt-oss's sinks.
        others = [each for each in (attention_mask, *named.values()) if isinstance(each, Tensor)]
        output = _FusedAttention.apply(query, key, value, *others)  # type: ignore[no-untyped-call]
        return output, None


class _FusedAttention(torch.autograd.Function):
    """It keeps what FlashAttention keeps."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> Tensor:
        rows, heads, length, _ = query.shape
        output = query.new_empty(rows, length, heads, value.shape[3])
        sums = query.new_empty(rows, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, sums)
        return output


def _length(config: Any) -> int:
    """Whole chunks of linear attention, and several, so that no chunk looks like the sequence."""
    chunks = (getattr(config, key, None) or 1 for key in ("chunk_size", "mamba_chunk_size"))
    length = 3 * math.lcm(_SHORTEST_CHUNK, *chunks)
    positions = getattr(config, "max_position_embeddings", None) or 0
    return min(length, positions) if positions > 0 else length


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _storage(tensor: Tensor) -> int:
    """On the meta device, every `data_ptr` is 0."""
    address: int = tensor.untyped_storage()._cdata
    return address


def _leaves(output: Tensor) -> Iterator[Tensor]:
    """The parameters that a backward pass from here would give a gradient."""
    waiting: list[Any] = [output.grad_fn]
    met = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in met:
            met.add(node)
            waiting += [each for each, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
