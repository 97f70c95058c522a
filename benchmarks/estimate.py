"""The estimate's errors on measured GPU runs that were left out of its fit.

    python -m benchmarks.estimate [--rows]

Also prints the constants that fit all rows, which are those in `corecli/estimate/rates.py` and
`corecli/hardware/datasheets.toml`, and the ranges in `corecli/estimate/checked.py`. It times
nothing, and needs `../shared/samples`.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.stats import spearmanr

from benchmarks.common import ROOT, print_table
from benchmarks.estimate_fit import BOARDS, Fitter, in_use
from benchmarks.measured_tables import Row, a100_rows, b200_rows, fsdp_rows, gpt_rows
from benchmarks.published_runs import out_of_memory_reports, published_rows
from corecli.estimate.checked import RANGE_SHARE, Kind, kind_of

MEASURED = ROOT.parent / "shared" / "samples" / "measured"


@dataclass
class Study:
    """The tables, and each row's estimate from a fit that did not see its group."""

    published: list[Row]
    b200: list[Row]
    a100: list[Row]

    @classmethod
    def of(cls, folder: Path) -> "Study":
        return cls(published_rows(folder)[0], b200_rows(folder), a100_rows(folder))

    @cached_property
    def fitter(self) -> Fitter:
        return Fitter([*self.published, *self.b200, *gpt_rows()], self.a100)

    @cached_property
    def by_model(self) -> list[float]:
        """For the published rows. A model's rows in the B200 table are left out with them."""

        def model(row: Row) -> str:
            return row.workload.model.name if any(row is own for own in self.b200) else row.group

        return self.left_out(self.published, model)

    @cached_property
    def by_device(self) -> list[float]:
        return self.left_out(self.published, lambda row: row.cluster.name)

    def by_setting(self, rows: Sequence[Row]) -> list[float]:
        return self.left_out(rows, lambda row: row.group)

    def left_out(self, rows: Sequence[Row], group_of: Callable[[Row], str]) -> list[float]:
        everything = self.fitter.rows
        groups = list(map(group_of, everything))
        seconds = {}
        for group in dict.fromkeys(map(group_of, rows)):
            members = [id(row) for row, own in zip(everything, groups, strict=True) if own == group]
            found = self.fitter.held_out_seconds([own == group for own in groups])
            seconds.update(zip(members, found, strict=True))
        return [seconds[id(row)] for row in rows]

    def ranges(self) -> dict[Kind, tuple[float, float]]:
        """Measured over estimated seconds, for the middle rows of each kind, however left out."""
        ratios: dict[Kind, list[float]] = {}
        for rows, estimates in (
            (self.b200, self.by_setting(self.b200)),
            (self.published, self.by_model),
            (self.published, self.by_device),
        ):
            for row, estimate in zip(rows, estimates, strict=True):
                kind = kind_of(row.estimate)
                ratios.setdefault(kind, []).append(row.seconds / estimate)
        shares = ((1 - RANGE_SHARE) / 2, (1 + RANGE_SHARE) / 2)
        ends = {kind: np.quantile(found, shares).round(2) for kind, found in ratios.items()}
        return {kind: (float(low), float(high)) for kind, (low, high) in ends.items()}


SUBSETS: dict[str, Callable[[Row], bool]] = {
    "dense": lambda row: not row.workload.model.routed_experts,
    "dense, Megatron": lambda row: (
        SUBSETS["dense"](row) and row.workload.frameworks == ("megatron",)
    ),
    "dense, FSDP": lambda row: SUBSETS["dense"](row) and row.workload.frameworks == ("fsdp",),
    "dense, but for the board with guessed efficiencies": lambda row: (
        SUBSETS["dense"](row) and row.cluster.name in BOARDS
    ),
    "experts": lambda row: not SUBSETS["dense"](row),
}


def time_errors(rows: Sequence[Row], estimates: Sequence[float], subset: str) -> list[float]:
    pairs = zip(rows, estimates, strict=True)
    return [abs(each / row.seconds - 1) for row, each in pairs if SUBSETS[subset](row)]


def b200_errors(rows: Sequence[Row], estimates: Sequence[float]) -> dict[str, float]:
    """No constant of the memory model is fitted."""
    time = [abs(each / row.seconds - 1) for row, each in zip(rows, estimates, strict=True)]
    memory = [abs(memory_error(row)) for row in rows]
    return {
        "time_mean": fmean(time),
        "time_worst": max(time),
        "memory_mean": fmean(memory),
        "memory_worst": max(memory),
    }


def memory_error(row: Row) -> float:
    assert row.peak_bytes is not None
    return row.estimate.peak_memory_bytes / row.peak_bytes - 1


def fitting_without_modules(rows: Sequence[Row]) -> int:
    """How many are said to fit if `megatron.recompute_modules` is left out of their description."""
    estimates = (row.estimate for row in rows)
    return sum(
        replace(each, stated=replace(each.execution, recomputed_modules=frozenset())).fits
        for each in estimates
    )


def sweep_orders(rows: Sequence[Row], estimates: Sequence[float]) -> dict[str, tuple[float, float]]:
    """By sweep: how much slower than the best the estimated fastest was, and Spearman's rho."""
    orders = {}
    for group in dict.fromkeys(row.group for row in rows):
        pairs = [(e, r.seconds) for r, e in zip(rows, estimates, strict=True) if r.group == group]
        estimated, measured = zip(*pairs, strict=True)
        regret = min(pairs)[1] / min(measured) - 1
        orders[group] = (regret, float(spearmanr(estimated, measured).statistic))
    return orders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="print every row's error too")
    options = parser.parse_args()
    study = Study.of(MEASURED)
    shipped = {name: value for row in study.fitter.rows for name, value in in_use(row).items()}
    print_table(
        ("Constant", ">Fitted to all rows", ">In use"),
        (
            (name, f"{fit:.3g}", f"{shipped[name]:.3g}")
            for name, fit in study.fitter.constants.items()
        ),
    )
    print_table(
        ("Kind", ">Measured over estimated, from", ">to"),
        ((kind, f"{low:.2f}", f"{high:.2f}") for kind, (low, high) in study.ranges().items()),
    )
    _print_published(study)
    _print_memory(study)
    errors = b200_errors(study.b200, study.by_setting(study.b200))
    print_table(
        ("B200", ">Time, mean", ">Time, worst", ">Memory, mean", ">Memory, worst"),
        [("each setting left out", *(f"{error:.1%}" for error in errors.values()))],
    )
    orders = sweep_orders(study.a100, study.by_setting(study.a100))
    print_table(
        ("A100 sweep, left out", ">Estimated fastest, over the best", ">Rank correlation"),
        ((group, f"{regret:+.1%}", f"{rho:.3f}") for group, (regret, rho) in orders.items()),
    )
    print_table(
        ("On A100s; the Llamas are in no fit", ">Measured s", ">Estimate"),
        (
            (f"{row.group}, recompute {row.workload.recompute}", f"{row.seconds:.2f}", _miss(row))
            for row in (*gpt_rows(), *fsdp_rows())
        ),
    )
    if options.rows:
        print_table(
            ("Row", ">Measured s", ">Its model left out", ">Its device left out"),
            map(_described, study.published, study.by_model, study.by_device),
        )


def _print_published(study: Study) -> None:
    lines = []
    for subset in SUBSETS:
        by_model = time_errors(study.published, study.by_model, subset)
        by_device = time_errors(study.published, study.by_device, subset)
        figures = (f"{fmean(each):.1%} ({max(each):.0%})" for each in (by_model, by_device))
        lines.append((subset, str(len(by_model)), *figures))
    print_table(("Mean (worst) error", ">Rows", ">By model", ">By device"), lines)
    left_out = published_rows(MEASURED)[1]
    print_table(("Not used", ">Rows"), ((why, str(count)) for why, count in left_out.items()))


def _print_memory(study: Study) -> None:
    fitting = sum(row.estimate.fits for row in study.published)
    print(
        f"{fitting} of the {len(study.published)} published runs are said to fit, and "
        f"{fitting_without_modules(study.published)} without their recomputation of single modules."
    )
    failed = [estimate for estimate, ran_out in out_of_memory_reports(MEASURED) if ran_out]
    print(
        f"Of {len(failed)} runs that ran out of memory, {sum(not each.fits for each in failed)} "
        f"are said not to fit, and {sum(each.tight for each in failed)} to be tight.\n"
    )


def _miss(row: Row) -> str:
    return f"{row.estimate.step_seconds / row.seconds - 1:+.0%}"


def _described(row: Row, *estimates: float) -> list[str]:
    workload = row.workload
    axes = " ".join(f"{axis} {size}" for axis, size in workload.axes.items() if size > 1)
    return [
        f"{row.group}, {workload.frameworks[0]}, {row.cluster.name}, {workload.precision}, {axes}",
        f"{row.seconds:g}",
        *(f"{estimate / row.seconds - 1:+.1%}" for estimate in estimates),
    ]


if __name__ == "__main__":
    main()
