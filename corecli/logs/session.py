"""One log being read: lines go in, and steps come out."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench_specs import LogReader, LogStep, Result
from bench_specs.result import Status
from corecli.logs.describe import apply_facts, known_workload
from corecli.logs.detection import Detector
from corecli.logs.ending import Ending
from corecli.logs.timeline import Fields, Timeline

_SETTING = ("devices", "seq_len", "model")


class LogSession:
    def __init__(
        self,
        log_format: str | None,
        given: Mapping[str, Any],
        emit: Callable[[Fields], None],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change` is called between two starts whose figures cannot be pooled."""
        self.detector, self._given = Detector(log_format), given
        self._emit, self._on_change = emit, on_change
        self._timeline: Timeline | None = None
        self._ending, self._starts = Ending(), 0
        self._workload: dict[str, Any] | None = None

    def read_line(self, line: str, time: float | None = None) -> None:
        if steps := self.detector.read_line(line):
            self._ending.saw_step()
            self._take(steps, time)
        else:
            self._ending.saw_other(line)

    def read_document(self, document: dict[str, Any], path: Path | None) -> None:
        self._take(self.detector.read_document(document, path), None)

    def finish(self) -> None:
        self._take(self.detector.finish(), None)
        self._flush()
        if self._timeline:
            self._timeline.finish()
            late = known_workload(self.reader.facts, self._given)
            self._workload = late | self.workload()

    @property
    def reader(self) -> LogReader:
        assert self.detector.reader is not None
        return self.detector.reader

    def workload(self) -> dict[str, Any]:
        """As the steps so far were trained."""
        return dict(self._workload or {})

    def conclude(self, result: Result) -> tuple[Status, str | None]:
        """Put the facts and warnings into `result`, and return its status and error."""
        assert self._timeline is not None
        facts = self.reader.facts
        apply_facts(result, self.reader.name, facts, self._given)
        status, text = self._ending.verdict(facts, result.workload.get("steps"))
        result.warnings += self._timeline.warnings
        if restarts := self._timeline.restarts:
            times = "once" if restarts == 1 else f"{restarts} times"
            result.warnings.append(f"The trainer restarted {times}; the figures pool every start.")
        if status != "diverged" and self._ending.non_finite:
            count = self._ending.non_finite
            result.warnings.append(f"{count} of the lines are not finite, but the run recovered.")
        if status == "ok" and text:
            result.warnings.append(text)
        return status, None if status == "ok" else text

    def _take(self, steps: Sequence[LogStep], time: float | None) -> None:
        if not steps:
            return
        facts = self.reader.facts
        if self._timeline is None or facts.starts != self._starts:
            self._begin()
        assert self._timeline is not None
        for step in steps:
            if facts.eval_loss is not None:
                self._timeline.evaluated(facts.eval_loss)
                facts.eval_loss = None
            self._timeline.add(step, time)

    def _flush(self) -> None:
        if self._timeline and self.reader.facts.eval_loss is not None:
            self._timeline.evaluated(self.reader.facts.eval_loss)

    def _begin(self) -> None:
        self._starts, now = self.reader.facts.starts, known_workload(self.reader.facts, self._given)
        before = self._workload or now
        if self._timeline and any(before.get(key) != now.get(key) for key in _SETTING):
            self._timeline.finish()
            self._on_change()
            self._timeline, self._ending = None, Ending()
        self._workload = now
        self._timeline = self._timeline or Timeline(self.reader, self._given, self._pass_on)

    def _pass_on(self, fields: Fields) -> None:
        self._ending.add(fields)
        self._emit(fields)
