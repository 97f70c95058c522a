"""A plugin that makes the last rank of any framework go wrong."""

import os
import signal
import time
from typing import Literal

from bench_specs import Options, hookimpl

BENCH_API = 1


class FaultOptions(Options):
    kind: Literal["kill", "stop", "hang", "raise", "memory", "hang_on_exit"] | None = None
    step: int = 3
    """It happens as this step begins."""


_asked = {}


@hookimpl
def bench_options():
    return FaultOptions


@hookimpl
def bench_skip_step(upcoming):
    if int(os.environ["RANK"]) == upcoming.workload.devices - 1:
        _asked.update(upcoming.workload.plugins["faults"])
    if upcoming.step != _asked.get("step"):
        return
    match _asked.get("kind"):
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "hang":
            planted_hang()
        case "raise":
            raise RuntimeError("the planted fault")
        case "memory":
            _allocate_an_exabyte(upcoming.workload.frameworks[0])


@hookimpl
def bench_trainer_metrics(trainer):
    if _asked.get("kind") == "hang_on_exit":
        trainer.close = planted_hang


def planted_hang():
    time.sleep(600)


def _allocate_an_exabyte(framework):
    """Through the framework's own allocator, since each has its own words for failing."""
    library = {"paddle": "paddle", "fsdp": "torch", "megatron": "torch"}.get(framework, "numpy")
    __import__(library).ones([2**29, 2**29])
