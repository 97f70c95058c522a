"""Reads torchtitan's logs."""

import math
import re
from collections.abc import Sequence

from bench_specs import LogReader, LogStep
from bench_specs.logs import NUMBER

_STEP = re.compile(
    rf"\bstep: *(\d{{1,12}}) +loss: *({NUMBER}) +(?:grad_norm: *({NUMBER}) +)?"
    r"memory: *(\d{1,9}\.\d{1,9})GiB\([\d.]{1,9}%\) +[tw]ps: *(\d[\d,]{0,20})(?: +tflops:| +mfu:)"
)
_VALIDATION = re.compile(rf"validate step: *\d+ +loss: *({NUMBER}) ")
_MESH = re.compile(r"device mesh with (?:parallelism: (.{1,300})|(\[.{1,200}\]), \[(.{1,80})\])")
_SIZES = re.compile(
    r"local batch size (\d{1,9}), global batch size (\d{1,9}), .{0,60}?"
    r"sequence length (\d{1,9}), total steps (\d{1,12})"
)
_MODEL = re.compile(r"Model (.{1,80}?) size: (\d[\d,]{0,20}) total parameters")
_DEVICE = re.compile(r"capacity: (.{1,80}?)(?: \(\d+\))? with [\d.]+GiB memory")


class TorchtitanLog(LogReader):
    name = framework = "torchtitan"
    example = "".join(
        f"INFO - step: {step}  loss: {loss}  memory: 1.50GiB(9.00%)  tps: 4,096  mfu: 9.00%\n"
        for step, loss in enumerate((5.25, 5.125, 5.0625), 1)
    )

    _stepped = False

    def read_line(self, line: str) -> Sequence[LogStep]:
        facts = self.facts
        if "ps: " in line and (steps := _STEP.findall(line)):
            facts.finished, self._stepped = False, True
            return [self._step(*fields) for fields in steps]
        if found := _VALIDATION.search(line):
            facts.eval_loss = float(found[1])
        elif "Training starts at step" in line:
            facts.starts, self.recognised = facts.starts + 1, True
        elif "- Training completed" in line:
            facts.finished = True
        elif found := _MESH.search(line):
            if self._stepped:  # The first line of another start's header.
                facts.workload, facts.parameters, facts.device_name = {}, None, None
                facts.starts, self._stepped = facts.starts + 1, False
            self._mesh(found)
        elif found := _SIZES.search(line):
            keys = ("micro_batch", "global_batch", "seq_len", "steps")
            facts.workload.update(zip(keys, map(int, found.groups()), strict=True))
        elif found := _MODEL.search(line):
            facts.workload["model"] = {"name": found[1]}
            facts.parameters = int(found[2].replace(",", ""))
        elif found := _DEVICE.search(line):
            facts.device_name = found[1]
        return ()

    def _step(self, step: str, loss: str, norm: str, memory: str, rate: str) -> LogStep:
        """Its memory is the reserved peak. Its rate is per device, with tp and pp divided out."""
        self.facts.saw_memory(float(memory) * 2**30, float(memory) * 2**30, "log, reserved")
        return LogStep(
            int(step),
            # A pipeline's other stages print a loss of -1, divided by the number of replicas.
            loss=None if float(loss) < 0 else float(loss),
            grad_norm=float(norm) if norm else None,
            tokens_per_second_per_device=float(rate.replace(",", "")),
        )

    def _mesh(self, found: re.Match[str]) -> None:
        if found[1]:
            axes = re.findall(r"(\w+)=(\d{1,9})", found[1])
        else:
            names, sizes = re.findall(r"\w+", found[2]), re.findall(r"\d{1,9}", found[3])
            axes = list(zip(names, sizes, strict=False))
        keys = {
            axis: math.prod(int(size) for name, size in axes if name.startswith(axis)) or 1
            for axis in ("dp", "cp", "tp", "pp")
        }
        self.facts.workload |= keys | {"devices": math.prod(keys.values())}
