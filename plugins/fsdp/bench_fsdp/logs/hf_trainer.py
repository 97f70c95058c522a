"""Reads the console output and the trainer_state.json of Hugging Face's Trainer.

A console line has no step number. The progress bar has, but it is written to another stream, and
so is believed only while it moves between one line and the next.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_specs import LogReader, LogStep
from bench_specs.logs import NUMBER

Entry = dict[str, float]

_ENTRY = re.compile(r"\{'(?:loss|eval_loss|train_runtime)': [^{}]{1,4000}\}")
_FIELD = re.compile(rf"'(\w{{1,60}})': '?({NUMBER})'?[,}}]")
_BAR = re.compile(
    r"%\|[^|]{0,400}\| *(\d{1,12})/(\d{1,12}) \[([\d:]{1,12})<[^\]]{0,40}(?:it/s|s/it)"
)
_COUNT = re.compile(
    r"(Total train batch size|Total optimization steps|trainable parameters).{0,60}"
    r" = (\d[\d,]{0,20})"
)
_RESUMED = re.compile(r"Continuing training from global step (\d{1,12})\s*$")
_COARSEST_BAR = 10
"""The bar counts whole seconds, so it times only lines that are at least this far apart."""


@dataclass
class _Line:
    entry: Entry
    step: int | None = None
    """The bar's, as is the next."""
    elapsed: int | None = None
    settled: bool = False


class TrainerLog(LogReader):
    name, framework = "hf-trainer", "transformers"
    example = "".join(
        f"{{'loss': {loss}, 'epoch': 0.{step}, 'train_runtime': {step / 4}}}\n"
        f" 50%|#####     | {step}/3 [00:01<00:01,  4.00it/s]\n"
        for step, loss in enumerate((5.25, 5.125, 5.0625), 1)
    )

    def __init__(self) -> None:
        super().__init__()
        self._starting = False
        self._reset()

    def _reset(self) -> None:
        self._waiting: list[_Line] = []
        self._bar: tuple[int, int, int] | None = None
        self._total: int | None = None
        self._numbered = True
        self._summary: Entry = {}
        self._last_entry: Entry | None = None
        self._before: tuple[int, Entry] | None = None
        self._bar_times: bool | None = None
        self._resumed = 0

    def read_line(self, line: str) -> Sequence[LogStep]:
        steps: list[LogStep] = []
        if self._starting:  # A line late, as the banner's line returns the last start's steps.
            self.facts.starts, self.facts.finished = self.facts.starts + 1, False
            self._starting, self.facts.total_seconds = False, None
        if "%|" in line and (found := _BAR.search(line)):
            self._saw_bar(found)
        if "{'" in line:
            for text in _ENTRY.findall(line):
                steps += self._saw_entry({k: float(v) for k, v in _FIELD.findall(text)})
        elif ">> ***** Running training *****" in line:
            steps += self.finish()
            self._reset()
            self._starting = True
        elif "Continuing" in line and (found := _RESUMED.search(line)):
            # Its clock starts afresh, but its count of tokens does not.
            self._resumed = int(found[1])
            self._before = self._resumed, {"train_runtime": 0.0}
        elif " = " in line and (found := _COUNT.search(line)):
            count = int(found[2].replace(",", ""))
            if "trainable" in found[1]:
                self.facts.parameters = count
            else:
                self.facts.workload["global_batch" if "batch" in found[1] else "steps"] = count
        return steps

    def _saw_bar(self, found: re.Match[str]) -> None:
        parts = [int(part or 0) for part in found[3].split(":")]
        elapsed = sum(part * 60**power for power, part in enumerate(reversed(parts)))
        self._bar = step, total, _ = int(found[1]), int(found[2]), elapsed
        # Before a line the bar may be stale; straight after it, it is drawn afresh.
        if (
            self._waiting
            and not (line := self._waiting[-1]).settled
            and total == (self._total or total)
        ):
            line.step, line.elapsed, line.settled, self._total = step, elapsed, True, total
            self.facts.workload.setdefault("steps", total)

    def _saw_entry(self, entry: Entry) -> list[LogStep]:
        self.recognised = True
        if "eval_loss" in entry:
            if self._waiting:
                self._waiting[-1].entry["eval_loss"] = entry["eval_loss"]
            return []
        if "loss" not in entry:
            self._summary, self.facts.finished = entry, True
            self.facts.warnings = (
                [] if self._last_entry else ["It has only a summary; lower logging_steps."]
            )
            return []
        same = ("loss", "epoch", "learning_rate")
        if self._last_entry and all(
            repr(entry.get(k)) == repr(self._last_entry.get(k)) for k in same
        ):
            return []  # Each node prints it.
        self._last_entry, earlier = entry, self._waiting[-1:]
        self._waiting.append(_Line(entry))
        before = self._before[0] if self._before else 0
        self._numbered &= all(line.step and line.step != before for line in earlier)
        return self._release(len(self._waiting) - 1) if self._numbered else []

    def finish(self) -> Sequence[LogStep]:
        waiting = self._waiting
        if waiting and self._numbered and not waiting[-1].step and self._bar:
            waiting[-1].step = self._bar[0] if self._bar[1] == self._total else None
        if not (self._numbered and all(line.step for line in waiting)):
            self._number_by_epoch()
        steps = self._release(len(waiting))
        self._note_total_time()
        return steps

    def _note_total_time(self) -> None:
        """It stands for the lines only if they reach the run's last step."""
        summary, (last, entry) = self._summary, self._before or (0, {})
        seconds = summary.get("train_runtime", 0)
        steps = summary.get("train_steps_per_second", 0) * seconds
        if "train_runtime" not in entry and self._numbered and abs(steps - last) <= 0.01 * last:
            self.facts.total_seconds = seconds

    def _number_by_epoch(self) -> None:
        """Lines come at a fixed interval, which the summary's steps and epochs give."""
        summary, waiting, start = self._summary, self._waiting, self._before
        by_rate = summary.get("train_steps_per_second", 0) * summary.get("train_runtime", 0)
        total, interval = self.facts.workload.get("steps") or by_rate, self.facts.interval
        epoch, epochs = waiting[-1].entry.get("epoch") if waiting else None, summary.get("epoch")
        if (
            not (start and interval)
            and total
            and epoch
            and epochs
            and 0 < epoch / epochs * total < 1e12
        ):
            interval = max(
                1, round((epoch / epochs * total - (start[0] if start else 0)) / len(waiting))
            )
        if waiting and not interval:
            self.facts.warnings.append(
                "The log has no step numbers, so its lines are counted as steps; "
                "import its trainer_state.json for the true ones."
            )
        for number, line in enumerate(waiting, 1):
            line.step, line.elapsed = (start[0] if start else 0) + number * (interval or 1), None
        self._numbered = bool(interval)

    def _release(self, count: int) -> list[LogStep]:
        ready, self._waiting = self._waiting[:count], self._waiting[count:]
        for line in ready:
            if line.elapsed is not None and "train_runtime" not in line.entry:
                if self._bar_times is None:
                    self._bar_times = line.elapsed >= _COARSEST_BAR
                if self._bar_times:
                    line.entry["train_runtime"] = line.elapsed
        return [self._step(line.step or 0, line.entry) for line in ready]

    def _step(self, number: int, entry: Entry) -> LogStep:
        """Time and tokens are running totals. The log's rates are ambiguous, and go unread."""
        step = LogStep(number, entry["loss"], entry.get("grad_norm"), entry.get("learning_rate"))
        step.eval_loss = entry.get("eval_loss")
        start, before = self._before or (0, {"train_runtime": 0.0, "num_input_tokens_seen": 0.0})
        if number > start:
            if start > self._resumed:
                self.facts.interval = self.facts.interval or number - start
            step.span = span = number - start
            each = {key: (entry[key] - before[key]) / span for key in entry.keys() & before.keys()}
            step.seconds = each.get("train_runtime") if self._numbered else None
            tokens = each.get("num_input_tokens_seen", 0)
            step.tokens = round(tokens) if 0 < tokens < 1e15 else None
        self._before = number, entry
        return step

    def read_document(self, document: dict[str, Any], path: Path | None) -> Sequence[LogStep]:
        if "log_history" not in document:
            return ()
        self.recognised, self.facts.workload["steps"] = True, document.get("max_steps") or None
        steps: list[LogStep] = []
        for given in document["log_history"]:
            entry = {k: float(v) for k, v in given.items() if isinstance(v, int | float)}
            if "loss" in entry:
                steps.append(self._step(int(entry["step"]), entry))
            elif "eval_loss" in entry and steps:
                steps[-1].eval_loss = entry["eval_loss"]
            elif "train_runtime" in entry:
                self._summary, self.facts.finished = entry, True
        self._note_total_time()
        return steps
