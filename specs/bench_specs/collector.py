"""What samples a run from outside its training processes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence


class Collector(ABC):
    """Runs on a thread of the `bench` process. If it raises, it is dropped with a warning."""

    name: str
    """The prefix of its series."""

    def start(self, pids: Sequence[int]) -> None:
        """Called once the ranks' processes exist."""
        return

    @abstractmethod
    def sample(self) -> Mapping[str, float]:
        """Each series' value now, named with its unit. Leave out what cannot be read.

        `power_watts`, summed over the run's devices, gives the result its energy per token.
        """

    def stop(self) -> None:
        """Called once the ranks have ended, if `start` succeeded."""
        return
