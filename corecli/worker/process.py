"""How a worker process ends, and what the system knows of it."""

import contextlib
import ctypes
import os
import re
import sys
import time
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def die_with_parent(signal: int) -> None:
    """Otherwise a SIGKILL of the parent would leave a rank holding its device."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal)
        if os.getppid() != parent:
            exit_now(1)


def exit_now(code: int) -> NoReturn:
    """Skips the frameworks' exit handlers, which wait for peers that may be gone."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


class BusyClock:
    """How long the thread that made it has run, or stood in line for a core."""

    def __init__(self) -> None:
        self._statistics: int | None = None
        with contextlib.suppress(OSError):
            self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def seconds(self) -> float:
        queued = (
            0 if self._statistics is None else int(os.pread(self._statistics, 80, 0).split()[1])
        )
        return time.thread_time() + queued / 1e9


def kills_for_memory() -> int:
    """How many processes the kernel has killed for lack of memory, where it says."""
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
