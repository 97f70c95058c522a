"""A product's datasheet, from which `bench estimate` works."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from bench_specs.base import Spec
from bench_specs.precision import Precision

Fraction = Annotated[float, Field(ge=0.001, le=1)]
Figure = Annotated[float, Field(ge=1e-6, le=1e9)]


class Hardware(Spec):
    """One device. Bandwidths are in 10⁹ bytes a second, and those of links are for each way."""

    name: str
    """What `--device-name` takes: the driver's name for it."""
    aliases: tuple[str, ...] = ()
    """Further words by which it is known, such as `SXM`."""
    device: str = "cuda"
    """The `--device` that it is."""
    tflops: dict[Precision, Figure] = {}
    """The dense peak at each precision. Default: from bench's table of peaks, by name."""
    has_mxfp8: bool = True
    """Whether its fp8 products can scale by blocks of 32, as `fp8.recipe=mxfp8` needs."""
    memory_gib: Figure
    """As the driver reports it."""
    memory_bandwidth: Figure
    link_bandwidth: Figure
    """To the other devices of its node, all together."""
    devices_per_node: PositiveInt = 8
    """How many those links join. An NVLink domain may span several hosts."""
    network_bandwidth: Figure
    """To other nodes: a node's network cards, divided among its devices."""
    host_bandwidth: PositiveFloat = 32
    """To the host's memory, for offloading."""
    matmul_efficiency: Fraction = 0.7
    """The share of the peak that a large bf16 product sustains."""
    attention_efficiency: Fraction = 0.45
    """The same for fused attention, with only the causal half counted."""
    link_efficiency: Fraction = 0.65
    """The share of the links' bandwidth that a long collective reaches."""
    source: str | None = None
    """Where the figures are from."""
