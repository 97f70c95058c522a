"""NVIDIA's real Python bindings, over a stand-in for the C library that follows its reference."""

import ctypes
from dataclasses import dataclass, field

import pynvml
import pytest

from bench_specs import UnsupportedError
from corecli.metrics.nvml import NvmlCollector

NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST = 3, 4, 9, 15


@dataclass
class Gpu:
    bus: int
    uuid: str
    milliwatts: int
    name: str = "NVIDIA H100 80GB HBM3"
    mig: int = 0
    errors: dict = field(default_factory=dict)
    """Return codes by query."""


class Library:
    """libnvidia-ml: each function fills its last arguments and returns a code, 0 for success."""

    def __init__(self):
        # NVML's own order need not be the bus's. Each sum of powers names one set of cards.
        self.gpus = [
            Gpu(0x3B, "GPU-bb11", 200_000),
            Gpu(0x1A, "GPU-aa00", 100_500),
            Gpu(0x5C, "GPU-bb22", 400_000),
        ]
        self.init_code, self.open, self.missing = 0, 0, ()

    def __getattr__(self, symbol):
        query = symbol.removeprefix("nvmlDeviceGet").partition("_v")[0]
        if query in self.missing:
            raise AttributeError(symbol)

        def call(which, *outputs):
            assert self.open
            if query == "Count":
                which._obj.value = len(self.gpus)
                return 0
            index = which.value if query == "HandleByIndex" else self._address(which).value - 1
            gpu = self.gpus[index]
            if query not in gpu.errors:
                self._answer(query, index, gpu, getattr(outputs[0], "_obj", outputs[0]))
            return gpu.errors.get(query, 0)

        return call

    def _answer(self, query, index, gpu, output):
        if query == "HandleByIndex":
            self._address(output).value = index + 1
            return
        name, value = {
            "UUID": ("value", gpu.uuid.encode()),
            "Name": ("value", gpu.name.encode()),
            "PciInfo": ("bus", gpu.bus),
            "MigMode": ("value", gpu.mig),
            "PowerUsage": ("value", gpu.milliwatts),
            "MemoryInfo": ("used", (index + 5) * 2**30),
            "UtilizationRates": ("gpu", 90 - 10 * index),
        }[query]
        setattr(output, name, value)

    @staticmethod
    def _address(handle):
        return ctypes.c_void_p.from_buffer(handle)

    def nvmlInitWithFlags(self, flags):
        self.open += not self.init_code
        return self.init_code

    def nvmlShutdown(self):
        self.open -= 1
        return 0


@pytest.fixture
def nvml(monkeypatch):
    library = Library()
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    yield library
    assert library.open == 0, "every nvmlInit needs its nvmlShutdown"


def sample(ranks):
    collector = NvmlCollector(ranks)
    collector.start([])
    try:
        return collector.sample()
    finally:
        collector.stop()


def test_units(nvml):
    expected = {"memory_used_bytes": 7 * 2**30, "utilization_percent": 80, "power_watts": 700.5}
    assert sample(3) == expected


def test_no_driver(nvml):
    nvml.init_code = DRIVER_NOT_LOADED
    with pytest.raises(UnsupportedError, match="Driver Not Loaded"):
        sample(1)


@pytest.mark.parametrize("code", [NOT_SUPPORTED, NO_PERMISSION])
def test_a_query_that_one_card_refuses_leaves_the_series_out(nvml, code):
    nvml.gpus[0].errors = {"PowerUsage": code, "MigMode": code}
    assert set(sample(2)) == {"memory_used_bytes", "utilization_percent"}


def test_an_old_driver_lacks_functions(nvml):
    nvml.missing = ("MigMode", "UtilizationRates")
    assert set(sample(1)) == {"memory_used_bytes", "power_watts"}


def test_a_lost_card_is_an_error(nvml):
    nvml.gpus[1].errors = {"MemoryInfo": GPU_IS_LOST}
    with pytest.raises(pynvml.NVMLError, match="GPU is lost"):
        sample(1)


def test_a_card_that_is_not_ours_has_no_number(nvml):
    nvml.gpus[1].errors = {"HandleByIndex": NO_PERMISSION}
    assert sample(1)["power_watts"] == 200


def test_a_partitioned_card_is_refused(nvml):
    nvml.gpus[1].mig = 1
    with pytest.raises(UnsupportedError, match="MIG"):
        sample(1)


@pytest.mark.parametrize(
    ("mixed", "order", "visible", "ranks", "expected"),
    [
        (False, None, None, 1, 100.5),
        (False, None, None, 2, 300.5),
        (False, None, "2,0", 1, 400),
        (False, None, "2, 1,0", 2, 600),
        (False, None, "0,2,-1,1", 2, 500.5),
        (False, None, "GPU-bb22,GPU-aa00", 1, 400),
        (False, None, "GPU-bb1,GPU-a", 2, 300.5),
        (False, None, "0,-1,1", 2, "fewer cards"),
        (False, None, "GPU-bb", 1, "fewer cards"),
        (False, None, "1,1", 2, "fewer cards"),
        (False, None, "3", 1, "fewer cards"),
        (False, None, "", 1, "fewer cards"),
        (False, None, None, 4, "fewer cards"),
        (False, None, "MIG-cc33", 1, "MIG"),
        (True, None, "0", 1, "set CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (True, "FASTEST_FIRST", None, 2, "set CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (True, "PCI_BUS_ID", "1", 1, 200),
        (True, None, "GPU-bb22", 1, 400),
        (True, None, None, 3, 700.5),
    ],
)
def test_which_cards_are_read(nvml, monkeypatch, mixed, order, visible, ranks, expected):
    if mixed:
        nvml.gpus[1].name = "NVIDIA T400"
    for name, value in (("CUDA_DEVICE_ORDER", order), ("CUDA_VISIBLE_DEVICES", visible)):
        if value is not None:
            monkeypatch.setenv(name, value)
    if isinstance(expected, str):
        with pytest.raises(UnsupportedError, match=expected):
            sample(ranks)
    else:
        assert sample(ranks)["power_watts"] == expected
