"""A first look at many settings, without simulating a pipeline.

A small space is looked at whole. In a large one, the survey starts from plain settings and always
goes on with the neighbours of the most promising one, until it has seen as many as it may.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from bench_specs import InputError
from corecli.estimate.step import Estimate
from corecli.tune.layouts import likely_step
from corecli.tune.refusals import Rules
from corecli.tune.space import Grid, Point, Space

Score = Callable[[Estimate], float]

_CROWDING = 0.02
"""How much less promising a grid seems for each visit, so that its many variants leave room."""


def fullness(estimate: Estimate) -> float:
    """Above 1, the setting does not fit."""
    return estimate.peak_memory_bytes / max(1.0, estimate.memory_limit)


def promise(estimate: Estimate) -> float:
    """Lower is better. Being a little too full costs little, as another layout may mend it."""
    return likely_step(estimate) * max(1.0, fullness(estimate)) ** 4


@dataclass(frozen=True, order=True)
class Seen:
    score: float
    number: int
    """In the order of looking, which breaks ties."""
    space: Space = field(compare=False)
    point: Point = field(compare=False)
    estimate: Estimate = field(compare=False)


class Survey:
    def __init__(self, spaces: Sequence[Space], rules: Rules, score: Score = promise) -> None:
        self.seen: list[Seen] = []
        self.refusals: dict[Space, tuple[tuple[int, ...], str]] = {}
        """Why each space's plainest setting cannot run, which is the likeliest fault of the
        request itself, with how far from plain that setting is."""
        self.spaces = spaces
        self.complete = False
        self._rules = rules
        self._score = score
        self._runs: dict[tuple[Space, Point], Seen | None] = {}
        self._frontiers: dict[Space, list[tuple[float, Seen]]] = {space: [] for space in spaces}
        self._expansions: Counter[tuple[Space, Grid]] = Counter()

    def look(self, most: int) -> None:
        """At about `most` settings that can run."""
        spaces = list(self._frontiers)
        self.complete = sum(map(len, spaces)) <= most
        for space in spaces:
            if len(space) <= most / len(spaces) or self.complete:
                self.visit(space, ([point] for point in space))
                self._frontiers[space].clear()
                continue
            # Each framework gets a share, or the one with the best start would take it all.
            limit = len(self.seen) + most // (2 * len(spaces))
            self.visit(space, space.starts())
            self.spread([space], limit)
        self.spread(spaces, most)

    def spread(self, spaces: Sequence[Space], limit: int) -> None:
        frontiers = [self._frontiers[space] for space in spaces]
        while len(self.seen) < limit and any(frontiers):
            frontier = min(filter(None, frontiers), key=lambda each: each[0])
            priority, best = heapq.heappop(frontier)
            grid = (best.space, best.point.grid)
            if priority < (now := best.score * (1 + _CROWDING * self._expansions[grid])):
                heapq.heappush(frontier, (now, best))
                continue
            self._expansions[grid] += 1
            self.visit(best.space, best.space.neighbours(best.point))

    def visit(self, space: Space, settings: Iterable[Iterable[Point]]) -> list[Seen]:
        """Look at the first of each list that can run."""
        found = []
        for alternatives in settings:
            for point in alternatives:
                if (space, point) not in self._runs:
                    self._runs[space, point] = self._look_at(space, point)
                if seen := self._runs[space, point]:
                    found.append(seen)
                    break
        return found

    def _look_at(self, space: Space, point: Point) -> Seen | None:
        estimate = Estimate(space.workload(point), space.cluster)
        try:
            if refusal := self._rules.refusal(estimate.workload, estimate.layout):
                raise InputError(refusal)
            seen = Seen(self._score(estimate), len(self.seen), space, point, estimate)
        except InputError as error:
            if space not in self.refusals or _oddness(point) < self.refusals[space][0]:
                self.refusals[space] = (_oddness(point), str(error))
            return None
        self.seen.append(seen)
        heapq.heappush(self._frontiers[space], (seen.score, seen))
        return seen


def _oddness(point: Point) -> tuple[int, ...]:
    """By the axes that a setting uses besides dp, of which tp is the plainest, then by the rest."""
    sizes = (*point.grid[1:], point.vpp, point.ep)
    others = (point.recompute != "none") + len(point.options)
    return sum(size > 1 for size in sizes), point.grid.tp == 1, others
