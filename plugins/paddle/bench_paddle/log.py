"""Reads the logs of PaddleNLP's Trainer."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from bench_specs import LogReader, LogStep
from bench_specs.logs import NUMBER

# The last field is the epoch, so a line that has it is whole.
_LINE = re.compile(
    rf"\bloss: ({NUMBER}), ((?:\w{{1,60}}: [^\s,]{{1,40}}, ){{1,60}}?)(?:progress_or_)?epoch: "
)
_EVALUATION = re.compile(rf"\beval_loss: ({NUMBER}), ")
_ARGUMENT = re.compile(r"\] - (\w{1,60}) {0,60}: (.{1,2000})")
_COUNT = re.compile(
    r"- +(Total train batch size|Total optimization steps|Number of trainable)"
    r".{0,60} = ([\d,]{1,20})"
)
_AXES = {"tp": "tensor_parallel_degree", "pp": "pipeline_parallel_degree"}
_AXES["cp"] = "context_parallel_degree"


class PaddleNlpLog(LogReader):
    name, framework = "paddlenlp", "paddle"
    logs_next_rate = True
    example = "".join(
        f"[    INFO] - loss: {loss}, learning_rate: 0.001, global_step: {step}, "
        "interval_runtime: 0.25, interval_samples_per_second: 32.0, "
        "interval_steps_per_second: 4.0, progress_or_epoch: 0.1\n"
        for step, loss in enumerate((5.25, 5.125, 5.0625), 1)
    )

    def __init__(self) -> None:
        super().__init__()
        self._arguments: dict[str, str] = {}
        self._previous: int | None = None

    def read_line(self, line: str) -> Sequence[LogStep]:
        if "global_step: " in line:
            return [step for found in _LINE.finditer(line) if (step := self._step(*found.groups()))]
        facts = self.facts
        if found := _EVALUATION.search(line):
            facts.eval_loss = float(found[1])
        elif "***** Running training *****" in line:
            facts.starts, facts.finished, self._previous = facts.starts + 1, False, None
            self._describe()
        elif "Training completed" in line or "***** train metrics *****" in line:
            facts.finished = True
        elif found := _ARGUMENT.search(line):
            self._arguments[found[1]] = found[2].strip()
            self.recognised |= found[1] == "sharding_parallel_degree"
        elif (found := _COUNT.search(line)) and (count := int(found[2].replace(",", "") or 0)):
            if "trainable" not in found[1]:
                facts.workload["global_batch" if "batch" in found[1] else "steps"] = count
            elif "per device" not in line or self._holds_whole_model():
                facts.parameters = count
        return ()

    def _holds_whole_model(self) -> bool:
        devices, given = self.facts.workload.get("devices"), self._arguments.get
        replicas = given("data_parallel_degree") == str(devices)
        return devices == 1 or (replicas and given("use_expert_parallel") != "True")

    def _step(self, loss: str, rest: str) -> LogStep | None:
        try:
            pairs = (cell.split(": ") for cell in rest.split(", ")[:-1])
            fields = {name: float(text) for name, text in pairs if re.fullmatch(NUMBER, text)}
            step = LogStep(int(fields["global_step"]), float(loss), lr=fields.get("learning_rate"))
            gap = (
                step.step - self._previous
                if self._previous
                else min(step.step, self.facts.interval or 0)
            )
            if "interval_runtime" in fields:
                self._time(step, fields, gap)
            elif step.loss == 0:  # Nothing was trained since the line before.
                step = LogStep(step.step, skipped=True, skipped_within=max(0, gap - 1))
        except (KeyError, ValueError, OverflowError, ZeroDivisionError):
            return None
        self._previous, step.grad_norm = (
            step.step,
            None if step.skipped else fields.get("global_norm"),
        )
        if math.isfinite(peak := fields.get("max_memory_allocated", math.nan)):
            self.facts.saw_memory(peak * 2**30, fields.get("max_memory_reserved", 0) * 2**30)
        return step

    def _time(self, step: LogStep, fields: dict[str, float], gap: int) -> None:
        """The rates count only trained steps, so they tell how many were skipped."""
        seconds, keys = fields["interval_runtime"], self.facts.workload
        step.span = max(1, round(fields["interval_steps_per_second"] * seconds))
        step.seconds, samples = seconds / step.span, fields["interval_samples_per_second"]
        step.samples = round(samples / fields["interval_steps_per_second"]) or None
        step.samples = keys.setdefault("global_batch", step.samples)
        if "skip" in keys:
            step.skipped_within = max(0, gap - step.span)
        step.tokens_per_second_per_device = rate = fields.get(
            "interval_tokens_per_second_per_device"
        )
        if rate and (devices := keys.get("devices")):
            keys.setdefault("seq_len", round(rate * devices / samples))

    def _describe(self) -> None:
        def count(name: str) -> int | None:
            text = self._arguments.get(name, "")
            return int(text) if text.isdecimal() and int(text) else None

        keys: dict[str, Any] = {"devices": count("world_size")}
        keys |= {
            "seq_len": count("max_seq_length"),
            "micro_batch": count("per_device_train_batch_size"),
        }
        if devices := count("world_size"):
            axes = {axis: count(name) or 1 for axis, name in _AXES.items()}
            keys |= axes | {"dp": devices // math.prod(axes.values())}
            lower = [name for name in ("bf16", "fp16") if self._arguments.get(name) == "True"]
            keys["precision"] = lower[0] if lower else "fp32"
        if self._arguments.get("device") == "cpu":
            keys["device"] = "cpu"
        if name := self._arguments.get("model_name_or_path"):
            keys["model"] = {"name": name}
        if re.fullmatch(
            r"\[(\[\d+, \d+\](, (?=\[)|(?=\])))+\]",
            skip := self._arguments.get("skip_data_intervals", ""),
        ):
            keys["skip"] = json.loads(skip)
        self.facts.workload = {key: value for key, value in keys.items() if value is not None}
        self.facts.interval = count("logging_steps")
