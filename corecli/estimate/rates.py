"""Every constant of the time model. None belongs to one model, and each can be calibrated."""

from dataclasses import dataclass
from typing import Self

from bench_specs import Hardware, InputError, Precision
from bench_specs.precision import PRECISIONS

# `python -m benchmarks.estimate` fits these to the measured tables.
MEMORY_EFFICIENCY = 0.68
"""The share of the memory's bandwidth that memory-bound operators reach."""
BLOCKING_EFFICIENCY = 0.93
"""Of a long transfer's rate, the share that the collectives within a layer reach."""
WAIT_SECONDS = 17.6e-6
"""What each of those costs whatever its size, to start and to wait for the slowest rank."""
HOP_SECONDS = 11.8e-6
"""What each step of a ring adds to a collective, whatever its size."""
OPERATOR_SECONDS = 9.2e-6
"""The host's time to start one operator, with the framework's own code around it."""
TAIL_OUTPUTS = 730
"""A product's last wave of tiles leaves cores idle, as if it had this many more outputs for each
TFLOP/s of the device's peak."""

FP8_EFFICIENCY = 0.94
"""The share of its peak that an fp8 product sustains, over that of a bf16 product."""
SOFTWARE_SCALES_EFFICIENCY = 0.80
"""What is left of that where the kernel applies a recipe's scales itself."""
SDPA_EFFICIENCY = 0.59
"""torch's SDPA over the vendor's own attention, on the generations that have fp8."""
DISPATCH_EFFICIENCY = 0.72
"""The share of a link's bandwidth that DeepEP and HybridEP reach."""
NETWORK_EFFICIENCY = 0.79
"""The share of the network's bandwidth that a long transfer reaches."""
TP_OVERLAP = 0.68
EXPERT_OVERLAP = 0.81
"""The shares of tp's and of ep's traffic that are hidden, where those are overlapped."""

REPLICA_OVERLAP = 0.46
"""The same for the replicas' weights and gradients. Their collectives last long, and hold cores
that the products would use."""

# These are not fitted.
FP32_EFFICIENCY = 0.8
"""Without tensor cores, products are not held back by the power limit."""
HOST_EFFICIENCY = 0.5
"""The share of the bandwidth to the host's memory that offloading reaches."""
OVERLAP_EFFICIENCY = 0.85
"""The share of other overlapped traffic that is hidden. It takes cores from the products."""


@dataclass(frozen=True)
class Rates:
    """What one device sustains, in FLOPs or bytes a second, and its fixed costs."""

    matmul: float
    attention: float
    memory: float
    optimizer: float
    """The update's bytes a second."""
    link: float
    blocking_link: float
    dispatch_link: float
    network: float
    host: float
    hop_seconds: float
    operator_seconds: float
    tail_outputs: float
    asynchronous: bool = True
    """Whether the host starts operators, and links carry data, while the device computes."""
    fp8_speedup: float = 1.0
    software_scales: float = 1.0
    """These two multiply `matmul`, and the next multiplies `attention`."""
    sdpa: float = 1.0
    wait_seconds: float = 0.0
    tp_overlap: float = TP_OVERLAP
    expert_overlap: float = EXPERT_OVERLAP
    replica_overlap: float = REPLICA_OVERLAP

    @classmethod
    def of(cls, hardware: Hardware, precision: Precision) -> Self:
        arithmetic = PRECISIONS[precision]
        for needed in (precision, arithmetic.base):
            if needed not in hardware.tflops:
                other = "".join(f"use --precision {each}, or " for each in hardware.tflops)
                raise InputError(
                    f"bench has no {needed} peak for {hardware.name}; {other}give --peak-tflops."
                )
        tflops = hardware.tflops[arithmetic.base]
        peak = tflops * 1e12
        memory = hardware.memory_bandwidth * 1e9 * MEMORY_EFFICIENCY
        link = hardware.link_bandwidth * 1e9
        has_fp8_units = any(PRECISIONS[name].has_scaled_products for name in hardware.tflops)
        return cls(
            matmul=peak * (hardware.matmul_efficiency if arithmetic.is_mixed else FP32_EFFICIENCY),
            attention=peak * hardware.attention_efficiency,
            memory=memory,
            optimizer=memory,
            link=link * hardware.link_efficiency,
            blocking_link=link * hardware.link_efficiency * BLOCKING_EFFICIENCY,
            dispatch_link=link * DISPATCH_EFFICIENCY,
            network=hardware.network_bandwidth * 1e9 * NETWORK_EFFICIENCY,
            host=hardware.host_bandwidth * 1e9 * HOST_EFFICIENCY,
            wait_seconds=WAIT_SECONDS,
            hop_seconds=HOP_SECONDS,
            operator_seconds=OPERATOR_SECONDS,
            tail_outputs=TAIL_OUTPUTS * tflops,
            asynchronous=hardware.device != "cpu",
            fp8_speedup=hardware.tflops[precision] / tflops * FP8_EFFICIENCY,
            software_scales=SOFTWARE_SCALES_EFFICIENCY,
            sdpa=SDPA_EFFICIENCY if has_fp8_units else 1.0,
        )
