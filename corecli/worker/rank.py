"""One rank's life: build the trainer, run the loop, report."""

import os
from functools import partial
from typing import Any

from bench_specs import (
    BenchError,
    Checkpointing,
    Evaluating,
    PhaseTimer,
    Rank,
    Trainer,
    TrainerContext,
)
from corecli.metrics.environment import describe_environment
from corecli.models.weights import open_weights
from corecli.plugins.manager import get_plugins
from corecli.worker.job import JobFile
from corecli.worker.loop import Loop
from corecli.worker.records import RecordWriter
from corecli.workload.job import make_job


def run_rank(file: JobFile, records: RecordWriter) -> Trainer[Any]:
    """Returns the trainer, still open."""
    plugins, workload = get_plugins(), file.workload
    framework, job = plugins.framework(workload.frameworks[0]), make_job(workload)
    rank = Rank(
        rank=int(os.environ["RANK"]),
        local_rank=int(os.environ["LOCAL_RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        master_addr=os.environ["MASTER_ADDR"],
        master_port=int(os.environ["MASTER_PORT"]),
        rendezvous=file.rendezvous,
    )
    _check_world(rank.world_size, workload.devices, "the launcher started")
    os.environ.update(framework.environment(job, rank))
    device, threads = job.device, workload.threads or 1
    device.prepare()
    runtime = framework.runtime(device.kind)
    device.setup(runtime, rank.local_rank, threads)

    weights = open_weights(file.weights, workload.model)
    context = TrainerContext(job, rank, weights, PhaseTimer(runtime))
    trainer = framework.trainer(context)
    built = trainer.describe()
    _check_world(built.world_size, workload.devices, f"{framework.name} joined")
    if workload.eval_every and not isinstance(trainer, Evaluating):
        raise BenchError(f"{framework.name} declares the mode eval, but has no evaluate().")
    if file.start or file.checkpoints:
        if not isinstance(trainer, Checkpointing):
            raise BenchError(f"{framework.name} declares checkpoints, but lacks save() or load().")
        if file.start:
            trainer.load(file.start.checkpoint)
    environment = describe_environment(file.device, threads).to_dict() if rank.rank == 0 else None
    records.write("built", built=built.to_dict(), environment=environment)

    Loop(file, context, trainer, built.data_rank, partial(device.synchronize, runtime)).run(records)

    memory = device.memory(runtime)
    trainer.barrier()
    records.write("done", memory=memory and memory.to_dict(), **_metrics(framework.name, trainer))
    return trainer


def _metrics(framework: str, trainer: Trainer[Any]) -> dict[str, Any]:
    try:
        return {"metrics": get_plugins().trainer_metrics(framework, trainer)}
    except Exception as error:
        return {"warning": f"The trainer's metrics could not be collected: {error!r}"}


def _check_world(found: int, wanted: int, what: str) -> None:
    if found != wanted:
        raise BenchError(f"{what} a world of {found}, but the workload needs {wanted} ranks.")
