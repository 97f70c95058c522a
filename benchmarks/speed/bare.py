"""A plugin that follows each of bench's steps with one of a bare loop over the same trainer.

Both loops then share a process and take turns step by step, so a difference of 0.1% shows. During
a bare step, `bench` and its collectors are stopped.
"""

import os
import signal
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import psutil

from bench_specs import StepOutput, Trainer, hookimpl

BENCH_API = 1


class InTurns:
    """Wraps a trainer. A harnessed step lasts from the end of one bare step to the next's start."""

    def __init__(self, trainer: Trainer[Any]) -> None:
        self._trainer, self._ended = trainer, time.perf_counter()
        self._harness = [process.pid for process in psutil.Process().parents()[:2]]
        self.rows: list[tuple[float, float, float]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def train_step(self, batches: Sequence[Any], lr: float, loss_tokens: int) -> StepOutput:
        start = time.perf_counter()
        output = self._trainer.train_step(batches, lr, loss_tokens)
        middle = time.perf_counter()
        self._signal(signal.SIGSTOP)
        bare_start = time.perf_counter()
        try:
            self._trainer.train_step(batches, lr, loss_tokens)
            bare = time.perf_counter() - bare_start
        finally:
            self._signal(signal.SIGCONT)
        self.rows.append((middle - start, bare, start - self._ended))
        self._ended = time.perf_counter()
        return output

    def _signal(self, number: int) -> None:
        for pid in self._harness:
            os.kill(pid, number)


@hookimpl
def bench_trainer_metrics(trainer: InTurns) -> dict[str, float]:
    rows = trainer.rows[3:]
    return {
        "bare_seconds": median(bare for _, bare, _ in rows),
        "inside_seconds": median(step - bare for step, bare, _ in rows),
        "between_seconds": median(gap for _, _, gap in rows),
    }


@hookimpl
def bench_frameworks() -> list[Any]:
    from bench_fsdp.framework import Fsdp
    from bench_megatron.framework import Megatron
    from bench_paddle.framework import Paddle

    def in_turns(base: Any) -> Any:
        class Wrapped(base):  # type: ignore[misc]
            name = f"{base.name}-in-turns"

            def trainer(self, context: Any) -> InTurns:
                return InTurns(super().trainer(context))

        return Wrapped()

    return [in_turns(base) for base in (Megatron, Paddle, Fsdp)]
