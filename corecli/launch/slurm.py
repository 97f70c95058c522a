"""The Slurm launcher: srun inside an allocation, else sbatch."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from typing import Any

from bench_specs import BenchError, Job, Launch, Launcher, Options, Ranks, UnsupportedError, Words
from corecli.launch.processes import Processes, exports, inherited_environment

_CANCELLED = ("CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE")
_ENDED = (*_CANCELLED, "COMPLETED", "FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY")
_PATIENCE = 60.0


class SlurmOptions(Options):
    sbatch: Words = ()
    """sbatch's options, such as `--partition=gpu --time=30`. They win over bench's."""
    srun: Words = ()
    """srun's options, such as `--container-image=IMAGE`."""
    prefix: Words = ()
    """What runs each rank's command, such as `apptainer exec --nv IMAGE`."""
    address: str | None = None
    """Where the ranks reach the first node. Default: its host name."""


class SlurmLauncher(Launcher):
    name = "slurm"
    options = SlurmOptions

    def check(self, job: Job[Any]) -> None:
        options = _options(job)
        for option in (*options.sbatch, *options.srun):
            if option.startswith("--gpus-per-task") and job.workload.ranks_per_node > 1:
                raise UnsupportedError(
                    f"{option} hides a node's other GPUs from each rank; use --gpus-per-node."
                )
        if not _in_allocation():
            return
        if options.sbatch:
            raise UnsupportedError("slurm.sbatch has no effect inside an allocation; leave it out.")
        held = os.environ.get("SLURM_JOB_NUM_NODES", "")
        if held.isdecimal() and int(held) < job.workload.nodes:
            raise UnsupportedError(
                f"--nodes is {job.workload.nodes}, but the allocation has {held}."
            )

    def script(self, launch: Launch) -> str:
        options, shape = _options(launch.job), _shape(launch.job)
        address = {"MASTER_ADDR": options.address} if options.address else {}
        # Without --overlap a step waits for the one that `bench` itself may be running in.
        srun = ["srun", *shape, "--distribution=block", "--overlap", *options.srun]
        lines = [
            *exports({**launch.environment, **address}),
            f"exec {shlex.join([*srun, *options.prefix, *launch.command])} </dev/null\n",
        ]
        if not _in_allocation():
            lines[:0] = [
                "#!/bin/sh",
                f"# Submitted by: {' '.join(shlex.join(_sbatch(launch)).split())}",
            ]
        return "\n".join(lines)

    def start(self, launch: Launch) -> Ranks:
        if not _in_allocation():
            return _Submitted(launch, self.script(launch))
        ranks = Processes(launch)
        ranks.run(self.script(launch))
        return ranks

    def require(self) -> None:
        for program in ("srun",) if _in_allocation() else ("sbatch", "squeue", "scancel"):
            if shutil.which(program) is None:
                raise UnsupportedError(f"{program} is not on the PATH; is this a Slurm cluster?")


class _Submitted(Ranks):
    def __init__(self, launch: Launch, script: str) -> None:
        done = _call(*_sbatch(launch), script=script)
        self._id = done.stdout.strip().rpartition("\n")[2].partition(";")[0]
        if done.returncode or not self._id.isdecimal():
            raise BenchError(f"sbatch refused the job: {done.stderr or done.stdout}")
        print(f"Submitted Slurm job {self._id}.", file=sys.stderr, flush=True)
        self._state, self._submitted = "PENDING", time.monotonic()
        self._asked = self._submitted

    def exit_code(self) -> int | None:
        # The controller serves a whole cluster, so it is asked less and less often.
        now = time.monotonic()
        if now - self._asked > min(1 + (now - self._submitted) / 20, 30):
            self._ask()
        return int(self._state != "COMPLETED") if self._state in _ENDED else None

    def cancellation(self) -> str | None:
        return f"Slurm (job {self._id}: {self._state})" if self._state in _CANCELLED else None

    def stop(self) -> None:
        # The ranks are already leaving, and a job that ends by itself is not booked as cancelled.
        if not self._ends_within(3.0):
            _call("scancel", self._id)
            self._ends_within(_PATIENCE)

    def _ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._ask() not in _ENDED and time.monotonic() < deadline:
            time.sleep(0.5)
        return self._state in _ENDED

    def _ask(self) -> str:
        done = _call("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={self._id}")
        if "Invalid job id" in done.stderr:  # It ended so long ago that it has been forgotten.
            self._state = "COMPLETED"
        elif not done.returncode:
            self._state = done.stdout.strip() or self._state
        self._asked = time.monotonic()
        return self._state


def _call(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    environment = inherited_environment()
    return subprocess.run(
        command, input=script, env=environment, capture_output=True, errors="surrogateescape"
    )


def _in_allocation() -> bool:
    return "SLURM_JOB_ID" in os.environ


def _options(job: Job[Any]) -> SlurmOptions:
    return SlurmOptions.model_validate(job.workload.plugins.get(SlurmLauncher.name, {}))


def _shape(job: Job[Any]) -> list[str]:
    workload = job.workload
    shape = [f"--nodes={workload.nodes}", f"--ntasks={workload.devices}"]
    shape.append(f"--ntasks-per-node={workload.ranks_per_node}")
    return shape + [f"--cpus-per-task={workload.threads}"] * ((workload.threads or 1) > 1)


def _sbatch(launch: Launch) -> list[str]:
    job, own = launch.job, _options(launch.job).sbatch
    asks_for_gpus = any(option.startswith(("--gres", "--gpus", "-G")) for option in own)
    gpus = job.device.kind == "cuda" and not asks_for_gpus
    return [
        *("sbatch", "--parsable", "--job-name=bench", "--no-requeue", "--open-mode=append"),
        f"--output={str(launch.log).replace('%', '%%')}",
        *_shape(job),
        *[f"--gpus-per-node={job.workload.ranks_per_node}"] * gpus,
        *own,
    ]
