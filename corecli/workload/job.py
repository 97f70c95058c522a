"""A one-framework workload as that framework's plugin sees it."""

from typing import Any

from bench_specs import FrameworkOptions, Job, Workload
from corecli.plugins.manager import get_plugins


def framework_options(workload: Workload) -> FrameworkOptions:
    name = workload.frameworks[0]
    kind: type[FrameworkOptions] = get_plugins().framework(name).options
    return kind.model_validate(workload.plugins.get(name, {}))


def make_job(workload: Workload) -> Job[Any]:
    """For a workload whose device and layout are no longer `auto`."""
    device = get_plugins().device(workload.device)
    return Job(workload, framework_options(workload), workload.pipeline_layout(), device)
