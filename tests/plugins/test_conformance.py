"""Our own plugins, through the kit that any author uses."""

import re

import pytest

from bench_specs.testing import checks_for
from tests.ci_cases import cases_in_ci
from tests.launch.conftest import slurm_variables  # noqa: F401

pytestmark = pytest.mark.slow
PLUGINS = ("core", "megatron", "paddle", "fsdp", "deepspeed", "logs")
MAY_GO_UNCHECKED = (
    "not declared|cannot run|no Support.flags| devices, but |no installed framework runs on it"
    "|has no example|has no cost called"
)
"""What the plugin does not have, or not on this machine. A refused mode is not among them."""
RECOMPUTING = ("recompute_full", "recompute_selective")
CHECKS = [(plugin, check.name) for plugin in PLUGINS for check in checks_for(plugin)]
MODE_CHECKS = [
    (plugin, name.removeprefix(f"{plugin}: "))
    for plugin, name in CHECKS
    if name.startswith(f"{plugin}: ")
]
OTHER_CHECKS = [(plugin, name) for plugin, name in CHECKS if not name.startswith(f"{plugin}: ")]


def conforms(bench, plugin, name, may_skip=True):
    outcome = bench("plugins", "check", plugin, "--only", name, "--json", code=None)
    (found,) = [check for check in outcome.documents if check["check"] == name]
    if may_skip and found["status"] == "skipped" and re.search(MAY_GO_UNCHECKED, found["message"]):
        pytest.skip(found["message"])
    assert found["status"] == "passed", found["message"]
    assert found["measured"]


def test_a_check_shows_its_progress_and_what_it_measured(bench):
    outcome = bench("plugins", "check", "fsdp", "--only", "fsdp: gpt2")
    assert "check 1 of 1: fsdp: gpt2" in outcome.stderr
    said = r"passed  fsdp: gpt2: \d+ steps against transformers', at worst: loss (\S+) of 1e-05 "
    assert float(re.match(said, outcome.stdout)[1]) <= 1e-5
    assert outcome.stdout.endswith("1 passed\n")


# The check of the CPU trains every framework once more, as `trains` below does.
@pytest.mark.full(but=[f"{plugin}-{name}" for plugin, name in OTHER_CHECKS if name != "device cpu"])
@pytest.mark.parametrize(("plugin", "name"), OTHER_CHECKS)
def test_a_part_conforms(bench, request, plugin, name):
    if name == "launcher slurm":
        # Else the job would go to whichever Slurm this machine belongs to.
        bench.env |= request.getfixturevalue("slurm_variables")
    # With `trains` below, these keep CI on the path that a user's processes take.
    bench.forks &= not name.startswith("launcher")
    conforms(bench, plugin, name)


@pytest.mark.full(
    # The modes that no row of tests/frameworks/test_table.py trains in CI.
    but=[
        "*-trains",
        *(
            f"{plugin}-{mode}"
            for plugin in ("megatron", "paddle", "fsdp")
            for mode in ("vpp", "sgd", "padded", "sequence_parallel", *RECOMPUTING)
        ),
        "fsdp-recompute_per_op",
        "*-decay_all",
        *("paddle-sharded_gradients", "paddle-sharded_parameters", "fsdp-cpu_offload"),
    ]
)
@pytest.mark.parametrize(("plugin", "mode"), MODE_CHECKS)
def test_a_mode_conforms(bench, plugin, mode):
    bench.forks &= mode != "trains"
    # CI counts on its cases to cover their modes.
    may_skip = (plugin, mode) not in cases_in_ci(test_a_mode_conforms)
    conforms(bench, plugin, f"{plugin}: {mode}", may_skip)
