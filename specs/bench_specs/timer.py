"""Times a step's phases on the device's own clock, with no wait inside the step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

from bench_specs.device import Runtime

Phase = Literal["forward", "backward", "optimizer"]
P = ParamSpec("P")
R = TypeVar("R")


class PhaseTimer:
    """A pipelined trainer marks its computing with this; the rest of a step counts as idle.

    Keep waits for other stages out of the phases: sends, receives, and collectives over the
    pipeline. Phases do not nest.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._spans: list[tuple[Phase, Any, Any]] = []

    @contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        start = self._runtime.mark()
        yield
        self._spans.append((name, start, self._runtime.mark()))

    def timed(self, name: Phase, function: Callable[P, R]) -> Callable[P, R]:
        """`function`, with each call counted towards the phase."""

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            with self.phase(name):
                return function(*args, **kwargs)

        return call

    def take(self) -> dict[Phase, float]:
        """Seconds in each phase since the last call. For the loop, once the device is idle."""
        seconds: dict[Phase, float] = {}
        for name, start, end in self._spans:
            seconds[name] = seconds.get(name, 0.0) + self._runtime.seconds_between(start, end)
        self._spans.clear()
        return seconds
