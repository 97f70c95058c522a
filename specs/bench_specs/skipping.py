"""What a skip policy sees."""

from collections.abc import Mapping
from dataclasses import dataclass

from bench_specs.trainer import Batch
from bench_specs.workload import Workload


@dataclass(frozen=True)
class UpcomingStep:
    """A step that is about to be trained. It is the same on every rank."""

    workload: Workload
    step: int
    samples: range
    """The numbers of its samples, before they wrap round at the end of the data."""
    batch: Batch
    """The whole global batch."""
    losses: Mapping[int, float]
    """The loss of each step trained so far, in order, those before a resume included."""
