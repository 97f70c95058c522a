"""How a logged run ended, told from its last step and what was printed after it."""

import math
import re
from collections.abc import Mapping
from typing import Any

from bench_specs import LogFacts
from bench_specs.result import Status

_STOPPED = re.compile(
    r"\*\*\* (?:JOB|STEP) .{0,200}(?:CANCELLED|TIME LIMIT|PREEMPT).{0,100}|KeyboardInterrupt"
    r"|received SIG(?:TERM|INT)|Received (?:15|2|Signals\.SIG\w+) death signal"
    r"|got signal: (?:15|2)\b|exiting program after receiving SIGTERM"
)
_CRASHED = re.compile(
    r"CUDA error: .{1,200}|\b(?:\w{1,40}\.){0,6}\w{0,40}(?:Error|Exception): .{1,200}"
    r"|Watchdog caught collective operation timeout|Segmentation fault|oom[-_]kill.{0,100}"
    r"|Check failed: .{1,200}|exit(?:s with return code =|ed with (?:exit )?code) -?[1-9]\d{0,3}"
    r"|Traceback \(most recent call last\)|\bKilled$"
)
_LONGEST = 2000


class Ending:
    def __init__(self) -> None:
        self._cause: tuple[Status, str] | None = None
        self._last: Mapping[str, Any] = {}
        self._diverged_at: str | None = None
        self.non_finite = 0

    @property
    def cause(self) -> str | None:
        return self._cause[1] if self._cause else None

    def saw_step(self) -> None:
        self._cause = None

    def saw_other(self, line: str) -> None:
        """The first cause is the true one, but a traceback only names it at its end."""
        if self._cause and not self._cause[1].startswith("Traceback"):
            return
        line = line[-_LONGEST:].rstrip()
        if found := _STOPPED.search(line):
            self._cause = "interrupted", found[0]
        elif (found := _CRASHED.search(line)) and "Warning" not in line:
            self._cause = "failed", found[0]

    def add(self, step: Mapping[str, Any]) -> None:
        self._last = step
        if step.get("skipped"):
            return
        # An fp16 overflow has an infinite norm, and training goes on.
        signal = "loss" if "loss" in step or step.get("overflows") else "grad_norm"
        if math.isfinite(value := step.get(signal, 0.0)):
            self._diverged_at = None if signal in step else self._diverged_at
        else:
            self.non_finite += 1
            self._diverged_at = self._diverged_at or f"{signal} is {value} at step {step['step']}"

    def verdict(self, facts: LogFacts, planned: int | None) -> tuple[Status, str | None]:
        """With `ok`, the text is a warning."""
        last = self._last.get("step", 0)
        whole = facts.finished or (planned is not None and last >= planned)
        if self._diverged_at:
            return "diverged", self._diverged_at
        if facts.error:
            return "failed", facts.error
        if self._cause and whole:
            return "ok", f"Every step is there, but then the log says: {self._cause[1]}"
        if self._cause:
            return self._cause[0], f"after step {last}: {self._cause[1]}"
        # With a line every 10 steps, a whole run of 25 has its last at step 20.
        if planned and not whole and last + self._last.get("span", 1) <= planned:
            return "interrupted", f"the log ends at step {last} of {planned}"
        return "ok", None
