"""The settings among which one framework's fastest is sought, and which of them are neighbours."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from bench_specs import DEVICE_AXES, InputError, Workload
from corecli.estimate.cluster import Cluster
from corecli.layout.costs import check_size
from corecli.plugins.manager import get_plugins
from corecli.workload.job import framework_options
from corecli.workload.request import Request, merged_over_overrides
from corecli.workload.resolve import resolve
from corecli.workload.validation import validated

TUNED_KEYS = (*DEVICE_AXES, "vpp", "ep", "micro_batch", "recompute", "layout")
MAX_DEVICES = 1_000_000

_RECOMPUTE = ("none", "selective", "per_op", "full")
_STARTING_GRIDS = 24

Options = tuple[tuple[str, Any], ...]


class Grid(NamedTuple):
    dp: int
    cp: int
    tp: int
    pp: int


class Point(NamedTuple):
    """A setting, but for its layout."""

    grid: Grid
    vpp: int
    ep: int
    micro_batch: int
    recompute: str
    options: Options

    @property
    def keys(self) -> dict[str, Any]:
        rest = {"vpp": self.vpp, "ep": self.ep, "micro_batch": self.micro_batch}
        return self.grid._asdict() | rest | {"recompute": self.recompute}


@cache
def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class Space:
    """Every division of the devices and the batch that keeps what the request has fixed."""

    def __init__(
        self,
        request: Request,
        framework: str | None,
        devices: int,
        cluster: Cluster,
        own_trainer: bool = True,
        as_last_resort: bool = False,
    ) -> None:
        """`own_trainer` leaves out the options that only the framework's script has."""
        self.request = request
        self.framework = framework
        self.devices = devices
        self.cluster = cluster
        # The axes need not suit one another yet, as some are still to be chosen.
        open_keys = dict.fromkeys((*TUNED_KEYS, "nodes"))
        base = resolve(merged_over_overrides(request, open_keys), framework)
        check_size(base.model.layers)
        own = request.get("plugins", {}).get(framework, {})
        given = {
            key: value
            for keys in (request, own)
            for key in open_keys
            if (value := keys.get(key)) is not None
        }
        if isinstance(given.get("layout"), list):
            given["layout"] = ",".join(map(str, given["layout"]))
        if given.get("layout") == "auto":
            del given["layout"]
        checked = validated(Workload, dict(base) | given)
        self.fixed = {key: getattr(checked, key) for key in given if key != "nodes"}
        self.base = checked.model_copy(update={"device": cluster.device})
        if devices % self.base.nodes:
            raise InputError(f"{devices} devices cannot be dealt over {self.base.nodes} nodes.")
        self.given_options: dict[str, Any] = self.base.plugins.get(framework or "", {})
        self._plugin = get_plugins().framework(framework) if framework else None
        self._with_script = not own_trainer
        self.last_resort: Options = ()
        if self._plugin:
            self._with_script |= self._plugin.is_script(framework_options(self.base))
            self.last_resort = self._free(self._plugin.last_resort(self.base)) * as_last_resort
        has_per_op = self._plugin is not None and "recompute_per_op" in self._plugin.modes
        levels = [level for level in _RECOMPUTE if level != "per_op" or has_per_op]
        self._recomputations = [self.fixed["recompute"]] if "recompute" in self.fixed else levels
        self._choices: dict[Grid, list[Options]] = {}
        self._likest: dict[tuple[Grid, Options], list[Options]] = {}
        self._script_names: set[str] = set()

    def workload(self, point: Point) -> Workload:
        keys = point.keys
        if self.framework:
            options = self.given_options | dict(point.options)
            keys["plugins"] = self.base.plugins | {self.framework: options}
        return self.base.model_copy(update=keys)

    def __iter__(self) -> Iterator[Point]:
        for grid in self.grids:
            for micro_batch in self._micro_batches(grid):
                for recompute in self._recomputations:
                    for vpp in self._virtual_stages(grid):
                        for ep in self._expert_ranks(grid):
                            for options in self.choices(grid):
                                yield Point(grid, vpp, ep, micro_batch, recompute, options)

    def __len__(self) -> int:
        domains = (self._micro_batches, self._virtual_stages, self._expert_ranks, self.choices)
        count = sum(math.prod(len(domain(grid)) for domain in domains) for grid in self.grids)
        return count * len(self._recomputations)

    @cached_property
    def grids(self) -> list[Grid]:
        base = self.base
        found = [
            Grid(dp, cp, tp, self.devices // (dp * cp * tp))
            for dp in self._kept("dp", divisors(math.gcd(self.devices, base.global_batch)))
            for tp in self._kept("tp", divisors(math.gcd(self.devices // dp, base.model.heads)))
            for cp in self._kept("cp", divisors(math.gcd(self.devices // dp // tp, base.seq_len)))
        ]
        domains = (self._micro_batches, self._virtual_stages, self._expert_ranks)
        return [
            grid
            for grid in sorted(found, key=lambda grid: -grid.dp)
            if self._kept("pp", [grid.pp]) and all(domain(grid) for domain in domains)
        ]

    def choices(self, grid: Grid) -> list[Options]:
        """The framework's own options, but for those that the request has set."""
        if grid not in self._choices:
            own: Sequence[Mapping[str, Any]] = [{}]
            scripts: Sequence[Mapping[str, Any]] = [{}]
            if self._plugin:
                workload = self.base.model_copy(update=grid._asdict())
                node = self.cluster.node_size(workload)
                own = self._plugin.tuning_choices(workload, node)
                if self._with_script:
                    scripts = self._plugin.script_tuning_choices(workload, node)
                    self._script_names.update(*scripts)
            if self.cluster.sequence_parallel:
                own = [each for each in own if each.get("sequence_parallel") is not False]
            joined = (self._free({**first, **second}) for first in own for second in scripts)
            self._choices[grid] = [each + self.last_resort for each in dict.fromkeys(joined)]
        return self._choices[grid]

    def script_options(self, point: Point) -> list[str]:
        """Those of its options that only the framework's script has."""
        return [name for name, _ in point.options if name in self._script_names]

    def _free(self, options: Mapping[str, Any]) -> Options:
        return tuple(item for item in options.items() if item[0] not in self.given_options)

    def starts(self) -> Iterator[Iterable[Point]]:
        """Plain settings to search from. Each list holds one setting under every set of options."""

        def oddness(grid: Grid) -> tuple[float, int]:
            node = self.cluster.node_size(self.base.model_copy(update=grid._asdict()))
            return grid.cp * max(1, grid.tp / node) ** 2, grid.tp * grid.pp

        for grid in sorted(self.grids, key=oddness)[:_STARTING_GRIDS]:
            # With full recomputation too, or a grid that fits only so would never be gone on with.
            for ep, recompute in itertools.product((1, 8, self.devices), ("none", "full")):
                yield self._nearest(Point(grid, 1, ep, 1, recompute, ()))

    def neighbours(self, point: Point, nearest: int | None = 5) -> Iterator[Iterable[Point]]:
        """The settings one change away, in lists as `starts` gives them.

        A number is changed to so many of the `nearest` values, or to all.
        """
        grid = point.grid
        for options in self.choices(grid):
            changed = {name for name, _ in {*options} ^ {*point.options}}
            if changed <= self._script_names or changed.isdisjoint(self._script_names):
                yield [point._replace(options=options)]
        changes: dict[str, Sequence[Any]] = {
            "recompute": self._recomputations,
            "micro_batch": _around(point.micro_batch, self._micro_batches(grid))[:nearest],
            "vpp": _around(point.vpp, self._virtual_stages(grid))[:nearest],
            "ep": _around(point.ep, self._expert_ranks(grid))[:nearest],
            "grid": self._adjacent_grids(grid),
        }
        for key, values in changes.items():
            for value in values:
                yield self._nearest(point._replace(**{key: value}))

    def _adjacent_grids(self, grid: Grid) -> list[Grid]:
        """For each two axes, the nearest grids that move a factor from one to the other."""
        moves: dict[tuple[int, ...], list[Grid]] = {}
        for other in self.grids:
            signs = tuple((new > old) - (new < old) for new, old in zip(other, grid, strict=True))
            if signs.count(0) == len(grid) - 2:
                moves.setdefault(signs, []).append(other)
        return [
            min(others, key=lambda other: sum(map(_distance, other, grid)))
            for others in moves.values()
        ]

    def _nearest(self, point: Point) -> Iterable[Point]:
        """With each key at the nearest value that its grid allows; the likest options first."""
        grid = point.grid
        point = point._replace(
            vpp=_closest(point.vpp, self._virtual_stages(grid)),
            ep=_closest(point.ep, self._expert_ranks(grid)),
            micro_batch=_closest(point.micro_batch, self._micro_batches(grid)),
            recompute=self.fixed.get("recompute", point.recompute),
        )
        if (grid, point.options) not in self._likest:
            self._likest[grid, point.options] = sorted(
                self.choices(grid), key=lambda each: len({*each} ^ {*point.options})
            )
        return (point._replace(options=options) for options in self._likest[grid, point.options])

    def _micro_batches(self, grid: Grid) -> list[int]:
        return self._kept("micro_batch", divisors(self.base.global_batch // grid.dp))

    def _virtual_stages(self, grid: Grid) -> list[int]:
        most = (self.base.model.layers + 2) // grid.pp
        return self._kept("vpp", range(1, (most if grid.pp > 1 else 1) + 1))

    def _expert_ranks(self, grid: Grid) -> list[int]:
        model = self.base.model
        count = model.experts.count if model.experts and model.routed_experts else 1
        return self._kept("ep", divisors(math.gcd(count, self.devices // grid.pp)))

    def _kept(self, key: str, values: Sequence[Any]) -> list[Any]:
        if key not in self.fixed:
            return list(values)
        return [value for value in values if value == self.fixed[key]]


def _distance(first: int, second: int) -> float:
    return abs(math.log(first / second))


def _closest(value: int, values: Sequence[int]) -> int:
    return value if value in values else _around(value, values)[0]


def _around(value: int, values: Sequence[int]) -> list[int]:
    """The nearest first."""
    return sorted(values, key=lambda other: _distance(other, value))
