"""What an estimate is for: a kind of device, how many share a node, and any calibration."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import psutil

from bench_specs import Hardware, InputError, Workload
from corecli.estimate.cpu_rates import cpu_rates
from corecli.estimate.rates import Rates
from corecli.hardware.datasheets import find_device
from corecli.metrics.environment import cpu_model
from corecli.plugins.manager import get_plugins

DEVICES_PER_HOST = 8
GIB = 2**30


@dataclass(frozen=True)
class Cluster:
    hardware: Hardware | None = None
    """None is this machine's CPU, whose ranks share its cores and its memory."""
    devices_per_node: int | None = None
    """Default: as the workload's `nodes` implies if that is above 1, else the device's own."""
    sequence_parallel: bool = False
    """Take sequence parallelism to be on wherever tp is above 1, whatever the options say."""
    overlap: bool = True
    """False says that no gradient or weight traffic is hidden behind compute."""
    memory_bytes: float | None = None
    """Of each device, in place of the datasheet's."""
    factors: Mapping[str, float] = field(default_factory=dict)
    """What a calibration multiplies fields of `Rates` by."""
    calibrated_on: tuple[str, ...] = ()
    """The runs that those are from."""

    @property
    def name(self) -> str:
        return self.hardware.name if self.hardware else cpu_model() or "this machine's CPU"

    @property
    def device(self) -> str:
        """The workload's `device`."""
        return self.hardware.device if self.hardware else "cpu"

    def node_size(self, workload: Workload) -> int:
        """How many devices the links join, which on a rack of NVLink is more than a host has."""
        own = self.hardware.devices_per_node if self.hardware else DEVICES_PER_HOST
        implied = workload.ranks_per_node if workload.nodes > 1 and not self._spans_hosts else own
        return self.devices_per_node or implied

    @property
    def _spans_hosts(self) -> bool:
        return self.hardware is not None and self.hardware.devices_per_node > DEVICES_PER_HOST

    def check_nodes(self, devices: int, nodes: int) -> None:
        disagree = nodes > 1 and self.devices_per_node not in (None, devices // nodes)
        if disagree and not self._spans_hosts:
            raise InputError(
                f"--nodes {nodes} puts {devices // nodes} of the {devices} devices on each, but "
                f"--devices-per-node is {self.devices_per_node}; leave one of them out."
            )

    def capacity(self, workload: Workload) -> float:
        """The bytes that one rank has."""
        if self.memory_bytes is not None:
            return self.memory_bytes
        if self.hardware:
            return self.hardware.memory_gib * GIB
        return _host_memory() / workload.ranks_per_node

    def peak_tflops(self, workload: Workload) -> float | None:
        if isinstance(workload.peak_tflops, float | int):
            return workload.peak_tflops
        return self.hardware.tflops.get(workload.precision) if self.hardware else None

    def rates(self, workload: Workload) -> Rates:
        hardware = self.hardware
        if hardware is None:
            rates = cpu_rates(workload.ranks_per_node, workload.threads)
        else:
            if workload.fp8 and workload.fp8.recipe == "mxfp8" and not hardware.has_mxfp8:
                raise InputError(f"{hardware.name} has no MXFP8 products; use another fp8.recipe.")
            peak = self.peak_tflops(workload)
            if peak and workload.precision not in hardware.tflops:
                tflops = {workload.arithmetic.base: peak} | hardware.tflops
                tflops[workload.precision] = peak
                hardware = hardware.model_copy(update={"tflops": tflops})
            rates = Rates.of(hardware, workload.precision)
        scaled = {name: getattr(rates, name) * factor for name, factor in self.factors.items()}
        return replace(rates, **scaled) if scaled else rates


@cache
def _host_memory() -> int:
    return int(psutil.virtual_memory().total)


def find_cluster(device_name: str | None = None, device: str = "auto") -> Cluster:
    """Of the device with that name; without one, of this machine's `device`."""
    plugins = get_plugins()
    if device != "auto":
        plugins.device(device)
    if device_name is not None:
        hardware = find_device(device_name)
        if device not in ("auto", hardware.device):
            raise InputError(f"{hardware.name} is no {device} device; leave --device out.")
        return Cluster(hardware)
    for each in sorted(plugins.devices.values(), key=lambda each: -each.priority):
        if device in ("auto", each.name) and (seen := each.look()):
            if each.kind == "cpu":
                return Cluster()
            if seen.model:
                return Cluster(find_device(seen.model), memory_bytes=seen.memory_bytes)
    raise InputError(f"this machine has no {device} device; name one with --device-name.")
