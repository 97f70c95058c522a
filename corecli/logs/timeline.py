"""From a reader's lines to steps: duplicates dropped, restarts found, spans and tokens filled."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from bench_specs import LogReader, LogStep
from bench_specs.logs import LogFacts

Fields = dict[str, Any]

SKIP_REASON = "skipped by the trainer"
DEFAULT_WARMUP = 3
_TOKENS_DIFFER = (
    "The log counts more tokens in a step than --global-batch × --seq-len holds; "
    "the speed uses the log's count, so check those flags."
)
_LOOKAHEAD = 4
_LAG = 3
"""How many lines a rank may print behind its peers."""


class Timeline:
    """Calls `emit` with each step's fields, in time order, a line or a few behind the log."""

    def __init__(
        self, reader: LogReader, given: Mapping[str, Any], emit: Callable[[Fields], None]
    ) -> None:
        self._reader, self._facts, self._given, self._emit = reader, reader.facts, given, emit
        self._warmup: int = given.get("warmup_steps", DEFAULT_WARMUP)
        self._recent: deque[tuple[int, str]] = deque(maxlen=_LAG)
        self._held: list[tuple[LogStep, bool, float | None]] | None = []
        self._interval = self._starts = self._previous = 0
        self._trained: float = math.inf
        """Since the process started; an excerpt does not show when that was."""
        self._rate: float | None = None
        self._last: Fields | None = None
        self.restarts = 0
        self.warnings: list[str] = []

    def add(self, line: LogStep, time: float | None = None) -> None:
        recent, started = self._recent, self._facts.starts != self._starts
        mark = (line.step, repr(line.loss))
        if recent and not started and (line.step == recent[-1][0] or mark in recent):
            return
        if started := started or (bool(recent) and line.step < recent[-1][0]):
            self._starts = self._facts.starts
            recent.clear()
        recent.append(mark)
        if self._held is None:
            self._pass_on(line, started, time)
            return
        self._held.append((line, started, time))
        if len(self._held) > _LOOKAHEAD or (time and (self._facts.interval or line.span)):
            self._release()

    def evaluated(self, loss: float) -> None:
        """An evaluation's line follows its step's."""
        if self._held:
            self._held[-1][0].eval_loss = loss
        elif self._last is not None:
            self._last["eval_loss"] = loss

    def finish(self, facts: LogFacts) -> None:
        """The reader's own facts may by now be those of a later start."""
        self._facts = facts
        if self._held and "warmup_steps" not in self._given:
            # A short log would otherwise have no speed at all.
            lines = [line for line, _, _ in self._held if not line.skipped]
            self._warmup = min(self._warmup, max(1, len(lines) - 1))
            if len(lines) == 1 and (lines[0].span or 1) > DEFAULT_WARMUP:
                self._warmup = 0
                self.warnings.append("The log's only line includes the warm-up, as does the speed.")
        self._release()
        self._queue(None)

    def _queue(self, fields: Fields | None) -> None:
        """Each step waits for the next, as its evaluation may yet come."""
        if self._last is not None:
            self._emit(self._last)
        self._last = fields

    def _release(self) -> None:
        held, self._held = self._held or [], None
        steps = [line.step for line, _, _ in held]
        gaps = [after - before for before, after in pairwise(steps) if after > before]
        # A first or last line is often off the grid.
        self._interval = self._interval or min(gaps[1:-1] or gaps[1:] or gaps, default=1)
        for line in held:
            self._pass_on(*line)

    def _pass_on(self, line: LogStep, started: bool, time: float | None) -> None:
        interval = self._facts.interval or self._interval
        fields: Fields = {"step": line.step}
        if started and self._previous:
            self.restarts += 1
            fields["restart"] = True
        if started or not self._previous:
            gap = min(line.step, interval) if line.step % interval == 0 else 1
            self._trained = 0 if started or line.step <= (line.span or gap) else math.inf
            self._rate = None
        else:
            gap = line.step - self._previous
        self._previous = line.step
        if line.skipped:
            for step in range(line.step - min(line.skipped_within, interval - 1), line.step + 1):
                self._queue(fields | {"step": step, "skipped": True, "skip_reason": SKIP_REASON})
                fields = {}
            return
        span = line.span or max(1, min(gap, interval) - line.skipped_within)
        first, self._trained = not self._trained, self._trained + span
        rate = line.lr
        if self._reader.logs_next_rate:
            rate, self._rate = rate if span > 1 else self._rate if gap == 1 else None, rate
        for name, value in (
            ("loss", line.loss),
            ("grad_norm", line.grad_norm),
            ("lr", rate),
            ("eval_loss", line.eval_loss),
            ("time", time),
            ("span", span if span > 1 else None),
            ("skipped_within", line.skipped_within or None),
            ("overflows", line.overflows or None),
            ("warmup", (self._warmup > 0 and first) or self._trained <= self._warmup or None),
        ):
            if value is not None:
                fields[name] = value
        self._count(line, fields)
        self._queue(fields)

    def _count(self, line: LogStep, fields: Fields) -> None:
        given, known = self._given, self._facts.workload
        samples = given.get("global_batch") or line.samples or known.get("global_batch")
        seq_len = given.get("seq_len") or known.get("seq_len")
        held = samples * seq_len if samples and seq_len else None
        tokens, flagged = line.tokens or held, "global_batch" in given or "seq_len" in given
        if flagged and held and (tokens or 0) > held and _TOKENS_DIFFER not in self.warnings:
            self.warnings.append(_TOKENS_DIFFER)
        devices = given.get("devices") or known.get("devices")
        seconds, rate = _positive(line.seconds), _positive(line.tokens_per_second_per_device)
        if tokens and devices and seconds:
            rate = tokens / seconds / devices
        elif tokens and devices and rate:
            seconds = tokens / rate / devices
        if samples:
            fields["samples"] = samples
        if tokens:
            fields["tokens"] = tokens
        if seconds:
            fields["seconds"] = seconds
        if rate:
            fields["tokens_per_second_per_device"] = rate


def _positive(value: float | None) -> float | None:
    return value if value is not None and 0 < value < math.inf else None
