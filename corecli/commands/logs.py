"""`bench import` and `bench record`."""

from __future__ import annotations

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bench_specs import InputError
from corecli.commands.flags.common import DEFAULT_RESULTS, JsonFlag, ResultsFlag, flag_group
from corecli.commands.run import INTERRUPTED, RUN_FAILED
from corecli.util.output import print_json, stderr, stdout, warn

if TYPE_CHECKING:
    from corecli.logs.detection import LogFormat
    from corecli.results.store import StoredRun


def _fact(text: str, *names: str, **limits: Any) -> Any:
    panel = "What the log does not say (a flag wins over its header)"
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **limits)


Format = Annotated[
    str | None, typer.Option("--format", help="The log's format. Default: detected.")
]
Pattern = Annotated[
    str | None,
    typer.Option(
        "--pattern",
        metavar="REGEX",
        help="For any other trainer: a step's line, with groups named step, loss, seconds or "
        "milliseconds, tokens or tokens_per_second_per_device, grad_norm and lr.",
    ),
]
Tags = Annotated[list[str] | None, typer.Option("--tag", help="A label; repeatable.")]


@dataclass
class FactFlags:
    """What the user knows of a logged run."""

    model: Annotated[str | None, _fact("A preset, a config.json or a Hub id, for FLOPs.")]
    seq_len: Annotated[int | None, _fact("Positions in a sample.", min=1)]
    global_batch: Annotated[int | None, _fact("Samples in a step.", min=1)]
    devices: Annotated[int | None, _fact("How many devices trained.", min=1)]
    device_name: Annotated[str | None, _fact("Such as 'NVIDIA H100 80GB HBM3', for MFU.")]
    precision: Annotated[str | None, _fact("fp32, bf16, fp16, fp8 or fp4. Default for MFU: bf16.")]
    peak_tflops: Annotated[float | None, _fact("One device's dense peak, for MFU.")]
    warmup_steps: Annotated[
        int | None, _fact("Steps of each start that are not timed. Default: 3.", min=0)
    ]
    parameters: Annotated[int | None, _fact("The model's parameters, frozen ones included.", min=1)]
    trainable_parameters: Annotated[
        int | None, _fact("The parameters of adapters such as LoRA's, for FLOPs.", min=1)
    ]
    assignments: Annotated[
        list[str] | None,
        _fact("Such as model.layers=8 or tp=2; repeatable.", "--set", metavar="KEY=VALUE"),
    ]

    def checked(self) -> dict[str, Any]:
        from corecli.logs.user_facts import given_facts

        flags = asdict(self)
        assignments = flags.pop("assignments")
        return given_facts(flags, assignments or ())


@flag_group("facts", FactFlags)
def import_logs(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Files; - is stdin.")],
    facts: FactFlags,
    log_format: Format = None,
    pattern: Pattern = None,
    tags: Tags = None,
    results: ResultsFlag = DEFAULT_RESULTS,
    as_json: JsonFlag = False,
) -> None:
    """Read other trainers' logs into results."""
    from corecli.logs.importing import Import

    given = facts.checked()
    chosen = _chosen_format(log_format, pattern)
    unread = 0
    for path in logs:
        reading = Import(chosen, given, tags or (), results, lambda run: _print(run, as_json))
        try:
            if str(path) == "-":
                reading.read(sys.stdin.buffer, None)
                continue
            with _open(path) as file:
                reading.read(file, path)
        except InputError as error:
            stderr.print(f"error: {path}: {error}", style="red")
            unread += 1
    raise typer.Exit(InputError.exit_code if unread else 0)


@flag_group("facts", FactFlags)
def record(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The trainer.")],
    facts: FactFlags,
    log_format: Format = None,
    pattern: Pattern = None,
    tags: Tags = None,
    results: ResultsFlag = DEFAULT_RESULTS,
    as_json: JsonFlag = False,
) -> None:
    """Run anyone's trainer, with collectors, and read its log as it is written."""
    from corecli.run.record_command import Recorder
    from corecli.run.recording.progress import progress
    from corecli.run.supervision.interrupts import Interrupts

    given = facts.checked()
    chosen = _chosen_format(log_format, pattern)
    with Interrupts() as interrupts:  # Until the result is stored and shown.
        with progress(Path(command[0]).name, 1, None) as on_step:
            recorder = Recorder(chosen, given, on_step, interrupts)
            run = recorder.record(command, tags or (), results)
        if run.result.error:
            stderr.print(f"{run.result.status}: {run.result.error}", style="red")
        _print(run, as_json)
    raise typer.Exit({"ok": 0, "interrupted": INTERRUPTED}.get(run.result.status, RUN_FAILED))


def _chosen_format(name: str | None, pattern: str | None) -> LogFormat:
    from corecli.logs.named_fields import step_pattern

    if pattern is None:
        return name
    if name is not None:
        raise InputError("--format and --pattern each say how to read the log; give one of them.")
    return step_pattern(pattern)


def _open(path: Path) -> Any:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}.") from None


def _print(run: StoredRun, as_json: bool) -> None:
    from corecli.display.result import print_summary

    for warning in run.result.warnings:
        warn(warning)
    if as_json:
        print_json(run.document())
    else:
        print_summary(run, stdout)
