"""Which of the built-in collectors watch a job."""

from typing import Any

from bench_specs import Collector, Job
from corecli.metrics.host import HostCollector


def collectors_for(job: Job[Any]) -> list[Collector]:
    found: list[Collector] = [HostCollector()]
    # Another launcher may put the ranks on other cards, or on other machines.
    kind = job.device.kind if job.workload.launcher == "local" else None
    if kind == "cuda":
        from corecli.metrics.nvml import NvmlCollector

        found.append(NvmlCollector(job.workload.devices))
    elif kind == "mlu":
        from corecli.metrics.cnmon import CnmonCollector

        found.append(CnmonCollector(job.workload.devices))
    return found
