"""What starts a run's ranks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Launch:
    """One command, to be started once for each rank."""

    command: Sequence[str]
    ranks: int
    environment: Mapping[str, str]
    """Variables to set on top of the user's own."""
    logs: Path
    """The folder for the ranks' output, in files named `rank0.log` and so on."""


class Ranks(ABC):
    """Ranks that have been started."""

    @property
    @abstractmethod
    def pids(self) -> Sequence[int]:
        """The ranks' processes on this machine."""

    @abstractmethod
    def exit_codes(self) -> Sequence[int | None]:
        """Each rank's: None while it runs, negative for a signal."""

    @abstractmethod
    def stop(self) -> None:
        """End whatever is left of them, and wait until it is gone. Always called."""


class Launcher(ABC):
    """Gives each rank RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."""

    name: str
    """What `--launcher` takes."""

    @abstractmethod
    def start(self, launch: Launch) -> Ranks:
        """In the `bench` process."""
