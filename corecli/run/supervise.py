"""Starting a plan's ranks once, and watching them until they end."""

import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench_specs import BenchError, Launch, Ranks, Step
from corecli.metrics.sampler import Sampler
from corecli.plugins.manager import get_plugins
from corecli.plugins.probe import python_command
from corecli.results.store import CHECKPOINTS, METRICS_FILE
from corecli.run.interrupts import Interrupts
from corecli.run.merge import Merger
from corecli.run.plan import Plan
from corecli.worker.job import JobFile

POLL_SECONDS = 0.05
EXIT_PATIENCE = 10.0
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass
class Attempt:
    merger: Merger
    warnings: list[str]
    error: str | None = None


def supervise(
    plan: Plan, folder: Path, save: bool, on_step: Callable[[Step], None], interrupts: Interrupts
) -> Attempt:
    """No rank outlives this call."""
    workload = plan.workload
    with (
        tempfile.TemporaryDirectory(prefix=".records-", dir=folder) as records,
        tempfile.TemporaryDirectory(prefix="bench-") as rendezvous,
    ):
        job = JobFile(
            workload=workload,
            device=plan.device,
            data=plan.data,
            eval_data=plan.eval_data,
            weights=plan.weights,
            start=plan.start,
            records=Path(records),
            checkpoints=folder / CHECKPOINTS if save and workload.checkpoint_every else None,
            rendezvous=Path(rendezvous),
        )
        job_file = job.records / "job.json"
        job_file.write_text(job.to_json(), encoding="utf-8")
        attempt = Attempt(Merger(job.records, workload.devices), [])
        collectors = get_plugins().collectors(plan.job, attempt.warnings)
        sampler = Sampler(collectors, folder / METRICS_FILE)
        launch = Launch(
            command=worker_command(plan, job_file),
            ranks=workload.devices,
            environment=worker_environment(plan),
            logs=folder,
        )
        ranks = get_plugins().launcher(workload.launcher).start(launch)
        try:
            sampler.start(ranks.pids)
            _watch(ranks, attempt, folder, on_step, interrupts)
        except BenchError as error:
            attempt.error = str(error)
        finally:
            ranks.stop()
            sampler.stop()
    attempt.warnings += sampler.warnings + attempt.merger.warnings
    return attempt


def worker_command(plan: Plan, job_file: object) -> list[str]:
    return python_command(plan.python, "corecli.worker", job_file)


def worker_environment(plan: Plan) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(plan.workload.threads))


def _watch(
    ranks: Ranks,
    attempt: Attempt,
    folder: Path,
    on_step: Callable[[Step], None],
    interrupts: Interrupts,
) -> None:
    merger, finished_at = attempt.merger, None
    while True:
        codes = ranks.exit_codes()  # Before reading, so that an ended rank's records are all in.
        merger.read()
        while step := merger.next_step():
            on_step(step)
        if len(merger.done) == len(codes):
            finished_at = finished_at or time.monotonic()
            waited = time.monotonic() - finished_at > EXIT_PATIENCE
            if None not in codes or waited or interrupts.received:
                attempt.warnings += _exit_warnings(codes)
                return
        elif interrupts.received:
            return
        elif merger.errors or any(
            c is not None and r not in merger.done for r, c in enumerate(codes)
        ):
            raise BenchError(_first_failure(ranks.exit_codes(), merger, folder))
        time.sleep(POLL_SECONDS)


def _exit_warnings(codes: Sequence[int | None]) -> list[str]:
    return [
        f"Rank {rank} {'hung' if code is None else _ending(code)} after its last step; "
        "every step was recorded."
        for rank, code in enumerate(codes)
        if code != 0
    ]


def _first_failure(codes: Sequence[int | None], merger: Merger, folder: Path) -> str:
    """A rank that died without a word comes first: its peers then raise on broken connections."""
    merger.read()
    silent = [
        (rank, code)
        for rank, code in enumerate(codes)
        if code is not None and rank not in merger.done and rank not in merger.errors
    ]
    # A native library aborts when a peer is gone, so an abort is blamed only if nothing else is.
    silent.sort(key=lambda ended: ended[1] == -signal.SIGABRT)
    if silent and not (merger.errors and silent[0][1] == -signal.SIGABRT):
        rank, cause = silent[0][0], _ending(silent[0][1])
    else:
        rank = min(merger.errors, key=merger.errors.__getitem__)
        cause = f"failed: {merger.errors[rank][1].rstrip('.')}"
    return f"rank {rank} {cause} (log: {folder / f'rank{rank}.log'})"


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")
