"""The seconds of one micro-batch's forward and backward pass through a part, by their cause."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from corecli.estimate import activations
from corecli.estimate.collectives import Group
from corecli.estimate.dispatch import dispatch
from corecli.estimate.fp8 import Recipe, recipe_of
from corecli.estimate.parts import Part, Product, Setting
from corecli.estimate.rates import OVERLAP_EFFICIENCY, Rates
from corecli.models.counting.counts import attention_flops

Seconds = defaultdict[str, float]
"""By cause: matmul, attention, elementwise, loss, optimizer, host, or a parallel axis."""

# The operators that a forward pass starts. The backward pass starts twice as many.
_OPERATORS = {"embedding": 3, "head": 10, "layer": 20}
_LATENT_OPERATORS = 15
_ROUTING_OPERATORS = 35
_EXCHANGE_OPERATORS = 15
_EXPERT_OPERATORS = 1
"""For each expert on a device: a grouped product starts a kernel for each."""
_CAST_OPERATORS = 2
"""For each product in fp8."""
_ADAPTER_OPERATORS = 6
_COLLECTIVE_OPERATORS = 2
_GATHER_OPERATORS = 30
"""Of the hooks that gather a part's weights or reduce its gradients, whatever the framework."""
_ATTENTION_BLOCK = 256
"""The positions along a side of the blocks in which a fused kernel computes scores."""
_FUSED_BACKWARD = 2.5
"""Fused attention's backward pass has five products, where its forward pass has two."""
_CAST_BYTES = 4 + 2
"""A weight is read in fp32 and written in bf16."""
_AGAIN_PER_OP = {"matmul": 3 / 8, "attention": 0, "cp": 0, "tp": 1 / 2, "ep": 0}
"""The share of each cause that `per_op` repeats, where it is not all: the products k, o and up,
and tp's gathers."""
_AGAIN_STOPPING_EARLY = {"matmul": 3 / 4, "tp": 3 / 4}
"""All but the product down, and the reduction of its output."""


def exposed(
    traffic: float, compute: float, overlaps: bool, hidden: float = OVERLAP_EFFICIENCY
) -> float:
    """What a step still pays for traffic that can run beside so much compute."""
    return traffic - overlaps * min(1.0, hidden) * min(traffic, compute)


def _longer(one: float, other: float) -> float:
    """Two things at once take a little more than the longer, as neither is evenly spread."""
    return math.cbrt(one**3 + other**3)


@dataclass(frozen=True)
class Passes:
    setting: Setting
    rates: Rates
    node_size: int

    def of(self, part: Part) -> tuple[Seconds, Seconds]:
        """Forward, and backward with any recomputation."""
        forward: Seconds = defaultdict(float)
        backward: Seconds = defaultdict(float)
        for product in part.products:
            self._product(product, forward, backward)
        add = {"embedding": self._embedding, "layer": self._layer, "head": self._head}[part.kind]
        add(part, forward, backward)
        if self.setting.casts_weights and self.setting.execution.sharding_stage < 3:
            forward["elementwise"] += _CAST_BYTES * (part.dense + part.routed) / self.rates.memory
        if self.setting.gathers_every_micro_batch:
            # Gathered weights are copied out of one buffer, and gradients into one.
            copy = 2 * part.size * self.setting.width / self.rates.memory
            forward["elementwise"] += copy
            reduced = part.dense + part.routed
            reduced *= self.setting.width + self.setting.execution.reduce_bytes
            backward["elementwise"] += copy + reduced / self.rates.memory
        for seconds in (forward, backward):
            for cause in ("elementwise", "loss"):
                seconds[cause] *= self.setting.execution.elementwise_cost
        self._host(part, forward, 1)
        self._host(part, backward, 2)
        if part.kind == "layer":
            self._recompute(part, forward, backward)
        if part.has_experts and self.setting.execution.overlaps_experts:
            self._overlap_experts(forward, backward)
        return forward, backward

    def _recompute(self, part: Part, forward: Seconds, backward: Seconds) -> None:
        recompute = self.setting.workload.recompute
        execution = self.setting.execution
        again = forward
        shares: dict[str, float] = {}
        if recompute == "per_op":
            shares = _AGAIN_PER_OP
        elif recompute != "full":
            again = self._recomputed_modules(part)
        elif execution.recomputation_stops_early and not part.has_experts:
            shares = _AGAIN_STOPPING_EARLY
        for cause, seconds in again.items():
            backward[cause] += seconds * shares.get(cause, 1)

    def _recomputed_modules(self, part: Part) -> Seconds:
        setting = self.setting
        modules = setting.execution.recomputed_modules
        model = setting.model
        again: Seconds = defaultdict(float)
        unused: Seconds = defaultdict(float)
        products = []
        traffic = 0.0
        if "layernorm" in modules:
            traffic += 2 * self._norm_traffic * activations.stream_bytes(setting)
        if modules & ({"moe", "moe_act"} if part.has_experts else {"mlp"}):
            traffic += 3 * activations.inner_bytes(setting, part)
        if "moe" in modules and part.has_experts:
            products += [each for each in part.products if each.routed]
            self._dispatch(again, unused)
        if "mlp" in modules and not part.has_experts:
            width = 3 * model.ffn / setting.workload.tp
            products.append(Product(width, model.hidden, is_projection=True))
        if "mla_up_proj" in modules and (latent := model.latent_attention):
            heads = model.heads / setting.workload.tp
            for width, rank in (
                (model.head_dim, latent.q_rank or model.hidden),
                (model.head_dim - latent.rope_dim + model.value_dim, latent.kv_rank),
            ):
                products.append(Product(heads * width, rank, is_projection=True))
            traffic += self._rotation_traffic
        for product in products:
            self._product(product, again, unused)
        again["elementwise"] += traffic / self.rates.memory
        return again

    def _overlap_experts(self, forward: Seconds, backward: Seconds) -> None:
        """One micro-batch's forward pass runs beside another's backward pass."""
        traffic = forward["ep"] + backward["ep"]
        if traffic and self.setting.workload.micro_batches > 1:
            compute = sum(forward.values()) + sum(backward.values()) - traffic
            left = exposed(traffic, compute, self.rates.asynchronous, self.rates.expert_overlap)
            for seconds in (forward, backward):
                seconds["ep"] *= left / traffic

    def group(self, size: int, stride: int, blocking: bool = True) -> Group:
        """Of `size` ranks whose numbers are `stride` apart."""
        local = min(size, math.ceil(self.node_size / stride))
        rates = self.rates
        if blocking:
            return Group(size, local, rates.blocking_link, rates, rates.wait_seconds)
        return Group(size, local, rates.link, rates)

    def _matmul(
        self, shape: tuple[float, float, float], count: float, out: float, recipe: Recipe | None
    ) -> float:
        """`count` products in one kernel, with `out` bytes of traffic for each output."""
        rows, columns, depth = shape
        rate = self.rates.matmul
        operand_bytes = self.setting.width
        if recipe:
            rate *= self.rates.fp8_speedup
            rate *= self.rates.software_scales if recipe.software_scales else 1
            operand_bytes = self.setting.workload.arithmetic.product_bytes
        outputs = count * rows * columns
        computing = 2 * (outputs + self.rates.tail_outputs) * depth / rate
        traffic = count * (rows + columns) * depth * operand_bytes + outputs * out
        if self.rates.asynchronous:
            return _longer(computing, traffic / self.rates.memory)
        # A CPU's product first copies its operands into blocks.
        return computing + traffic / self.rates.memory

    def _product(self, product: Product, forward: Seconds, backward: Seconds) -> None:
        setting = self.setting
        width = setting.width
        outputs, inputs = product.outputs, product.inputs
        count = setting.local_experts if product.routed else 1
        rows = setting.routed_rows / count if product.routed else setting.tokens
        in_fp8 = product.is_projection and (setting.execution.fp8_experts or not product.routed)
        recipe = self._recipe if in_fp8 else None
        forward["matmul"] += self._matmul((rows, outputs, inputs), count, width, recipe)
        backward["matmul"] += self._matmul((rows, inputs, outputs), count, width, recipe)
        if recipe:
            # Only the weight's gradient needs the transposed copy, of one byte.
            each = count * (recipe.cast_bytes - product.frozen) / self.rates.memory
            casts_weight = not (setting.keeps_fp8 or setting.has_fp8_parameters)
            forward["elementwise"] += each * inputs * (rows + outputs * casts_weight)
            backward["elementwise"] += each * outputs * rows
        if product.frozen:
            return
        stored = 2 * setting.execution.gradient_bytes
        if setting.execution.fused_accumulation:
            backward["matmul"] += self._matmul((outputs, inputs, rows), count, stored, recipe)
        else:
            backward["matmul"] += self._matmul((outputs, inputs, rows), count, width, recipe)
            added = count * outputs * inputs * (width + stored)
            if setting.execution.sharding_stage >= 2 and setting.reduces_every_micro_batch:
                added /= setting.shards(product.routed)
            backward["elementwise"] += added / self.rates.memory

    def _embedding(self, part: Part, forward: Seconds, backward: Seconds) -> None:
        """Its gradient is a whole table of zeros, filled in and then added to the stored one."""
        setting = self.setting
        table = part.dense * 2 * (setting.width + setting.execution.gradient_bytes)
        forward["elementwise"] += 2 * self._whole_stream / self.rates.memory
        backward["elementwise"] += (3 * self._whole_stream + table) / self.rates.memory
        forward["tp"] += self._tp_gather * (1 if setting.execution.sequence_parallel else 2)
        backward["tp"] += self._tp_gather * setting.execution.sequence_parallel

    def _head(self, part: Part, forward: Seconds, backward: Seconds) -> None:
        """Each of the loss's copies of the logits is passed over about four times in all."""
        setting = self.setting
        count = len(part.products)
        logits = activations.logits(setting, part) * count
        copies = setting.execution.peak_logit_bytes + setting.execution.spare_logit_bytes
        loss = 2 * logits * copies / self.rates.memory
        norm = self._norm_traffic * activations.stream_bytes(setting) / self.rates.memory
        forward["loss"] += loss
        backward["loss"] += loss
        forward["elementwise"] += norm
        backward["elementwise"] += 2 * norm
        sums = 3 * self.group(setting.workload.tp, 1).all_reduce(4 * setting.tokens)
        forward["tp"] += count * (sums + self._tp_gather * setting.execution.sequence_parallel)
        backward["tp"] += count * self._tp_gather * 2

    def _layer(self, part: Part, forward: Seconds, backward: Seconds) -> None:
        setting = self.setting
        execution = setting.execution
        self._attention(part, forward, backward)
        # Two norms and two residual sums, the activation, and the rotation of queries and keys.
        stream = activations.stream_bytes(setting) * (2 * self._norm_traffic + 6)
        passes = activations.activation_of(setting).traffic
        traffic = stream + passes * activations.inner_bytes(setting, part) + self._rotation_traffic
        traffic *= activations.traced_share(setting, part)
        forward["elementwise"] += traffic / self.rates.memory
        backward["elementwise"] += 1.7 * traffic / self.rates.memory
        # Attention and the MLP each gather their input and scatter their output. Routed experts
        # are whole, and need neither.
        experts = setting.model.experts
        blocks = 1 if experts and part.has_experts and not experts.shared else 2
        # The overlap writes straight into the other ranks' memory, which only the links allow.
        within_node = setting.workload.tp <= self.node_size
        overlaps = execution.overlaps_tp and within_node and self.rates.asynchronous
        gather = self._tp_gather
        if setting.keeps_fp8 and execution.sequence_parallel:  # An input is cast before it is sent.
            gather = self.group(setting.workload.tp, 1).gather(self._whole_stream / setting.width)
        sending = blocks * (gather + self._tp_gather)
        planned = [each / setting.model.hidden * gather for each in part.tp_traffic or ()]
        for seconds, sent in zip((forward, backward), planned or (sending, sending), strict=True):
            seconds["tp"] += exposed(sent, seconds["matmul"], overlaps, self.rates.tp_overlap)
        if execution.sequence_parallel and execution.regathers_inputs:
            # The inputs are gathered again for the weights' gradients, beside a product.
            again = blocks * gather
            backward["tp"] += exposed(again, backward["matmul"], self.rates.asynchronous)
        if part.has_experts:
            self._dispatch(forward, backward)

    def _attention(self, part: Part, forward: Seconds, backward: Seconds) -> None:
        setting = self.setting
        workload = setting.workload
        fused = setting.execution.fused_attention
        # Only a fused kernel skips the scores between the samples of a packed row.
        keys = round(setting.attended_keys) if fused and setting.attended_keys else workload.seq_len
        flops = attention_flops(workload.model, part.layer, keys, "causal" if fused else "full")
        flops *= setting.tokens / setting.attention_ranks(part) / 3
        if fused:
            # The blocks on the diagonal are computed whole, and backward computes the scores again.
            once = flops * min(2, 1 + _ATTENTION_BLOCK / keys) / self.rates.attention
            if setting.execution.sdpa:
                once /= self.rates.sdpa
        else:
            once = (
                flops / self.rates.matmul + 2 * activations.score_bytes(setting) / self.rates.memory
            )
        forward["attention"] += once
        backward["attention"] += once * (_FUSED_BACKWARD if fused else 2)
        if workload.recompute == "selective":
            backward["attention"] += once
        if workload.cp > 1:
            self._exchange_context(once, forward, backward)

    def _exchange_context(self, attention: float, forward: Seconds, backward: Seconds) -> None:
        """A ring runs beside attention's seconds, whereas all-to-alls are waited for."""
        setting = self.setting
        workload = setting.workload
        ranks = self.group(workload.cp, workload.tp)
        keys_and_values = activations.key_value_bytes(setting)
        if setting.execution.context_exchange == "ring":
            ring = ranks.gather(keys_and_values * workload.cp)
            forward["cp"] += exposed(ring, attention, self.rates.asynchronous)
            backward["cp"] += exposed(
                2 * ring, _FUSED_BACKWARD * attention, self.rates.asynchronous
            )
            return
        model = setting.model
        queries_and_output = model.heads * (model.head_dim + model.value_dim) / workload.tp
        sent = queries_and_output * setting.tokens * setting.width
        sent += keys_and_values * activations.key_value_copies(setting)
        for seconds in (forward, backward):
            seconds["cp"] += 4 * ranks.all_to_all(sent / 4)

    def _dispatch(self, forward: Seconds, backward: Seconds) -> None:
        ranks = self.group(self.setting.workload.ep, 1)
        sorted_bytes, exchange_seconds = dispatch(self.setting, ranks)
        for seconds in (forward, backward):
            seconds["elementwise"] += sorted_bytes / self.rates.memory
            seconds["ep"] += exchange_seconds
        forward["ep"] += ranks.all_to_all(0)

    def _host(self, part: Part, seconds: Seconds, times: int) -> None:
        """An accelerator waits for the host only as far as its own work is the shorter."""
        workload = self.setting.workload
        execution = self.setting.execution
        each = times * self.rates.operator_seconds * execution.operator_cost
        host = 0.0 if execution.graphs else self._operators(part) * each
        if self.setting.gathers_every_micro_batch:
            units = 2 if part.has_experts and workload.ep > 1 else 1
            host += times * units * _GATHER_OPERATORS * self.rates.operator_seconds
        if part.has_experts:
            # What depends on the routing cannot be replayed.
            casts = 1 + _CAST_OPERATORS if self._recipe and execution.fp8_experts else 1
            host += self.setting.local_experts * _EXPERT_OPERATORS * casts * each
        if self.rates.asynchronous:
            device = sum(seconds.values())
            host = _longer(device, host) - device if part.kind == "layer" else 0
        # Routing reads its counts on the host, which empties the device's queue.
        if part.has_experts:
            routing = 0 if execution.graphs else _ROUTING_OPERATORS
            exchange = _EXCHANGE_OPERATORS if workload.ep > 1 else 0
            host += (routing + exchange) * each
        seconds["host"] += host

    def _operators(self, part: Part) -> int:
        """Those of a forward pass whose shapes are fixed."""
        workload = self.setting.workload
        operators = _OPERATORS[part.kind] + _ADAPTER_OPERATORS * len(part.adapted)
        if workload.tp > 1:
            operators += 4 * _COLLECTIVE_OPERATORS
        if part.kind == "layer" and self.setting.model.latent_attention:
            operators += _LATENT_OPERATORS
        if self._recipe:
            operators += _CAST_OPERATORS * sum(each.is_projection for each in part.products)
        return operators

    @cached_property
    def _recipe(self) -> Recipe | None:
        return recipe_of(self.setting.workload)

    @property
    def _whole_stream(self) -> float:
        return self.setting.tokens * self.setting.model.hidden * self.setting.width

    @cached_property
    def _tp_gather(self) -> float:
        return self.group(self.setting.workload.tp, 1).gather(self._whole_stream)

    @property
    def _norm_traffic(self) -> float:
        """In tensors of the residual stream."""
        return 2 if self.setting.execution.fused_norms else 28 / self.setting.width

    @property
    def _rotation_traffic(self) -> float:
        """With the copies that lay the heads out for attention."""
        setting = self.setting
        model = setting.model
        heads = model.heads + (model.heads if model.latent_attention else model.kv_heads)
        size = setting.tokens * heads * model.head_dim / setting.workload.tp * setting.width
        fused = setting.execution.fused_norms and setting.execution.fused_rotation
        rotation = 0 if model.family == "gpt2" else 2 if fused else 10
        return size * (2 + rotation + self._norm_traffic * model.qk_norm)
