"""The launcher for one machine: each rank is a child process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from bench_specs import Launch, Launcher, Ranks

_LOOPBACK = "127.0.0.1"


class LocalRanks(Ranks):
    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []

    def add(self, launch: Launch, rank: int, port: int) -> None:
        interface = "lo" if sys.platform == "linux" else "lo0"
        environment = {"GLOO_SOCKET_IFNAME": interface, **os.environ, **launch.environment}
        environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(launch.ranks)}
        environment |= {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(port)}
        with (launch.logs / f"rank{rank}.log").open("ab") as log:
            # A session of its own keeps Ctrl-C from the rank, and lets `stop` reach its children.
            process = subprocess.Popen(
                launch.command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)

    @property
    def pids(self) -> Sequence[int]:
        return [process.pid for process in self._processes]

    def exit_codes(self) -> Sequence[int | None]:
        return [process.poll() for process in self._processes]

    def stop(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self._processes:
            process.wait()


class LocalLauncher(Launcher):
    name = "local"

    def start(self, launch: Launch) -> Ranks:
        with socket.socket() as free:
            free.bind((_LOOPBACK, 0))
            port = free.getsockname()[1]
        ranks = LocalRanks()
        try:
            for rank in range(launch.ranks):
                ranks.add(launch, rank, port)
        except BaseException:
            ranks.stop()
            raise
        return ranks
