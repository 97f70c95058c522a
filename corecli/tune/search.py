"""The fastest settings that fit: a survey, then layouts and simulation for those that may win."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bench_specs import PipelineLayout
from corecli.estimate.step import Estimate
from corecli.layout.chain import TIE
from corecli.tune.layouts import best_layout, may_fit
from corecli.tune.refusals import Rules
from corecli.tune.space import Point, Space
from corecli.tune.survey import Seen, Survey, fullness
from corecli.workload.request import Request, merged_over_overrides


@dataclass(frozen=True)
class Effort:
    """Counts rather than seconds, so that every machine gives the same answer."""

    whole: int = 4000
    """Up to so many settings, the survey looks at all."""
    settings: int = 2000
    """How many it looks at where there are more."""
    stages: float = 4000
    """The most interleaved stages, over all settings, whose layouts are planned and simulated."""


@dataclass(frozen=True)
class Candidate:
    space: Space
    point: Point
    estimate: Estimate
    refusal: str | None = None
    """Why bench's own trainer cannot run it, where it was taken for want of any other."""

    @property
    def framework(self) -> str | None:
        return self.space.framework

    @property
    def settings(self) -> dict[str, Any]:
        """Dotted workload keys, as `--set` takes them."""
        keys = {"framework": self.framework, **self.point.keys}
        keys["layout"] = self.estimate.workload.layout
        keys |= {f"{self.framework}.{name}": value for name, value in self.point.options}
        return {key: value for key, value in keys.items() if value is not None}

    @property
    def request(self) -> Request:
        """The user's keys with these settings."""
        frameworks = [self.framework] if self.framework else None
        keys = {"layout": None} | self.settings | {"framework": frameworks}
        return merged_over_overrides(self.space.request, keys)


@dataclass(frozen=True)
class Outcome:
    best: list[Candidate]
    """The fastest first. Empty if nothing fits."""
    survey: Survey
    exhaustive: bool
    """Whether every setting was either estimated or shown to be no faster."""


def search(
    spaces: Sequence[Space], rules: Rules, top: int, effort: Effort | None = None
) -> Outcome:
    effort = effort or Effort()
    survey = Survey(spaces, rules)
    survey.look(effort.whole if sum(map(len, spaces)) <= effort.whole else effort.settings)
    if not survey.complete and not any(seen.estimate.fits for seen in survey.seen):
        survey = Survey(spaces, rules, fullness)
        survey.look(effort.settings // 2)
    leaders = _Leaders(top)
    stages_left = effort.stages
    exhaustive = survey.complete
    for seen in sorted(survey.seen):
        workload = seen.estimate.workload
        to_beat = leaders.to_beat(seen) * (1 + TIE)
        if not may_fit(seen.estimate) or seen.estimate.least_step > to_beat:
            continue
        if workload.vpp > 1:  # A plain pipeline is quick to plan, and may fit where no other does.
            if stages_left <= 0 and (to_beat < math.inf or not seen.estimate.fits):
                exhaustive = False
                continue
            stages_left -= workload.pp * workload.vpp
        if estimate := best_layout(seen.estimate, partial(_accepts, rules, seen), to_beat):
            leaders.add(replace(seen, score=_rounded(estimate.step_seconds), estimate=estimate))
    if leaders.best():
        _improve_winner(leaders, survey, rules)
    best = [Candidate(seen.space, seen.point, seen.estimate) for seen in leaders.best()]
    return Outcome(best, survey, exhaustive)


def _improve_winner(leaders: "_Leaders", survey: Survey, rules: Rules) -> None:
    """Until no change of one key beats it, whatever the survey and the layouts had to leave out."""
    winner = None
    while winner is not leaders.best()[0]:
        winner = leaders.best()[0]
        to_beat = winner.estimate.step_seconds * (1 - TIE)
        for seen in sorted(survey.visit(winner.space, winner.space.neighbours(winner.point, None))):
            if seen.point == winner.point or not may_fit(seen.estimate):
                continue
            if seen.estimate.least_step >= to_beat:
                continue
            accepts = partial(_accepts, rules, seen)
            estimate = best_layout(seen.estimate, accepts, to_beat, winner.estimate.layout)
            if estimate and estimate.step_seconds < to_beat:
                leaders.add(replace(seen, score=_rounded(estimate.step_seconds), estimate=estimate))
                to_beat = estimate.step_seconds * (1 - TIE)


class _Leaders:
    """The fastest variant of each of the fastest divisions.

    A division is a framework, its axes and its micro-batch. Its variants differ in recomputation
    and options, and would fill the list with near copies. They only make up a list that is short.
    """

    def __init__(self, top: int) -> None:
        self._top = top
        self._divisions: dict[object, Seen] = {}
        self._variants: list[Seen] = []

    def to_beat(self, seen: Seen) -> float:
        if len(self._divisions) < self._top:
            return math.inf
        rival = self._divisions.get(_division(seen)) or max(self._divisions.values())
        return rival.estimate.step_seconds

    def add(self, seen: Seen) -> None:
        rival = self._divisions.setdefault(_division(seen), seen)
        if rival is not seen:
            self._divisions[_division(seen)] = min(rival, seen)
            self._variants.append(max(rival, seen))
        # A setting may come again with a better layout.
        self._variants = [
            each for each in self._variants if each is seen or each.number != seen.number
        ]
        if len(self._divisions) > self._top:
            del self._divisions[_division(max(self._divisions.values()))]

    def best(self) -> list[Seen]:
        return sorted([*self._divisions.values(), *sorted(self._variants)][: self._top])


def _division(seen: Seen) -> object:
    return seen.space, seen.point._replace(recompute="", options=())


def _rounded(seconds: float) -> float:
    """So that rounding in a long sum does not break a tie."""
    return float(f"{seconds:.9g}")


def _accepts(rules: Rules, seen: Seen, layout: PipelineLayout) -> bool:
    workload = seen.estimate.workload.model_copy(update={"layout": str(layout)})
    return rules.refusal(workload, layout) is None
