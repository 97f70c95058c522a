"""The seconds of each part: its passes, its traffic between replicas, and its update."""

from collections import defaultdict
from typing import NamedTuple

from bench_specs import LayoutCosts, PartCost
from corecli.estimate import activations
from corecli.estimate.parts import FP32_BYTES, Part, Setting
from corecli.estimate.passes import Passes, Seconds, exposed

_TRANSFER_OPERATORS = 30
_STEP_OPERATORS = 100
_MUON_ITERATIONS = 5

_NORM_TRAFFIC = FP32_BYTES
"""The norm reads a gradient."""
_CLIPPING_TRAFFIC = 2 * FP32_BYTES
"""Clipping reads it and writes it."""
_WEIGHT_TRAFFIC = 3 * FP32_BYTES
"""The update reads it again, and reads and writes the weight."""


class PartSeconds(NamedTuple):
    forward: Seconds
    backward: Seconds
    """These two are for one micro-batch."""
    once: Seconds
    """The update, and the traffic that a step waits for outside its passes."""

    @property
    def cost(self) -> PartCost:
        return PartCost(*(sum(each.values()) for each in self))


def part_seconds(passes: Passes, part: Part) -> PartSeconds:
    seconds = PartSeconds(*passes.of(part), defaultdict(float))
    windows = (sum(seconds.forward.values()), sum(seconds.backward.values()))
    _replica_traffic(passes, part, seconds, *windows)
    _update(passes, part, seconds.once)
    workload = passes.setting.workload
    if part.kind == "head" and workload.model.tied and workload.pp > 1:
        ends = passes.group(2, workload.devices - workload.devices // workload.pp)
        seconds.once["pp"] += ends.all_reduce(part.dense * passes.setting.execution.reduce_bytes)
    return seconds


def layout_costs(passes: Passes, costs: list[PartCost]) -> LayoutCosts:
    """From those of the distinct parts."""
    embedding, *inner, head = (costs[index] for index in passes.setting.parts[1])
    layers = passes.setting.workload.model.layers
    return LayoutCosts(
        unit="seconds",
        embedding=embedding,
        layers=tuple(inner[:layers]),
        head=head,
        mtp_layers=tuple(inner[layers:]),
        transfer=transfer_seconds(passes, costs[1].forward),
        overhead=overhead_seconds(passes),
    )


def _replica_traffic(
    passes: Passes, part: Part, seconds: PartSeconds, forward: float, backward: float
) -> None:
    """A part's traffic can hide behind one pass of a part like it. The embedding has none."""
    setting = passes.setting
    execution = setting.execution
    workload = setting.workload
    gather = 0.0
    scatter = 0.0
    across_copies = 0.0
    # Weights that are gathered in fp8 take a byte less.
    in_fp8 = setting.has_fp8_parameters and not part.frozen
    narrow = setting.projection_weights(part) if in_fp8 else (0, 0)
    for size, routed, stride in (
        (part.dense, False, workload.tp),
        (part.routed, True, workload.ep),
    ):
        if size:
            shards = setting.shards(routed)
            sharing = passes.group(shards, stride, blocking=False)
            copies = passes.group(
                setting.replicas(routed) // shards, stride * shards, blocking=False
            )
            gather += sharing.gather(size * setting.width - narrow[routed])
            scatter += sharing.scatter(size * execution.reduce_bytes)
            across_copies += copies.all_reduce(size / shards * execution.reduce_bytes)
    if part.frozen and execution.sharding_stage == 3:
        gather += passes.group(setting.shards(False), workload.tp, blocking=False).gather(
            part.frozen * setting.width
        )
    hides_weights = execution.overlaps_weights and passes.rates.asynchronous
    hides_gradients = execution.overlaps_gradients and passes.rates.asynchronous
    stage = execution.sharding_stage
    hidden = passes.rates.replica_overlap
    gathering = seconds.forward if setting.gathers_every_micro_batch else seconds.once
    gathering["dp"] += exposed(gather, forward, hides_weights, hidden)
    in_backward = 0.0
    if stage == 3 and execution.keeps_gathered == "layer" and part.kind == "layer":
        in_backward += gather
    at_the_end = scatter + across_copies
    if setting.reduces_every_micro_batch:
        each_time = scatter if stage else across_copies
        in_backward += each_time
        at_the_end -= each_time
    seconds.backward["dp"] += exposed(in_backward, backward, hides_gradients, hidden)
    unused = max(0, backward - in_backward)
    seconds.once["dp"] += exposed(at_the_end, unused, hides_gradients, hidden)


def _update(passes: Passes, part: Part, once: Seconds) -> None:
    setting = passes.setting
    execution = setting.execution
    rates = passes.rates
    whole = part.dense + part.routed
    shard = setting.shard(part.dense, part.routed)
    # The state is read and written.
    traffic = shard * _update_traffic(setting) + 2 * setting.state_bytes(part)
    cleared = (whole if execution.sharding_stage < 2 else shard) * execution.gradient_bytes
    once["optimizer"] += (traffic + cleared) / rates.optimizer
    if setting.workload.optimizer.rule.takes_whole_matrices and whole:
        # A rank orthogonalises each matrix that it has a piece of, which at stage 3 is every one.
        share = 1 if execution.sharding_stage == 3 else shard / whole
        once["optimizer"] += _MUON_ITERATIONS * part.orthogonalisation_flops * share / rates.matmul
        if execution.sharding_stage == 3:
            sharing = passes.group(setting.shards(False), setting.workload.tp)
            once["dp"] += sharing.gather(sum(setting.projection_weights(part)) * setting.width)
    if not rates.asynchronous:
        once["optimizer"] += (
            (2 + len(part.products)) * rates.operator_seconds * execution.operator_cost
        )
    if execution.offloads_optimizer and rates.asynchronous:
        # The host's memory is taken to serve each device as fast as the link to it.
        copied = shard * (execution.gradient_bytes + setting.width)
        once["optimizer"] += (traffic + copied) / rates.host


def _update_traffic(setting: Setting) -> int:
    """The bytes that an update reads and writes for each parameter, besides its state."""
    optimizer = setting.workload.optimizer
    traffic = _NORM_TRAFFIC + _WEIGHT_TRAFFIC
    if optimizer.clip:
        traffic += _CLIPPING_TRAFFIC
    if setting.has_masters:
        traffic += FP32_BYTES + setting.width  # The master is copied to the model's weight.
    return traffic


def transfer_seconds(passes: Passes, layer_forward: float) -> float:
    setting = passes.setting
    workload = setting.workload
    if workload.pp == 1:
        return 0.0
    stages = passes.group(workload.pp, workload.devices // workload.pp)
    overlaps = setting.execution.overlaps_stages and passes.rates.asynchronous
    window = layer_forward * workload.model.layers / (workload.pp * workload.vpp)
    # A rank waits for what it sends, as well as for what it receives.
    sending = exposed(2 * stages.send(activations.stream_bytes(setting)), window, overlaps)
    return sending + _TRANSFER_OPERATORS * passes.rates.operator_seconds


def overhead_seconds(passes: Passes) -> float:
    """The sums of the loss and the gradient norm over all ranks, and the step's own code."""
    everyone = passes.group(passes.setting.workload.devices, 1)
    return 2 * everyone.all_reduce(0) + _STEP_OPERATORS * passes.rates.operator_seconds
