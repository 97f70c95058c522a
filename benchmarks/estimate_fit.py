"""Fitting the time model's constants to measured runs.

A step's seconds are nearly a power of each constant. So each row's slopes are worked out once, and
a fit is then a few linear solves, each checked against the model itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from benchmarks.measured_tables import Row
from corecli.estimate import rates
from corecli.estimate.checked import Kind, kind_of
from corecli.estimate.step import Estimate
from corecli.hardware.datasheets import find_device
from corecli.tune.layouts import likely_step

Floats = NDArray[np.float64]
Constants = dict[str, float]

SHARED = {
    "memory": (rates.MEMORY_EFFICIENCY, 0.7, 0.3),
    "blocking_link": (rates.BLOCKING_EFFICIENCY, 0.85, 0.15),
    "dispatch_link": (rates.DISPATCH_EFFICIENCY, 0.6, 0.2),
    "network": (rates.NETWORK_EFFICIENCY, 0.8, 0.1),
    "wait_seconds": (rates.WAIT_SECONDS, 20e-6, 0.7),
    "hop_seconds": (rates.HOP_SECONDS, 5e-6, 0.7),
    "operator_seconds": (rates.OPERATOR_SECONDS, 12e-6, 0.7),
    "tail_outputs": (rates.TAIL_OUTPUTS, 1000, 0.7),
    "fp8_speedup": (rates.FP8_EFFICIENCY, 0.9, 0.1),
    "software_scales": (rates.SOFTWARE_SCALES_EFFICIENCY, 0.8, 0.1),
    "sdpa": (rates.SDPA_EFFICIENCY, 0.65, 0.04),
    "tp_overlap": (rates.TP_OVERLAP, 0.75, 0.1),
    "expert_overlap": (rates.EXPERT_OVERLAP, 0.75, 0.1),
    "replica_overlap": (rates.REPLICA_OVERLAP, 0.75, 0.3),
}
"""By their fields of `Rates`: the value in use, the value before any row has been seen, and the
spread of its logarithm."""
EFFICIENCIES = ("matmul", "attention", "link")
STARTS = {
    "Ampere": (0.85, 0.55, 0.65),
    "Hopper": (0.66, 0.45, 0.65),
    "Blackwell": (0.55, 0.42, 0.65),
    "CDNA 3": (0.45, 0.27, 0.65),
    "CDNA 4": (0.5, 0.3, 0.65),
}
"""Those efficiencies of a generation's first board below, before any row has been seen."""
BOARDS = {
    "NVIDIA A100-SXM4-80GB": ("Ampere", 400),
    "NVIDIA H100 80GB HBM3": ("Hopper", 700),
    "NVIDIA H200": ("Hopper", 700),
    "NVIDIA B200": ("Blackwell", 1000),
    "NVIDIA B300": ("Blackwell", 1100),
    "NVIDIA GB200": ("Blackwell", 1200),
    "NVIDIA GB300": ("Blackwell", 1400),
    "AMD Instinct MI300X": ("CDNA 3", 750),
    "AMD Instinct MI325X": ("CDNA 3", 1000),
    "AMD Instinct MI355X": ("CDNA 4", 1400),
}
"""Each one's generation and its power limit in watts. Tensor cores run into that limit, so a
generation's boards start from the same FLOPs for each watt."""
GENERATION_SPREADS = {"matmul": 0.1, "attention": 0.1, "link": 0.3}
BOARD_SPREAD = 0.03
"""A board's efficiencies lie about its generation's, which a board with no rows is given."""
NOISE: dict[Kind, float] = {"checked": 0.02, "dense_megatron": 0.05, "dense": 0.08, "experts": 0.1}
"""Of the logarithm of a row's time. A miss beyond it counts by its size, and not by its square."""
SWEEP_NOISE = 0.015
_NUDGE = 0.02


class Fitter:
    """The `sweeps` are of another trainer, so only the ratios within each of their groups count."""

    def __init__(self, timed: Sequence[Row], sweeps: Sequence[Row]) -> None:
        self.rows = [*timed, *sweeps]
        self._sweeps = [
            np.array([row.group == group for row in self.rows])
            for group in dict.fromkeys(row.group for row in sweeps)
        ]
        kinds = (kind_of(row.estimate) for row in timed)
        self._noise = np.array([*(NOISE[kind] for kind in kinds), *[SWEEP_NOISE] * len(sweeps)])
        self._measured = np.log([row.seconds for row in self.rows])
        # The unknowns are the logarithms of factors on the starting values.
        self._spreads = {name: spread for name, (_, _, spread) in SHARED.items()}
        for board, (generation, _) in BOARDS.items():
            for rate in EFFICIENCIES:
                self._spreads[f"{generation} {rate}"] = GENERATION_SPREADS[rate]
                self._spreads[f"{board} {rate}"] = BOARD_SPREAD
        self._moves = np.zeros(len(self._spreads))
        everything = np.ones(len(self.rows), bool)
        for _ in range(3):
            self._linearise()
            self._moves = self._solve(self._moves, self._misses, everything)
        self._linearise()
        self.constants = self._constants(self._moves)

    def held_out_seconds(self, held_out: Sequence[bool]) -> list[float]:
        """The estimates of those rows, from a fit to all the others."""
        kept = ~np.array(held_out)
        moves = self._solve(self._moves, self._misses, kept)
        misses = self._misses + self._quick_logs(self._constants(moves)) - self._quick
        constants = self._constants(self._solve(moves, misses, kept))
        rows = (row for row, is_kept in zip(self.rows, kept, strict=True) if not is_kept)
        return [estimate_with(row, constants).step_seconds for row in rows]

    def _constants(self, moves: Floats) -> Constants:
        factors = dict(zip(self._spreads, np.exp(moves), strict=True))
        constants = {name: start * factors[name] for name, (_, start, _) in SHARED.items()}
        for board, (generation, _) in BOARDS.items():
            for rate, start in zip(EFFICIENCIES, _starts(board), strict=True):
                own = f"{board} {rate}"
                constants[own] = start * factors[f"{generation} {rate}"] * factors[own]
        return constants

    def _quick_logs(self, constants: Constants) -> Floats:
        """Without simulating a pipeline, which is close enough to tell a change."""
        return np.log([likely_step(estimate_with(row, constants)) for row in self.rows])

    def _linearise(self) -> None:
        constants = self._constants(self._moves)
        exact = [estimate_with(row, constants).step_seconds for row in self.rows]
        self._misses = np.log(exact) - self._measured
        self._quick = self._quick_logs(constants)
        slopes = {}
        for rate in (*SHARED, *EFFICIENCIES):
            nudged = {
                name: value * np.exp(_NUDGE * (name.split()[-1] == rate))
                for name, value in constants.items()
            }
            slopes[rate] = (self._quick_logs(nudged) - self._quick) / _NUDGE
        columns = []
        for name in self._spreads:
            owner, _, rate = name.rpartition(" ")
            applies = [owner in ("", row.cluster.name, _generation(row)) for row in self.rows]
            columns.append(slopes[rate] * applies)
        self._slopes = np.array(columns).T

    def _solve(self, start: Floats, misses: Floats, kept: NDArray[np.bool_]) -> Floats:
        """Least squares, reweighted so that a row which is described wrongly does not lead."""
        slopes, misses = self._slopes.copy(), misses.copy()
        for sweep in self._sweeps:
            slopes[sweep] -= slopes[sweep].mean(axis=0)
            misses[sweep] -= misses[sweep].mean()
        noise = self._noise[kept]
        slopes = slopes[kept] / noise[:, None]
        targets = slopes @ start - misses[kept] / noise
        prior = np.diag(np.array(list(self._spreads.values())) ** -2)
        moves = start
        for _ in range(20):
            weighted = slopes.T / np.hypot(1, slopes @ moves - targets)
            moves = np.linalg.solve(weighted @ slopes + prior, weighted @ targets)
        return moves


def in_use(row: Row) -> Constants:
    """The shipped constants that this row's estimate depends on."""
    hardware = row.cluster.hardware
    assert hardware is not None
    constants = {name: value for name, (value, _, _) in SHARED.items()}
    if "fp8" not in hardware.tflops:
        del constants["sdpa"]
    if _generation(row):
        for rate in EFFICIENCIES:
            constants[f"{hardware.name} {rate}"] = getattr(hardware, f"{rate}_efficiency")
    return constants


def estimate_with(row: Row, constants: Constants) -> Estimate:
    factors = {name.split()[-1]: constants[name] / own for name, own in in_use(row).items()}
    factors["optimizer"] = factors["memory"]
    factors["blocking_link"] *= factors.get("link", 1)
    return replace(row.estimate, cluster=replace(row.cluster, factors=factors))


def _generation(row: Row) -> str | None:
    """None for a board that a file describes, whose efficiencies are the file's to give."""
    return BOARDS[row.cluster.name][0] if row.cluster.name in BOARDS else None


@cache
def _starts(board: str) -> tuple[float, ...]:
    def watts_for_each_tflop(name: str) -> float:
        return BOARDS[name][1] / find_device(name).tflops["bf16"]

    generation = BOARDS[board][0]
    first = next(name for name in BOARDS if BOARDS[name][0] == generation)
    power = watts_for_each_tflop(board) / watts_for_each_tflop(first)
    matmul, attention, link = STARTS[generation]
    return matmul * power, attention * power, link
