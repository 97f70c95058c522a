"""Progress on stderr: a bar on a terminal, and a plain line for each step elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from bench_specs import Step
from corecli.output import stderr


@contextmanager
def progress(label: str, first_step: int, steps: int) -> Iterator[Callable[[Step], None]]:
    """Yields the function to call with each step."""
    if not stderr.is_terminal:
        _line(f"{label}: starting")
        yield lambda step: _line(f"{label}: step {step.step}/{steps} {_figures(step)}")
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
        print(text, file=sys.stderr, flush=True)


def _figures(step: Step, short: bool = False) -> str:
    if step.skipped:
        parts = [f"skipped ({step.skip_reason})"]
    else:
        speed = (step.tokens or 0) / (step.seconds or 1)
        per_device = f"{step.tokens_per_second_per_device:,.0f} per device"
        parts = [f"loss {step.loss:.4f}", f"{speed:,.0f} tokens/s", per_device]
        if not short:
            parts.insert(1, f"grad norm {step.grad_norm:.4g}")
            parts += ["(warm-up)"] * bool(step.warmup)
    if step.eval_loss is not None and not short:
        parts.append(f"eval loss {step.eval_loss:.4f}")
    return "  ".join(parts)
