"""`python -m tests.meta.rank`: trains one rank on the meta device for each line of its input.

A line is a case in JSON, and so is the report that answers it. The frameworks are imported once.
"""

import json
import os
import sys
import traceback
import warnings
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from bench_specs import Batch, PhaseTimer, Rank, TrainerContext, Weights, model_tensors
from bench_specs.sampling import Positions, Sampler
from corecli.plugins.manager import get_plugins
from corecli.workload.job import make_job
from corecli.workload.request import flattened
from corecli.workload.resolve import resolve
from tests.meta import planted, stand_ins
from tests.meta.audit import Audit, PlacementError


class BlankWeights(Weights):
    def tensor(self, name):
        shape = self.shapes[name]
        return np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), shape, [0] * len(shape))


class NamingSampler(Sampler):
    """Notes which tensors and layers each quantity was recorded for."""

    COUNT = 256

    def __init__(self, workload):
        super().__init__(workload.model)
        self._output_shape = (workload.micro_batch, workload.seq_len, workload.model.hidden)
        self._names = [*model_tensors(self.model), *range(self.model.layers)]
        self._recorded = defaultdict(set)

    def tensor(self, name):
        return self._spread(name, model_tensors(self.model)[name].shape)

    def output(self, layer, micro_batch=None):
        return self._spread(layer, self._output_shape)

    def wants(self, quantity):
        return True

    def record(self, quantity, positions, values):
        assert np.shape(values) == positions.ids.shape
        self._recorded[quantity] |= {self._names[number] for number in positions.ids}

    def take(self):
        recorded = {quantity: sorted(names) for quantity, names in self._recorded.items() if names}
        self._recorded.clear()
        return recorded

    def _spread(self, name, shape):
        indices = np.random.default_rng(0).integers(np.prod(shape), size=self.COUNT)
        return Positions(shape, indices, np.full(self.COUNT, self._names.index(name)))


def train(case, audit):
    """A warm-up step, and then one as bench times it."""
    framework = get_plugins().framework(case["framework"])
    job = make_job(resolve(case["request"], framework.name))
    framework.check(job)
    workload = job.workload
    number = case["rank"] % workload.devices
    rank = Rank(number, 0, workload.devices, "", 0, None)
    timer = PhaseTimer(SimpleNamespace(mark=stand_ins.nothing))
    weights = BlankWeights(workload.model, workload.lora)
    trainer = framework.trainer(TrainerContext(job, rank, weights, timer))
    loading_peak = audit.peak_bytes
    audit.peak_bytes = 0  # Until now, one of our own models has counted before it had weights.
    built = trainer.describe()
    report = {"layers": built.layers, "experts": built.experts, "loading_peak_bytes": loading_peak}
    if experts := workload.model.experts:
        split = workload.cp * (workload.tp if built.settings.get("sequence_parallel") else 1)
        audit.routed_rows = workload.micro_batch * workload.seq_len // split * experts.active

    tokens = np.zeros((workload.micro_batch, workload.seq_len), np.int64)
    count = case["micro_batches"] or workload.micro_batches
    batch = Batch(tokens, tokens)
    if workload.pack:
        half = workload.seq_len // 2
        positions = np.arange(tokens.size).reshape(tokens.shape) % half
        borders = np.arange(0, tokens.size + 1, half, dtype=np.int32)
        batch = Batch(tokens, tokens, positions, borders)
    batches = [trainer.place(batch) for _ in range(count)]
    sampler = NamingSampler(workload) if case["sampled"] else None
    with trainer.watch_step(sampler) if sampler else nullcontext():
        trainer.train_step(batches[:1] if workload.pp == 1 else batches, 1e-3, tokens.size)
    trainer.param_norm()
    if experts:
        trainer.routing_totals()
    if sampler:
        report["watched"] = sampler.take()
        collectives = audit.collectives
        trainer.sample_state(sampler)
        report["state"] = sampler.take()
        report["sampling_collectives"] = audit.collectives - collectives

    host_syncs = audit.host_syncs
    trainer.train_step(batches, 1e-3, tokens.size)
    report["host_syncs"] = audit.host_syncs - host_syncs
    report["peak_bytes"] = audit.peak_bytes
    if sampler:
        report["sampled_afterwards"] = sampler.take()
        with trainer.watch_step(sampler):
            trainer.evaluate(batches, tokens.size)
        report["evaluated"] = sampler.take()
    return report


def run_case(case):
    if config := flattened(case["request"]).get("model.config"):
        from bench_specs.kit.any_model.building import build

        build(json.loads(config))  # transformers cannot be imported under the stand-ins.
    audit = Audit()
    if case["framework"] == "deepspeed":
        from tests.meta import deepspeed_stand_ins

        deepspeed_stand_ins.install(audit)
    stand_ins.install(audit)
    if config:
        stand_ins.ignore_unloaded_weights(audit)
    if case["planted"]:
        getattr(planted, case["planted"])()
    names = stand_ins.CudaNames(audit) if case["framework"] == "megatron" else nullcontext()
    try:
        with names, audit:
            return train(case, audit)
    except PlacementError as error:
        return {"refused": str(error), "traceback": traceback.format_exc()}
    except Exception:
        return {"traceback": traceback.format_exc()}


def main():
    warnings.simplefilter("ignore")
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the frameworks print must not mix with the reports.
    get_plugins()
    for line in sys.stdin:
        if not os.fork():
            print(json.dumps(run_case(json.loads(line))), file=reports, flush=True)
            os._exit(0)
        if status := os.wait()[1]:
            sys.exit(f"a case's process ended with the status {status}")


if __name__ == "__main__":
    main()
