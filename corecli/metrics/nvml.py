"""NVIDIA cards' memory, utilisation and power, by NVML."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import pynvml

from bench_specs import Collector, DeviceInfo, UnsupportedError
from corecli.metrics.cuda_order import Card, cards_of_run

# Series: one card's reading in the series' unit, and how the cards' readings are joined.
_SERIES: dict[str, tuple[Callable[[Any], float], Callable[[list[float]], float]]] = {
    "memory_used_bytes": (lambda card: pynvml.nvmlDeviceGetMemoryInfo(card).used, max),
    "utilization_percent": (lambda card: pynvml.nvmlDeviceGetUtilizationRates(card).gpu, fmean),
    "power_watts": (lambda card: pynvml.nvmlDeviceGetPowerUsage(card) / 1000, sum),
}
# NVML's answers to a query that this card, this driver or this user does not have.
_UNAVAILABLE = (
    pynvml.NVMLError_NotSupported,
    pynvml.NVMLError_FunctionNotFound,
    pynvml.NVMLError_NoPermission,
)


class NvmlCollector(Collector):
    """Whole cards are read, so the figures include any other process on them."""

    name = "nvml"

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    def start(self, pids: Sequence[int]) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise UnsupportedError(f"NVIDIA's driver cannot be reached ({error}).") from None
        try:
            self._cards = cards_of_run(_cards(), self._ranks, os.environ)
        except BaseException:
            self.stop()
            raise

    def sample(self) -> dict[str, float]:
        values = {}
        for name, (read, join) in _SERIES.items():
            # A series needs every card: the power of some would pass for the power of all.
            with suppress(*_UNAVAILABLE):
                values[name] = join([read(card.handle) for card in self._cards])
        return values

    def stop(self) -> None:
        pynvml.nvmlShutdown()


def visible_cards() -> DeviceInfo | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        names, visible = [card.name for card in _cards()], os.environ.get("CUDA_VISIBLE_DEVICES")
    finally:
        pynvml.nvmlShutdown()
    listed = names if visible is None else [e for e in visible.split(",") if e not in ("", "-1")]
    count = min(len(names), len(listed))
    return (
        DeviceInfo(model=names[0] if len(set(names)) == 1 else None, count=count) if count else None
    )


def _cards() -> list[Card]:
    cards = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError_NoPermission:  # Another job's card, which CUDA does not count.
            continue
        pci, partitioned = pynvml.nvmlDeviceGetPciInfo(handle), False
        with suppress(*_UNAVAILABLE):
            partitioned = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        cards.append(Card(handle, uuid, name, (pci.domain, pci.bus, pci.device), partitioned))
    return cards
