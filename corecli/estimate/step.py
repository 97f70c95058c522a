"""A workload's estimated step on a cluster. Each figure is worked out when first asked for."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

import numpy as np

from bench_specs import Breakdown, Execution, LayoutCosts, PartCost, PipelineLayout, Workload
from corecli.estimate.cluster import GIB, Cluster
from corecli.estimate.filling import (
    Filling,
    MicroBatches,
    fullest_micro_batches,
    read_filling,
    typical_micro_batches,
)
from corecli.estimate.memory import Memory
from corecli.estimate.parts import Setting
from corecli.estimate.passes import Passes
from corecli.estimate.seconds import (
    PartSeconds,
    layout_costs,
    overhead_seconds,
    part_seconds,
    transfer_seconds,
)
from corecli.layout.chain import Chain, Cuts
from corecli.layout.execution import execution_of
from corecli.layout.memory import Footprint
from corecli.layout.schedule import Floats, Pipeline

FRAGMENTATION = 0.04
"""What an allocator reserves beyond what it has handed out, as a share of that."""
CONTEXT_BYTES = 1.0 * GIB
"""The CUDA context and the libraries' workspaces; on a CPU, the process with its framework."""
COMMUNICATOR_BYTES = 0.5 * GIB
"""NCCL's buffers, for each parallel axis in use."""
TIGHT_BYTES = 4.0 * GIB
"""Runs on GPUs have run out of memory with nearly so much estimated to be spare."""
TIGHT_SHARE = 0.05
"""The same as a share of the device's memory, which counts where it is more."""

_SIMULATED_PASSES = 250
_even_layout = lru_cache(maxsize=256)(PipelineLayout.even)


@lru_cache(maxsize=1024)
def _shared(pipeline: Pipeline) -> Pipeline:
    """An equal pipeline that may already know its micro-batches in flight."""
    return pipeline


@dataclass(frozen=True)
class Estimate:
    """For a workload with at most one framework, whose axes divide its model.

    Memory costs least to work out, then `least_seconds`, then `step_seconds`.
    """

    workload: Workload
    cluster: Cluster
    stated: Execution | None = None
    """In place of what the framework states."""
    measured_filling: Filling | None = None
    """A stored run's, in place of what the workload's data gives."""

    @cached_property
    def filling(self) -> Filling:
        return self.measured_filling or read_filling(self.workload)

    @cached_property
    def layout(self) -> PipelineLayout:
        """The workload's own; the even one if it has none, or has yet to be planned."""
        workload = self.workload
        if workload.layout not in (None, "auto"):
            return workload.pipeline_layout()
        model = workload.model
        return _even_layout(model.layers, workload.pp * workload.vpp, model.mtp_layers)

    @cached_property
    def execution(self) -> Execution:
        execution = self.stated or execution_of(self.workload, self.cluster.device, self.layout)
        if self.cluster.sequence_parallel and self.workload.tp > 1:
            execution = replace(execution, sequence_parallel=True)
        if not self.cluster.overlap:
            execution = replace(execution, overlaps_gradients=False, overlaps_weights=False)
        return execution

    @cached_property
    def pipeline(self) -> Pipeline:
        """Of the fullest step, which decides the memory."""
        return self._pipeline_of(self._fullest.number)

    @cached_property
    def _typical(self) -> MicroBatches:
        return typical_micro_batches(self.workload, self.filling)

    @cached_property
    def _fullest(self) -> MicroBatches:
        return fullest_micro_batches(self.workload, self.filling)

    def _pipeline_of(self, count: int) -> Pipeline:
        """With all of the micro-batches, or with enough of them to reach the steady state."""
        workload = self.workload
        schedule = self.execution.schedule or ("interleaved" if workload.vpp > 1 else "1f1b")
        pp = workload.pp
        if schedule != "gpipe" and 2 * pp * workload.vpp * count > _SIMULATED_PASSES:
            count = min(count, 4 * pp + count % pp)
        return _shared(Pipeline(pp, workload.vpp, count, schedule))

    @property
    def footprint(self) -> Footprint:
        return self._memory.footprint

    @cached_property
    def costs(self) -> LayoutCosts:
        return layout_costs(self._passes, self._part_costs)

    @cached_property
    def chain(self) -> Chain:
        """For the layout planner. It takes just those layouts under which the estimate `fits`."""
        *rest, head = self.footprint.state
        needed = replace(self.footprint, state=(*rest, head + self._memory.spare))
        return Chain(self.costs, self._pipeline_of(self._typical.number), needed, self.room)

    @cached_property
    def rank_memory_bytes(self) -> list[int]:
        """The allocated peak on each pipeline rank."""
        state = self.pipeline.by_rank(self._by_stage(self.footprint.state))[0]
        return [int(each) for each in state + self._moments.max(axis=1) + self.footprint.working]

    @cached_property
    def peak_memory_bytes(self) -> int:
        return max(self.rank_memory_bytes)

    @property
    def memory(self) -> dict[str, int]:
        """The fullest rank's peak by kind."""
        rank = self.rank_memory_bytes.index(self.peak_memory_bytes)
        counts = self.pipeline.in_flight[rank, self._moments[rank].argmax()]
        stages = [range(*self._spans[stage]) for stage in self._stages_of(rank)]
        places = [place for stage in stages for place in stage]
        in_flight = [count for stage, count in zip(stages, counts, strict=True) for _ in stage]
        return self._memory.by_kind(places, in_flight)

    @cached_property
    def room(self) -> float:
        """What a rank may allocate, with room left for all that is not allocated."""
        workload = self.workload
        outside = CONTEXT_BYTES
        if self.cluster.device != "cpu":
            axes = sum(size > 1 for axis, size in workload.axes.items() if axis != "vpp")
            outside += axes * COMMUNICATOR_BYTES
        return max(0.0, self.cluster.capacity(workload) - outside) / (1 + FRAGMENTATION)

    @cached_property
    def memory_limit(self) -> float:
        """The peak that still fits. The head's rank may need more than its own peak."""
        beyond_peak = self.rank_memory_bytes[-1] + self._memory.spare - self.peak_memory_bytes
        return max(0.0, self.room - max(0, beyond_peak))

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.memory_limit

    @property
    def tight(self) -> bool:
        """Whether it fits, but by so little that it may well not."""
        spare = self.memory_limit - self.peak_memory_bytes
        least = 0 if self.cluster.device == "cpu" else TIGHT_BYTES
        return 0 <= spare < max(least, TIGHT_SHARE * self.cluster.capacity(self.workload))

    @cached_property
    def least_seconds(self) -> float:
        """No layout's step is shorter: the mean rank's work, without any waiting."""
        total = 0.0
        for cost, count in self._counted_costs:
            passes = self._typical.number * (cost.forward + cost.backward)
            total += count * (passes + cost.optimizer)
        return total / self.workload.pp

    @cached_property
    def least_step(self) -> float:
        """A closer bound: some rank has the mean load, and some its share of whole layers."""
        workload = self.workload
        if workload.pp == 1:
            return self.step_seconds
        loads = [(cost.forward + cost.backward, count) for cost, count in self._counted_costs]
        whole = max(math.ceil(count / workload.pp) * load for load, count in loads)
        busiest = max(whole, sum(count * load for load, count in loads) / workload.pp)
        transfer = transfer_seconds(self._passes, self._part_costs[1].forward)
        passes = workload.micro_batches * (busiest + (2 * workload.vpp - 1) * transfer)
        update = sum(count * cost.optimizer for cost, count in self._counted_costs) / workload.pp
        return passes + update + overhead_seconds(self._passes)

    @cached_property
    def step_seconds(self) -> float:
        if self.workload.pp == 1:
            return self.least_seconds + overhead_seconds(self._passes)
        return float(self.step_times(self._cuts)[0])

    def step_times(self, cuts: Cuts) -> Floats:
        """The step's seconds under each of these layouts."""
        step = self.chain.step_times(cuts)
        pipeline = self.chain.pipeline
        if left := self._typical.number - pipeline.micro_batches:
            # Each further round of pp micro-batches takes as long as the last one did.
            shorter = replace(pipeline, micro_batches=pipeline.micro_batches - pipeline.pp)
            before = replace(self.chain, pipeline=shorter).step_times(cuts)
            step += (step - before) * left / pipeline.pp
            # The busiest rank may begin to hold the others up only after the simulated rounds.
            step = np.maximum(step, self.least_steps(cuts))
        return step

    def least_steps(self, cuts: Cuts) -> Floats:
        """A rank waits for the first stages before it, does its own work, and is waited for."""
        chain = self.chain
        first = np.diff(chain.cost[cuts])[:, : chain.pipeline.pp]
        waits = first.cumsum(axis=1) - first
        passes = (waits + self._typical.number * chain.rank_costs(cuts)).max(axis=1)
        update = chain.pipeline.by_rank(chain.phases(cuts)[2]).max(axis=1)
        least: Floats = passes + update + self.costs.overhead
        return least

    @property
    def breakdown(self) -> Breakdown:
        """As a measured run's: means over the ranks, which add up to the step."""
        forward, backward, once = self._mean_rank
        parts = {
            "forward": sum(forward.values()),
            "backward": sum(backward.values()),
            "optimizer": once["optimizer"],
            "other": self.costs.overhead,
        }
        if waits := once["dp"] + once["pp"]:
            parts["communication"] = waits
        if self.workload.pp > 1:
            parts["idle"] = self._idle
        return Breakdown(**parts)

    @property
    def causes(self) -> dict[str, float]:
        """The step's seconds by cause, the largest first. An axis's are its exposed traffic."""
        total: dict[str, float] = defaultdict(float)
        for phase in self._mean_rank:
            for cause, seconds in phase.items():
                total[cause] += seconds
        total["host"] += self.costs.overhead
        total["idle"] = self._idle
        return {name: total[name] for name in sorted(total, key=lambda n: -total[n]) if total[name]}

    @property
    def _idle(self) -> float:
        if self.workload.pp == 1:
            return 0.0
        return max(0.0, self.step_seconds - self.least_seconds - self.costs.overhead)

    @cached_property
    def _mean_rank(self) -> list[dict[str, float]]:
        """The seconds of the forward passes, the backward passes and the rest, by cause."""
        workload = self.workload
        repeats = (self._typical.number, self._typical.number, 1)
        phases: list[dict[str, float]] = [defaultdict(float) for _ in repeats]
        for index, count in Counter(self._setting.parts[1]).items():
            for total, times, phase in zip(phases, repeats, self._seconds[index], strict=True):
                for cause, seconds in phase.items():
                    total[cause] += seconds * count * times / workload.pp
        return phases

    @cached_property
    def _setting(self) -> Setting:
        """Of the typical step, which decides the time."""
        keys = self.filling.attended_keys if self.filling.packed_rows else None
        return Setting(self.workload, self.execution, self._typical.rows, keys)

    @cached_property
    def _memory(self) -> Memory:
        return Memory(Setting(self.workload, self.execution, self._fullest.rows))

    @cached_property
    def _passes(self) -> Passes:
        cluster = self.cluster
        return Passes(self._setting, cluster.rates(self.workload), cluster.node_size(self.workload))

    @cached_property
    def _seconds(self) -> list[PartSeconds]:
        return [part_seconds(self._passes, part) for part in self._setting.parts[0]]

    @cached_property
    def _part_costs(self) -> list[PartCost]:
        return [each.cost for each in self._seconds]

    @cached_property
    def _counted_costs(self) -> list[tuple[PartCost, int]]:
        """Each distinct part's, with how many places it stands at."""
        places = self._setting.parts[1]
        return [(cost, places.count(index)) for index, cost in enumerate(self._part_costs)]

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        """The places of each stage's parts, from the first to one past the last."""
        stages = self.layout.stages
        sizes = (each.embedding + len(each.layers) + each.mtp_layers + each.head for each in stages)
        return list(pairwise(accumulate(sizes, initial=0)))

    @property
    def _cuts(self) -> Cuts:
        return np.array([[0, *(end for _, end in self._spans)]])

    def _by_stage(self, per_part: tuple[int, ...]) -> Floats:
        return np.array([[sum(per_part[start:end]) for start, end in self._spans]], float)

    @cached_property
    def _moments(self) -> Floats:
        """[ranks, moments]: the activations held, whenever memory may peak."""
        pipeline = self.pipeline
        staged = self._by_stage(self.footprint.activations).reshape(pipeline.vpp, pipeline.pp)
        held: Floats = np.einsum("rmv,vr->rm", pipeline.in_flight, staged)
        return held

    def _stages_of(self, rank: int) -> range:
        return range(rank, self.pipeline.stages, self.pipeline.pp)
