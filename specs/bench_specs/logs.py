"""Reading another trainer's log.

A reader reports what the text says. The core strips colours, drops lines that several ranks
printed, finds restarts, crashes and the log interval, and computes every figure.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from bench_specs.device import Memory

NUMBER = r"(?:[-+]?(?:\d{1,30}(?:\.\d{0,30})?(?:[eE][-+]?\d{1,4})?|nan|NaN|inf|Inf|Infinity))"
"""A pattern for what `float` reads. Match what follows it too, or a cut line will be misread."""


@dataclass(slots=True)
class LogStep:
    """One logged line. Leave out what it does not say."""

    step: int
    """The last step that it covers, counted from 1."""
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    seconds: float | None = None
    """For one step."""
    tokens: int | None = None
    """In one step, over all devices."""
    samples: int | None = None
    """The global batch."""
    span: int | None = None
    """The trained steps that it averages. Default: from the log interval."""
    tokens_per_second_per_device: float | None = None
    """Only for a log that gives no time."""
    skipped: bool = False
    """This step's data was skipped."""
    skipped_within: int = 0
    """Skipped steps since the line before that have no LogStep of their own."""
    overflows: int = 0
    eval_loss: float | None = None


@dataclass
class LogFacts:
    """What the log has said so far of its run. The user's flags win over these."""

    framework: str
    version: str | None = None
    workload: dict[str, Any] = field(default_factory=dict)
    """Under bench's keys (`steps`, `seq_len`, `global_batch`, `dp`, `precision`, `model`...), and
    `devices` for their number. A `model` has ModelSpec's fields, or only a `name`."""
    device_name: str | None = None
    parameters: int | None = None
    memory: Memory | None = None
    interval: int | None = None
    """Steps between lines."""
    starts: int = 0
    """Raise it whenever the log shows a process starting."""
    finished: bool = False
    """The trainer said that training is done."""
    error: str | None = None
    """Why the run failed, where the format has a field for that."""
    total_seconds: float | None = None
    eval_loss: float | None = None
    """Set it on an evaluation's own line. The core moves it to the step before."""
    warnings: list[str] = field(default_factory=list)

    def saw_memory(
        self, peak_bytes: float, reserved_bytes: float | None = None, source: str = "log"
    ) -> None:
        """Name another `source` if the peak is not the allocated one: only like ones compare."""
        if peak_bytes > (self.memory.peak_bytes if self.memory else 0):
            reserved = round(reserved_bytes) if reserved_bytes else None
            self.memory = Memory(
                peak_bytes=round(peak_bytes), reserved_bytes=reserved, source=source
            )


class LogReader:
    """Made for one log. The first reader to return a step has recognised the format."""

    name: ClassVar[str]
    """What `--format` takes."""
    framework: ClassVar[str]
    example: ClassVar[str] = ""
    """A few lines of the format, with two steps or more, for `bench plugins check`."""
    logs_next_rate: ClassVar[bool] = False
    """Whether a line shows the learning rate of the step after its own."""

    def __init__(self) -> None:
        self.facts = LogFacts(self.framework)
        self.recognised = False
        """Set it if the log is of this format, though it may hold no step."""

    def read_line(self, line: str) -> Sequence[LogStep]:
        """The steps that this line completes. It may have any prefix, or be cut or glued."""
        return ()

    def read_document(self, document: dict[str, Any], path: Path | None) -> Sequence[LogStep]:
        """For a file that is one JSON object, in place of `read_line`."""
        return ()

    def finish(self) -> Sequence[LogStep]:
        """The steps that were held back until the end."""
        return ()
