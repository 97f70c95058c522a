"""The core's answers to the costs hook."""

from pathlib import Path

from bench_specs import LayoutCosts, Workload
from corecli.planning.costs import flops_costs, parameter_costs
from corecli.planning.given import is_file, read_costs
from corecli.planning.profile import profile_costs

_BY_NAME = {"flops": flops_costs, "params": parameter_costs, "profile": profile_costs}


def built_in_costs(cost: str, workload: Workload) -> LayoutCosts | None:
    if cost in _BY_NAME:
        return _BY_NAME[cost](workload)
    return read_costs(Path(cost).expanduser()) if is_file(cost) else None
