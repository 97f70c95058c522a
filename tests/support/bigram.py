"""The framework `bigram`: an embedding and a head in NumPy, with faults that can be switched on.

It starts in a fraction of a second, so the core's tests drive it and need no real framework.
"""

import itertools
import time
from typing import Literal

from bench_specs import (
    NO_LOSS,
    Built,
    DeviceInfo,
    Framework,
    FrameworkInfo,
    FrameworkOptions,
    Runtime,
    StepOutput,
    Support,
    hookimpl,
)

BENCH_API = 1


class BigramOptions(FrameworkOptions):
    fault: (
        Literal["raise", "nan", "stall", "stall_save", "own_loss", "alone", "straggle"] | None
    ) = None
    """What goes wrong on the last rank."""
    fault_after: int = 2
    """Steps that a process trains before that."""
    gradient_scale: float = 1.0
    """Anything but 1 is a bug."""
    delay: float = 0.0
    """Seconds added to each step."""


class Clock(Runtime):
    def __init__(self, kind):
        self.kind = kind

    def detect(self):
        return DeviceInfo(precisions=["fp32"]) if self.kind == "cpu" else None

    def select(self, local_rank, threads):
        pass

    def synchronize(self):
        pass

    def memory(self):
        return None

    def mark(self):
        return time.perf_counter()

    def seconds_between(self, start, end):
        return end - start


class BigramTrainer:
    """Momentum stands in for Adam: it is enough state to lose on a resume."""

    def __init__(self, context):
        import numpy

        self.np, self.rank, self.options = numpy, context.rank, context.job.options
        parts = [context.weights.part(f"{name}.weight") for name in ("embedding", "head")]
        self.weights = numpy.stack(parts).astype(float)
        self.momentum = numpy.zeros_like(self.weights)
        self.exchanges, self.trained = itertools.count(), 0

    def describe(self):
        world = 1 if self.options.fault == "alone" else self.rank.world_size
        return Built(
            world_size=world, data_rank=self.rank.rank, layers=[], parameters=self.weights.size
        )

    def place(self, batch):
        return batch

    def train_step(self, batches, lr, loss_tokens):
        time.sleep(self.options.delay)
        if self._fault("stall"):
            time.sleep(600)
        began = time.thread_time()
        while self._fault("straggle") and time.thread_time() < began + 0.1:
            pass
        loss, gradient = self._loss(batches, loss_tokens)
        gradient *= self.options.gradient_scale
        if self._fault("raise"):
            raise RuntimeError("the planted fault")
        loss += self._fault("own_loss")
        if self.options.fault == "nan" and self.trained == self.options.fault_after:
            loss = float("nan")
        self.momentum = 0.9 * self.momentum + gradient
        self.weights -= 1000 * lr * self.momentum
        self.trained += 1
        return StepOutput(loss, self.np.linalg.norm(gradient))

    def evaluate(self, batches, loss_tokens):
        return self._loss(batches, loss_tokens)[0]

    def param_norm(self):
        return self.np.linalg.norm(self.weights)

    def barrier(self):
        self._all_reduce(self.np.zeros(1))

    def save(self, folder):
        self.np.save(folder / f"weights{self.rank.rank}.npy", self.weights)
        if self._fault("stall_save"):
            time.sleep(600)
        self.np.save(folder / f"momentum{self.rank.rank}.npy", self.momentum)

    def load(self, folder):
        self.weights = self.np.load(folder / f"weights{self.rank.rank}.npy")
        self.momentum = self.np.load(folder / f"momentum{self.rank.rank}.npy")

    def close(self):
        pass

    def _fault(self, name):
        last = self.rank.rank == self.rank.world_size - 1
        return last and self.options.fault == name and self.trained >= self.options.fault_after

    def _loss(self, batches, loss_tokens):
        np, (embedding, head) = self.np, self.weights
        loss, gradient = 0.0, np.zeros_like(self.weights)
        for batch in batches:
            bearing = batch.labels != NO_LOSS
            inputs, labels = batch.inputs[bearing], batch.labels[bearing]
            odds = np.exp(embedding[inputs] @ head.T)
            odds /= odds.sum(axis=1, keepdims=True)
            loss -= np.log(odds[np.arange(len(labels)), labels]).sum()
            odds[np.arange(len(labels)), labels] -= 1
            np.add.at(gradient[0], inputs, odds @ head)
            gradient[1] += odds.T @ embedding[inputs]
        total = self._all_reduce(np.append(gradient, loss)) / loss_tokens
        return total[-1], total[:-1].reshape(gradient.shape)

    def _all_reduce(self, values):
        if self.rank.world_size == 1:
            return values
        number, folder = next(self.exchanges), self.rank.rendezvous
        files = [folder / f"{number}-{rank}" for rank in range(self.rank.world_size)]
        partial = files[self.rank.rank].with_suffix(".partial")
        values.tofile(partial)
        partial.rename(files[self.rank.rank])
        while not all(file.exists() for file in files):
            time.sleep(0.001)
        return sum(self.np.fromfile(file) for file in files)


class Bigram(Framework[BigramOptions]):
    options = BigramOptions
    modes = dict.fromkeys(("dp", "checkpoint", "eval"), Support()) | {
        "sgd": Support(no_cpu="the test says so")
    }

    def __init__(self, name):
        self.name = name

    def probe(self):
        return FrameworkInfo(version="1.0")

    def runtime(self, kind):
        return Clock(kind)

    def trainer(self, context):
        return BigramTrainer(context)


@hookimpl
def bench_frameworks():
    return [Bigram("bigram"), Bigram("twin"), Bigram("triplet")]
