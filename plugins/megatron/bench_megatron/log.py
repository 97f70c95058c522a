"""Reads the logs of Megatron-LM, old and new, and of its forks."""

import math
import re
from collections.abc import Sequence
from datetime import datetime

from bench_megatron.log_header import workload_keys
from bench_specs import LogReader, LogStep
from bench_specs.logs import NUMBER

DEEPSPEED = "megatron-deepspeed"

_ITERATION = re.compile(r"iteration +(\d{1,12})/ *(\d{1,12}) \|")
_STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6})\] *$")
_ARGUMENT = re.compile(r" ([a-z_0-9]{1,60}) \.{3,60} (.{1,200})")
_VOCABULARY = re.compile(r"padded vocab \(size: (\d{1,9})\)")
_BUILDING = re.compile(r"building (\w{1,20}) model")
_MEMORY = re.compile(rf"max allocated: ({NUMBER}) \|.{{0,80}}max reserved: ({NUMBER})")
_VALIDATION = re.compile(rf"validation loss at iteration \d+ \| lm loss value: ({NUMBER}) \|")
_LOSSES = ("lm loss", "lm-loss", "loss")
_MILLISECONDS, _SECONDS = "elapsed time per iteration (ms)", "elapsed time per iteration (s)"


class MegatronLog(LogReader):
    name = framework = "megatron"
    logs_next_rate = True
    example = "".join(
        f" iteration {step}/ 3 | elapsed time per iteration (ms): 250.0 | global batch size: 8 |"
        f" lm loss: {loss} | grad norm: 1.500 | number of nan iterations: 0 |\n"
        for step, loss in enumerate(("5.250000E+00", "5.125000E+00", "5.062500E+00"), 1)
    )

    def __init__(self) -> None:
        super().__init__()
        self._arguments: dict[str, str] = {}
        self._in_header = False
        self._overflows = 0
        self._skipped_samples = 0.0
        self._last: LogStep | None = None
        self._first_stamp: datetime | None = None
        self._lines = 0

    def read_line(self, line: str) -> Sequence[LogStep]:
        if "iteration " in line and len(pieces := _ITERATION.split(line)) > 1:
            return [
                step
                for index in range(1, len(pieces), 3)
                for step in self._iteration(*pieces[index - 1 : index + 3])
            ]
        self._other(line)
        return ()

    def _iteration(self, before: str, number: str, total: str, rest: str) -> list[LogStep]:
        # Every field ends in a bar, so what follows the last one is cut off or another message.
        cells = [cell.partition(": ") for cell in rest.split(" |")[:-1]]
        fields = {name.lstrip(): value for name, _, value in cells}
        loss = next((fields[name] for name in _LOSSES if name in fields), None)
        nans = fields.get("number of nan iterations")
        if loss is None and nans is None:
            return []
        try:
            step = LogStep(int(number), _number(loss), _number(fields.get("grad norm")))
            step.lr = _number(fields.get("learning rate"))
            if _MILLISECONDS in fields:
                step.seconds = float(fields[_MILLISECONDS]) / 1000
            else:
                step.seconds = _number(fields.get(_SECONDS))
            step.samples = int(fields.get("global batch size", 0)) or None
            step.overflows = int(fields.get("number of skipped iterations", 0)) or self._overflows
            skipped = float(fields.get("skipped samples", 0))
            if loss is None and (int(nans or 0) or not math.isfinite(step.grad_norm or 0)):
                step.loss = None if step.overflows else math.nan
            if "consumed tokens" in fields:
                self._deepspeed(step, fields)
        except ValueError:
            return []
        facts, self._overflows = self.facts, 0
        facts.workload["steps"], facts.finished = int(total), False
        if step.samples:
            facts.workload["global_batch"] = step.samples
        return self._place(step, skipped, before)

    def _deepspeed(self, step: LogStep, fields: dict[str, str]) -> None:
        self.facts.framework = DEEPSPEED
        consumed = int(fields.get("consumed samples", 0))
        length, rest = divmod(int(fields["consumed tokens"]), consumed or 1)
        if current := fields.get("curriculum seqlen") or fields.get("actual seqlen"):
            length, rest = int(current), 0
        if consumed and not rest and step.samples:
            self.facts.workload.setdefault("seq_len", length)
            step.tokens = length * step.samples

    def _place(self, step: LogStep, skipped_samples: float, before: str) -> list[LogStep]:
        last, more = self._last, skipped_samples - self._skipped_samples
        if last and last.step == step.step:
            return [step]
        self._last, self._skipped_samples, self._lines = step, skipped_samples, self._lines + 1
        previous = last.step if last else 0
        count = round(more / step.samples) if more > 0 and step.samples else 0
        if self._lines <= 2 and (stamp := _STAMP.search(before[-40:])):
            self._part_from_first(step, last, stamp[1], step.step - previous - count)
        if count and count == step.step - previous - 1:
            return [*(LogStep(n, skipped=True) for n in range(previous + 1, step.step)), step]
        step.skipped_within = count if last else 0
        return [step]

    def _part_from_first(self, step: LogStep, first: LogStep | None, stamp: str, span: int) -> None:
        """From 0.16 until 0.21 the second line still has the first step in its means.

        The log names no version, but those stamp lines in microseconds, which show what was done.
        """
        try:
            now = datetime.fromisoformat(stamp)
        except ValueError:
            return
        then, self._first_stamp = self._first_stamp, now
        if not (first and then and first.seconds and step.seconds and span > 0):
            return
        own = (step.seconds * (span + 1) - first.seconds) / span
        real = (now - then).total_seconds() / span
        if abs(own - real) < min(abs(step.seconds - real), 0.1 * real):
            step.seconds = own
            if step.loss is not None and first.loss is not None:
                step.loss = (step.loss * (span + 1) - first.loss) / span

    def _other(self, line: str) -> None:
        facts = self.facts
        if "- arguments -" in line:
            self._arguments, self._in_header, self.recognised = {}, True, True
            self._last, self._lines, facts.starts = None, 0, facts.starts + 1
        elif "- end of arguments -" in line:
            self._in_header = False
            self._describe()
        elif self._in_header and (found := _ARGUMENT.search(line[-400:])):
            self._arguments[found[1]] = found[2].strip()
        elif found := _VOCABULARY.search(line):
            self._arguments["vocab_size"] = found[1]
            self._describe()
        elif found := _BUILDING.search(line):
            self._arguments["building"] = found[1]
            self._describe()
        elif "OVERFLOW!" in line:
            self._overflows = 1  # DeepSpeed skips the update, and leaves the counter at 0.
        elif "[after training is done]" in line:
            facts.finished = True
        elif found := _MEMORY.search(line):
            if math.isfinite(float(found[1]) + float(found[2])):
                facts.saw_memory(float(found[1]) * 2**20, float(found[2]) * 2**20)
        elif "validation set" not in line and (found := _VALIDATION.search(line)):
            facts.eval_loss = float(found[1])

    def _describe(self) -> None:
        self.facts.workload = workload_keys(self._arguments)
        interval = self._arguments.get("log_interval", "")
        self.facts.interval = int(interval) if interval.isdecimal() else None


def _number(text: str | None) -> float | None:
    return None if text is None else float(text)
