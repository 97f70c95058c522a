"""The core's own hook implementations. They are loaded like any other plugin's."""

from typing import Any

from bench_specs import Collector, Device, Job, Launcher, UpcomingStep, hookimpl
from corecli.devices import Cpu, Cuda
from corecli.launch.local import LocalLauncher

BENCH_API = 1

SKIP_REASON = "in the skip intervals"


@hookimpl
def bench_devices() -> list[Device]:
    return [Cpu(), Cuda()]


@hookimpl
def bench_launchers() -> list[Launcher]:
    return [LocalLauncher()]


@hookimpl
def bench_collectors(job: Job[Any]) -> list[Collector]:
    from corecli.metrics.collectors import collectors_for

    return collectors_for(job)


@hookimpl(tryfirst=True)
def bench_skip_step(upcoming: UpcomingStep) -> str | None:
    listed = any(first <= upcoming.step <= last for first, last in upcoming.workload.skip)
    return SKIP_REASON if listed else None
