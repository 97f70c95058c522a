"""`make test` runs only some rows of the matrix. Those must leave no mode out on any framework."""

import json
from importlib.util import find_spec

import pytest

from bench_specs import AXES, FEATURES, MODES
from corecli.plugins.manager import get_plugins
from corecli.workload.resolve import resolve
from tests.ci_cases import cases_in_ci
from tests.frameworks import (
    architectures,
    table,
    test_architectures,
    test_breakdown,
    test_fp8,
    test_lora,
    test_muon,
    test_packing,
    test_table,
)
from tests.models import test_any_model
from tests.plugins import test_conformance

CONFORMANCE = {
    **{name: name for name in ("vpp", "sgd", "padded")},
    "recompute=full": "recompute_full",
    "recompute=selective": "recompute_selective",
    "sequence_parallel=True": "sequence_parallel",
    "sharding_stage=2": "sharded_gradients",
    "sharding_stage=3": "sharded_parameters",
    "cpu_offload=True": "cpu_offload",
}
"""Modes of the matrix, and the conformance check that compares each with transformers in CI."""
needs_frameworks = pytest.mark.skipif(
    not find_spec("torch"), reason="only an installed framework has conformance checks"
)


def rows_in_ci(test, framework):
    return [name for name, each in cases_in_ci(test) if each == framework]


def modes_of(keys, options):
    """Every setting of a row that is not a mere size."""
    named = {f"{key}={keys[key]}" for key in ("precision", "recompute") if key in keys}
    return (keys.keys() & set(AXES)) | named | {f"{key}={value}" for key, value in options.items()}


def matrix_modes(names, framework):
    modes = set()
    for case in (table.CASES[name] for name in names):
        if framework in case.frameworks:
            modes |= modes_of(case.keys, case.options.get(framework, {}))
            modes |= {case.work.optimizer["name"], case.work.data, case.resume and "resume"}
    return modes


@needs_frameworks
@pytest.mark.parametrize("framework", table.FRAMEWORKS)
def test_ci_runs_every_mode_of_the_matrix(framework):
    checks = cases_in_ci(test_conformance.test_a_mode_conforms)
    conformance = {mode for mode, check in CONFORMANCE.items() if (framework, check) in checks}
    rows = rows_in_ci(test_table.test_trains_as_transformers_does, framework)
    covered = matrix_modes(rows, framework) | conformance
    assert matrix_modes(table.CASES, framework) - {"text"} <= covered


def test_ci_runs_every_mode_of_deepspeed():
    """A pretrained model's text is no mode of the trainer's, and FSDP trains the same modules."""
    rows = rows_in_ci(test_table.test_trains_as_transformers_does, "deepspeed")
    covered = matrix_modes(rows, "deepspeed")
    assert matrix_modes(table.CASES, "deepspeed") - covered == {"text"}


@needs_frameworks
@pytest.mark.parametrize("framework", table.FRAMEWORKS)
def test_ci_runs_every_feature_that_a_framework_declares(framework, tmp_path):
    profiled = cases_in_ci(test_breakdown.test_each_delay_is_in_its_own_part_and_the_trace_agrees)
    conforming = cases_in_ci(test_conformance.test_a_mode_conforms)
    own_tests = {
        "profile": [axis for each, axis in profiled if each == framework],
        "lora": rows_in_ci(test_lora.test_trains_as_peft_does, framework),
        "fp8": cases_in_ci(test_fp8.test_fsdp_and_deepspeed_train_as_torchao_does),
        "muon": rows_in_ci(test_muon.test_trains_and_resumes_as_torch_does, framework),
        "recompute_per_op": (framework, "recompute_per_op") in conforming,
        "decay_all": (framework, "decay_all") in conforming,
        "transformers": cases_in_ci(
            test_any_model.test_fsdp_and_deepspeed_do_the_work_of_a_plain_loop
        ),
        "pack": rows_in_ci(test_packing.test_packing_trains_the_same_model, framework),
    }
    covered = {feature for feature, cases in own_tests.items() if cases}
    for name in rows_in_ci(test_architectures.test_trains_as_transformers_does, framework):
        row = architectures.ROWS[name]
        work = architectures.WORKS[row.work]
        (tmp_path / "config.json").write_text(json.dumps(work.model))
        covered |= {*resolve({"model": {"name": str(tmp_path)}}).model.features(work.seq_len)}
        covered |= row.keys.keys()
    declared = get_plugins().framework(framework).modes
    on_a_cpu = {name for name, support in declared.items() if not support.no_cpu}
    assert on_a_cpu & FEATURES.keys() <= covered


def test_the_released_modes_never_change():
    """Plugins write `dict.fromkeys(MODES, ...)`, and would claim any new one."""
    assert list(MODES) == [
        *("bf16", "sgd", "dp", "tp", "pp", "vpp", "recompute_full", "recompute_selective"),
        *("checkpoint", "eval"),
    ]
