"""Progress on stderr: a bar on a terminal, and a plain line for each step elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from bench_specs import Step
from corecli.output import printable, stderr


@contextmanager
def progress(label: str, first_step: int, steps: int | None) -> Iterator[Callable[[Step], None]]:
    """Yields the function to call with each step."""
    if not stderr.is_terminal:
        _line(f"{label}: starting")
        total = f"/{steps}" if steps else ""
        yield lambda step: _line(f"{label}: step {step.step}{total} {_figures(step)}")
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        MofNCompleteColumn(),
        TextColumn("{task.fields[figures]}", markup=False),
        TimeRemainingColumn(compact=True),
    )
    # Few refreshes: on a CPU, drawing takes its time from the ranks.
    with Progress(*columns, console=stderr, refresh_per_second=4) as bar:
        task = bar.add_task(label, total=steps, completed=first_step - 1, figures="starting")
        yield lambda step: bar.update(task, completed=step.step, figures=_figures(step, short=True))


def _line(text: str) -> None:
    with suppress(BrokenPipeError):  # A closed pipe must not cost the run.
        print(printable(text), file=sys.stderr, flush=True)


def _figures(step: Step, short: bool = False) -> str:
    speed = step.tokens / step.seconds if step.tokens and step.seconds else None
    figures = (
        ("skipped ({})", step.skip_reason),
        ("loss {:.4f}", step.loss),
        ("grad norm {:.4g}", None if short else step.grad_norm),
        ("{:,.0f} tokens/s", speed),
        ("{:,.0f} per device", step.tokens_per_second_per_device),
        ("(warm-up)", None if short else step.warmup),
        ("eval loss {:.4f}", None if short else step.eval_loss),
    )
    return "  ".join(text.format(value) for text, value in figures if value is not None)
