"""How far two honest runs of the same work may differ."""

from bench_specs import Result
from bench_specs.base import Document

WINDOW = 20
"""Trained steps that are judged. Rounding errors compound, so later steps are only reported."""
MIN_STEPS = 5
"""The fewest trained steps in common that can verify a run."""
SIGNALS = ("loss", "grad_norm", "param_norm")


class Tolerance(Document):
    """The largest differences allowed: absolute for the loss, relative for the norms."""

    loss: float
    grad_norm: float
    param_norm: float
    source: str
    """`user`, or the precision that chose them."""

    def limit(self, signal: str, age: int) -> float:
        """The limit after `age` updates from weights that the two runs had in common."""
        return float(getattr(self, signal))


def tolerance_for(baseline: Result, candidate: Result, given: float | None = None) -> Tolerance:
    """`given` for every signal, or else the limits of the lower of the two precisions."""
    if given is not None:
        return Tolerance(loss=given, grad_norm=given, param_norm=given, source="user")
    if "bf16" in (baseline.workload.get("precision"), candidate.workload.get("precision")):
        return Tolerance(loss=2e-2, grad_norm=1e-1, param_norm=1e-4, source="bf16")
    return Tolerance(loss=1e-5, grad_norm=2e-5, param_norm=1e-6, source="fp32")
