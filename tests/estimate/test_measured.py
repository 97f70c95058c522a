"""Estimates against measured GPU runs."""

from statistics import fmean

import pytest

from benchmarks import measured_tables, published_runs
from corecli.estimate.checked import MEASURED_ERROR, RANGES, unchecked

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def study():
    from benchmarks import estimate

    return estimate


@pytest.fixture(scope="module")
def b200(samples):
    return measured_tables.b200_rows(samples / "measured")


@pytest.fixture(scope="module")
def a100(samples):
    return measured_tables.a100_rows(samples / "measured")


def in_use(rows):
    return [row.estimate.step_seconds for row in rows]


def test_the_constants_in_use_reproduce_the_rows_that_they_were_fitted_to(study, b200):
    """This finds a formula that has changed. It says nothing of other runs."""
    errors = study.b200_errors(b200, in_use(b200))
    assert len(b200) == 22
    assert errors["time_mean"] < 0.04
    assert errors["time_worst"] < 0.10
    assert errors["memory_worst"] < 0.015


def test_every_b200_row_is_of_a_checked_kind(b200):
    assert [unchecked(row.estimate) for row in b200] == [[]] * 22


def test_the_order_of_the_a100_sweeps(study, a100):
    estimates = in_use(a100)
    orders = study.sweep_orders(a100, estimates)
    assert [(regret < 0.05, rho >= 0.9) for regret, rho in orders.values()] == [(True, True)] * 2
    assert study.spearmanr(estimates, [row.seconds for row in a100]).statistic >= 0.9


@pytest.fixture(scope="module")
def tables(study, samples):
    return study.Study.of(samples / "measured")


def test_the_published_runs_fit_and_are_reproduced(study, tables):
    """As above, these rows were in the fit."""
    rows = tables.published
    assert sum(row.estimate.fits for row in rows) >= 0.9 * len(rows)
    seconds = in_use(rows)
    assert fmean(study.time_errors(rows, seconds, "dense")) < 0.10
    assert fmean(study.time_errors(rows, seconds, "experts")) < 0.12


def test_the_published_runs_fit_even_where_no_single_modules_are_recomputed(study, tables):
    assert study.fitting_without_modules(tables.published) >= 0.9 * len(tables.published)


def test_a_run_that_ran_out_of_memory_is_tight_or_does_not_fit(samples):
    reports = published_runs.out_of_memory_reports(samples / "measured")
    assert len(reports) == 14
    for estimate, ran_out in reports:
        assert (estimate.tight or not estimate.fits) == ran_out


@pytest.mark.full
def test_the_quoted_errors_are_those_of_rows_left_out(study, tables):
    errors = study.b200_errors(tables.b200, tables.by_setting(tables.b200))
    assert errors["time_mean"] < 0.04
    assert errors["time_worst"] < 0.10
    assert pytest.approx(errors, abs=0.001) == MEASURED_ERROR
    for held_out in (tables.by_model, tables.by_device):
        assert fmean(study.time_errors(tables.published, held_out, "dense")) < 0.10
        assert fmean(study.time_errors(tables.published, held_out, "experts")) < 0.25
    for kind, ends in tables.ranges().items():
        assert RANGES[kind] == pytest.approx(ends, abs=0.011)


@pytest.mark.full
def test_the_constants_in_use_are_the_fit(study, tables):
    in_use = {}
    for row in tables.fitter.rows:
        in_use |= study.in_use(row)
    assert in_use == pytest.approx(tables.fitter.constants, rel=0.03)


def test_published_runs_on_a100s():
    """Those of Llama 2 were in no fit."""
    rows = [*measured_tables.gpt_rows(), *measured_tables.fsdp_rows()]
    errors = [each / row.seconds - 1 for row, each in zip(rows, in_use(rows), strict=True)]
    assert sum(map(abs, errors)) / len(rows) < 0.2
