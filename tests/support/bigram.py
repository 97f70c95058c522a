"""The test kit's NumPy framework under three names, with faults that can be switched on."""

import time
from typing import Literal

from bench_specs import StepOutput, Support, hookimpl
from bench_specs.testing import bigram

BENCH_API = 1


class FaultyOptions(bigram.BigramOptions):
    fault: (
        Literal["raise", "nan", "stall", "stall_save", "own_loss", "alone", "straggle"] | None
    ) = None
    """What goes wrong on the last rank."""
    fault_after: int = 2
    """Steps that a process trains before that."""
    gradient_scale: float = 1.0
    """Anything but 1 is a bug."""


class FaultyTrainer(bigram.BigramTrainer):
    trained = 0

    def describe(self):
        alone = {"world_size": 1} if self.options.fault == "alone" else {}
        return super().describe().model_copy(update=alone)

    def gradient(self, batches, loss_tokens):
        loss, gradient = super().gradient(batches, loss_tokens)
        return loss, gradient * self.options.gradient_scale

    def train_step(self, batches, lr, loss_tokens):
        if self._fault("stall"):
            time.sleep(600)
        began = time.thread_time()
        while self._fault("straggle") and time.thread_time() < began + 0.1:
            pass
        loss, grad_norm = super().train_step(batches, lr, loss_tokens)
        if self._fault("raise"):
            raise RuntimeError("the planted fault")
        loss += self._fault("own_loss")
        if self.options.fault == "nan" and self.trained == self.options.fault_after:
            loss = float("nan")
        self.trained += 1
        return StepOutput(loss, grad_norm)

    def save(self, folder):
        super().save(folder)
        if self._fault("stall_save"):
            time.sleep(600)

    def _fault(self, name):
        last = self.rank.rank == self.rank.world_size - 1
        return last and self.options.fault == name and self.trained >= self.options.fault_after


class Faulty(bigram.Bigram):
    options = FaultyOptions
    modes = bigram.Bigram.modes | {"sgd": Support(no_cpu="the test says so")}

    def __init__(self, name):
        self.name = name

    def trainer(self, context):
        return FaultyTrainer(context)


@hookimpl
def bench_frameworks():
    return [Faulty("bigram"), Faulty("twin"), Faulty("triplet")]
