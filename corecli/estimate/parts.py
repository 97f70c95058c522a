"""One device's share of each part: its products, its parameters and its tokens."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from bench_specs import Execution, LoraSpec, ModelSpec, TensorInfo, Workload
from bench_specs.tensors import layer_tensors, with_adapters
from bench_specs.trace import PlannedSplit
from bench_specs.update_rules import AdamW
from corecli.models.counting.likeness import likeness
from corecli.models.counting.planned_split import split_by_plan
from corecli.models.counting.sizes import Size, part_sizes

FP32_BYTES = 4
_JOINED = {"k": "q", "v": "q", "up": "gate", "shared_up": "shared_gate", "expert_up": "expert_gate"}
"""Projections of one input, which count as one product."""


class Product(NamedTuple):
    """One device's share of a weight matrix."""

    outputs: float
    inputs: float
    routed: bool = False
    """Whether it is one routed expert's."""
    frozen: bool = False
    is_projection: bool = False
    """Whether it is a layer's projection, which fp8 narrows. The head and a router are not."""


class Part(NamedTuple):
    kind: Literal["embedding", "layer", "head"]
    dense: float
    """The trained parameters outside the routed experts, before the replicas shard them."""
    routed: float = 0
    products: tuple[Product, ...] = ()
    layer: int = 0
    """The first layer of its kind."""
    frozen: float = 0
    """The parameters that are not trained."""
    adapted: frozenset[str] = frozenset()
    """Under LoRA, the products that have an adapter: `q` with k and v, `o`, `gate` and `down`."""
    orthogonalisation_flops: float = 0
    """Of one of Muon's iterations over the device's matrices, before the replicas share them."""
    tp_traffic: tuple[float, float] | None = None
    """Under a tp plan, the values that are gathered for a token, forward and backward. A sum over
    the ranks counts twice."""

    @property
    def has_experts(self) -> bool:
        return any(product.routed for product in self.products)

    @property
    def size(self) -> float:
        return self.dense + self.routed + self.frozen


@dataclass(frozen=True)
class Setting:
    """A workload as its framework runs it."""

    workload: Workload
    execution: Execution
    rows: float | None = None
    """In a micro-batch, where packing leaves fewer than the workload's `micro_batch`."""
    attended_keys: float | None = None
    """The mean length of a packed sample, beyond which no token attends."""

    @cached_property
    def parts(self) -> tuple[tuple[Part, ...], tuple[int, ...]]:
        """The distinct parts, and which of them stands at each place in the model."""
        workload = self.workload
        multiple = self.execution.vocab_multiple
        pipelined = workload.pp > 1
        axes = (workload.tp, workload.ep, pipelined)
        return _parts(workload.model, workload.lora, *axes, multiple, self._follows_plan)

    @property
    def _follows_plan(self) -> bool:
        return self.execution.follows_tp_plan and self.workload.tp > 1

    def planned_split(self, part: Part) -> PlannedSplit | None:
        """None where the layer is split as bench's own are."""
        trace = self.workload.model.trace
        return trace.layer(part.layer).split if trace and self._follows_plan else None

    def attention_ranks(self, part: Part) -> int:
        """Among how many tp ranks the layer's attention is divided."""
        split = self.planned_split(part)
        return self.workload.tp if split is None or split.attention else 1

    @cached_property
    def model(self) -> ModelSpec:
        """As the formulas see it."""
        return likeness(self.workload.model)

    @cached_property
    def width(self) -> int:
        """The bytes of an activation's element."""
        return self.workload.arithmetic.bytes

    @cached_property
    def tokens(self) -> float:
        """Of one micro-batch, on one cp rank."""
        rows = self.rows or self.workload.micro_batch
        return rows * self.workload.seq_len / self.workload.cp

    @cached_property
    def stream_tokens(self) -> float:
        """Those of the residual stream that a tp rank holds."""
        return self.tokens / (self.workload.tp if self.execution.sequence_parallel else 1)

    @cached_property
    def routed_rows(self) -> float:
        """What a device's experts are given in one layer, if the routing is even."""
        experts = self.workload.model.experts
        return self.stream_tokens * experts.active if experts else 0

    @cached_property
    def local_experts(self) -> float:
        """The routed experts of one layer on a device."""
        experts = self.workload.model.experts
        return experts.count / self.workload.ep if experts else 0

    def projection_weights(self, part: Part) -> tuple[float, float]:
        """The parameters of the part's projections: those outside the routed experts, and in."""
        sizes = [0.0, 0.0]
        for product in part.products:
            sizes[product.routed] += product.outputs * product.inputs * product.is_projection
        return sizes[False], sizes[True] * self.local_experts

    def shard(self, dense: float, routed: float) -> float:
        """A device's share of so many parameters, of whatever is sharded."""
        return dense / self.shards(False) + routed / self.shards(True)

    def state_bytes(self, part: Part) -> float:
        """The optimizer's state on one device. Muon leaves all but the projections to AdamW."""
        rule = self.workload.optimizer.rule
        shard = self.shard(part.dense, part.routed)
        if not rule.takes_whole_matrices:
            return shard * rule.state_bytes
        own = 0 if part.frozen else self.shard(*self.projection_weights(part))
        return own * rule.state_bytes + (shard - own) * AdamW().state_bytes

    @cached_property
    def has_fp8_parameters(self) -> bool:
        return self.workload.fp8 is not None and self.workload.fp8.parameters

    @cached_property
    def keeps_fp8(self) -> bool:
        return self.execution.keeps_fp8 and self.workload.arithmetic.has_scaled_products

    def replicas(self, routed: bool) -> int:
        """The devices that train the same weights."""
        workload = self.workload
        if routed:
            return workload.dp * workload.cp * workload.tp // workload.ep
        return workload.dp * workload.cp

    def shards(self, routed: bool) -> int:
        """The devices that share one copy of whatever is sharded."""
        return self._shards[routed]

    @cached_property
    def _shards(self) -> tuple[int, int]:
        """Of the weights outside the routed experts, and of those in them."""
        if self.execution.sharding_stage == 0:
            return 1, 1
        dense = self.replicas(routed=False)
        copies = dense // min(self.execution.shard_size or dense, dense)
        return dense // copies, max(1, self.replicas(routed=True) // copies)

    @property
    def reduces_every_micro_batch(self) -> bool:
        stated = self.execution.reduces_every_micro_batch
        return self.execution.sharding_stage >= 2 if stated is None else stated

    @property
    def gathers_every_micro_batch(self) -> bool:
        execution = self.execution
        return execution.sharding_stage == 3 and execution.keeps_gathered != "step"

    @property
    def has_masters(self) -> bool:
        """Whether narrow weights are stored beside their fp32 masters."""
        return self.workload.arithmetic.is_mixed and self.execution.master_weights

    @property
    def casts_weights(self) -> bool:
        return self.workload.arithmetic.is_mixed and not self.execution.master_weights


@lru_cache(maxsize=256)
def _parts(
    model: ModelSpec,
    lora: LoraSpec | None,
    tp: int,
    ep: int,
    pipelined: bool,
    vocab_multiple: int,
    follows_plan: bool,
) -> tuple[tuple[Part, ...], tuple[int, ...]]:
    vocab = math.ceil(model.vocab / (tp * vocab_multiple)) * vocab_multiple
    padded = model.model_copy(update={"vocab": vocab * tp})
    embedding, *layers, head = part_sizes(padded, pipelined)

    def layer(index: int, size: Size) -> Part:
        tensors = layer_tensors(model, index, experts=range(1))
        dense, traffic = size.dense(tp), None
        if follows_plan:
            tensors, traffic = split_by_plan(model, index, tensors)
            unrouted = (each for each in tensors if each.expert is None and not each.stacked)
            dense = sum(each.size / (1 if each.tp_dim is None else tp) for each in unrouted)
        if model.trace:
            products = _traced_products(model, index, tensors, tp)
        else:
            products = _products(tensors, tp)
        part = Part("layer", dense, size.routed / ep, products, index, tp_traffic=traffic)
        local_experts = model.experts.count / ep if model.experts else 0
        flops = sum(
            _orthogonalisation_flops(each)
            * (local_experts if each.stacked or each.expert is not None else 1)
            for each in tensors
            if each.is_layer_matrix and len(each.shape) > 1
        )
        return part._replace(orthogonalisation_flops=flops)

    kinds: dict[object, Part] = {}
    parts = [Part("embedding", embedding.dense(tp))]
    for index, size in enumerate(layers[: model.layers]):
        own_kind = (model.has_experts(index), index < model.full_attention_layers)
        kind = model.trace.order[index] if model.trace else own_kind
        if kind not in kinds:
            kinds[kind] = layer(index, size)
        parts.append(kinds[kind])
    for size in layers[model.layers :]:
        mtp = layer(model.layers - 1, size)
        joining = Product(model.hidden / tp, 2 * model.hidden)
        parts.append(mtp._replace(products=(*mtp.products, joining)))
    products = (Product(vocab, model.hidden),) * (1 + model.mtp_layers)
    parts.append(Part("head", head.dense(tp), products=products))
    distinct = tuple(dict.fromkeys(parts))
    places = tuple(map(distinct.index, parts))
    return tuple(_adapted(model, lora, part) for part in distinct) if lora else distinct, places


def _adapted(model: ModelSpec, lora: LoraSpec, part: Part) -> Part:
    """The part frozen, with its adapters."""
    tensors = layer_tensors(model, part.layer, experts=range(0)) if part.kind == "layer" else []
    adapters = [each for each in with_adapters(tensors, lora) if not each.frozen]
    frozen = (each._replace(frozen=True) for each in part.products)
    return part._replace(
        dense=sum(each.size for each in adapters),
        routed=0,
        orthogonalisation_flops=0,
        frozen=part.size,
        products=(*frozen, *(Product(each.shape[0], each.shape[1]) for each in adapters)),
        adapted=frozenset(_JOINED.get(each.parts[0], each.parts[0]) for each in adapters),
    )


def _orthogonalisation_flops(matrix: TensorInfo) -> float:
    """An iteration makes A = X Xᵀ, A A, and a product of their sum with X. tp splits none of it."""
    short, long = sorted(matrix.shape[-2:])
    return 2 * short * short * (2 * long + short)


def _traced_products(
    model: ModelSpec, layer: int, tensors: list[TensorInfo], tp: int
) -> tuple[Product, ...]:
    """As in `_products`, a module's projections of one input count as one product."""
    assert model.trace is not None
    products: dict[object, Product] = {}
    for tensor, traced in zip(tensors, model.trace.layer(layer).tensors, strict=True):
        is_router = tensor.role == "router" and len(tensor.shape) == 2
        if not (traced.uses or is_router):
            continue
        shape = [float(size) for size in tensor.shape[-2:]]
        if tensor.tp_dim is not None:
            shape[tensor.tp_dim] /= tp
        reads_stream = tensor.tp_dim == 0 and tensor.shape[1] == model.hidden
        name = tensor.module.rpartition(".")[0] if reads_stream else tensor.name
        outputs = shape[0] * max(1, traced.uses) + (
            products[name].outputs if name in products else 0
        )
        products[name] = Product(outputs, shape[1], tensor.stacked, is_projection=not is_router)
    return tuple(products.values())


def _products(tensors: list[TensorInfo], tp: int) -> tuple[Product, ...]:
    products: dict[str, Product] = {}
    for tensor in tensors:
        if tensor.kind != "weight" or tensor.role == "norm":
            continue
        shape = [
            float(size) for size in (tensor.shape[::-1] if tensor.transposed else tensor.shape)
        ]
        if tensor.tp_dim is not None:
            shape[tensor.tp_dim] /= tp
        name = _JOINED.get(tensor.parts[0], tensor.parts[0])
        earlier = products[name].outputs if name in products else 0
        routed = tensor.expert is not None
        products[name] = Product(
            earlier + shape[0], shape[1], routed, is_projection=tensor.is_layer_matrix
        )
    return tuple(products.values())
