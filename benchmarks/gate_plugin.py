"""The framework `planted`: FSDP's trainer, slowed from outside by a share of each step's time.

PLANTED_SPEED is the share of its speed that a slowed step keeps, and PLANTED_EVERY says which
steps are slowed. The share is one of CPU time: on a shared core, spinning for a share of the
elapsed time would also charge for the waits, and plant more than was asked for.
"""

import itertools
import os
import time
from typing import Any

from bench_fsdp.framework import Fsdp
from bench_fsdp.options import FsdpOptions
from bench_specs import Framework, StepOutput, Trainer, TrainerContext, hookimpl

BENCH_API = 1


class Planted(Fsdp):
    name = "planted"

    def trainer(self, context: TrainerContext[FsdpOptions]) -> Trainer[Any]:
        trainer = super().trainer(context)
        train_step = trainer.train_step
        speed = float(os.environ.get("PLANTED_SPEED", 1))
        every = int(os.environ.get("PLANTED_EVERY", 1))
        steps = itertools.count(1)

        def slowed_step(*arguments: Any) -> StepOutput:
            start = time.thread_time()
            output = train_step(*arguments)
            if next(steps) % every == 0:
                end = start + (time.thread_time() - start) / speed
                while time.thread_time() < end:  # A sleep would overshoot and cool the core.
                    pass
            return output

        trainer.train_step = slowed_step
        return trainer


@hookimpl
def bench_frameworks() -> list[Framework[Any]]:
    return [Planted()]
