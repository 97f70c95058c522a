"""A pipelined setting's best layout, and what can be told of it without one."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bench_specs import PipelineLayout
from corecli.estimate.step import Estimate
from corecli.layout.chain import TIE, Chain, Cuts
from corecli.layout.search.bisection import lightest_stages
from corecli.layout.search.uniform_layers import lightest_ranks

MOST_LAYOUTS_TRIED = 500
"""Up to so many, every layout is simulated; beyond, the even one and the planner's."""


def likely_step(estimate: Estimate) -> float:
    """`least_step`, and the time that a balanced pipeline takes to fill and drain."""
    workload = estimate.workload
    stage = estimate.least_seconds / workload.micro_batches / workload.vpp
    return estimate.least_step + (workload.pp - 1) * stage


def may_fit(estimate: Estimate) -> bool:
    """False only if no layout fits: every part has at least one micro-batch in flight."""
    if estimate.workload.pp == 1 or estimate.workload.layout:
        return estimate.fits
    held = estimate.footprint
    mean = (sum(held.state) + sum(held.activations) / estimate.workload.vpp) / estimate.workload.pp
    return mean + held.working <= estimate.room


def best_layout(
    estimate: Estimate,
    accepts: Callable[[PipelineLayout], bool],
    to_beat: float,
    also: PipelineLayout | None = None,
) -> Estimate | None:
    """The estimate under the fastest layout that fits and is accepted; the even one in a tie.

    Layouts that cannot be faster than `to_beat` seconds are not simulated. `also` is one more
    to try, if it has the right number of stages.
    """
    workload = estimate.workload
    if workload.pp == 1 or workload.layout:
        return estimate if estimate.fits else None
    chain = estimate.chain
    even = chain.cuts(estimate.layout)
    given = [chain.cuts(also)] if also and len(also.stages) == chain.pipeline.stages else []
    cuts = np.concatenate([even, *given, *_other_layouts(chain)])
    hopeful = estimate.least_steps(cuts) <= to_beat
    cuts = cuts[hopeful & (chain.excess(cuts) == 0)]
    if not len(cuts):
        return None
    steps = estimate.step_times(cuts)
    for index in np.argsort((steps / steps.min() / TIE).round(), kind="stable"):
        if (cuts[index] == even).all():
            return estimate
        if accepts(layout := chain.layout(cuts[index])):
            return replace(estimate, workload=workload.model_copy(update={"layout": str(layout)}))
    return None


def _other_layouts(chain: Chain) -> list[Cuts]:
    parts = len(chain.parts)
    stages = chain.pipeline.stages
    if math.comb(parts - 1, stages - 1) <= MOST_LAYOUTS_TRIED:
        inner = itertools.combinations(range(1, parts), stages - 1)
        return [np.array([(0, *each, parts) for each in inner])]
    found = lightest_ranks(chain)
    if found is None and (cuts := lightest_stages(chain)) is not None:
        return [cuts]
    return found or []
