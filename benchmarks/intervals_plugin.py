"""The frameworks that intervals.py holds against `fsdp`: itself by another name, and slowed."""

import time
from collections.abc import Sequence
from typing import Any

from bench_fsdp.framework import Fsdp
from bench_fsdp.options import FsdpOptions
from bench_specs import Framework, StepOutput, Trainer, TrainerContext, hookimpl

BENCH_API = 1

SLOWDOWN = 0.03
"""The share of its speed that `slowed` loses."""


class Again(Fsdp):
    name = "again"


class Slowed(Fsdp):
    name = "slowed"

    def trainer(self, context: TrainerContext[FsdpOptions]) -> Trainer[Any]:
        from bench_fsdp.trainer import FsdpTrainer

        class SlowedTrainer(FsdpTrainer):
            def train_step(self, batches: Sequence[Any], lr: float, loss_tokens: int) -> StepOutput:
                start = time.perf_counter()
                output = super().train_step(batches, lr, loss_tokens)
                end = start + (time.perf_counter() - start) / (1 - SLOWDOWN)
                while time.perf_counter() < end:  # A sleep would overshoot and cool the core.
                    pass
                return output

        return SlowedTrainer(context)


@hookimpl
def bench_frameworks() -> list[Framework[Any]]:
    return [Again(), Slowed()]
