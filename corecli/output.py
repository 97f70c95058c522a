"""What the commands print. Text from users and logs is never read as markup."""

import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench_specs.base import Document

_PIPE_WIDTH = 200
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Console(Console):
    def render_str(self, text: str, **how: Any) -> Text:
        return super().render_str(printable(text), **how)


def printable(text: str) -> str:
    """With control characters spelt out, so that text from a log cannot drive the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _console(error: bool) -> Console:
    console = _Console(stderr=error, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = max(console.width, _PIPE_WIDTH)
    return console


stdout = _console(error=False)
stderr = _console(error=True)


def print_json(value: Any) -> None:
    """One line of strict JSON on stdout."""
    sys.stdout.write(json.dumps(strict_json(value), allow_nan=False) + "\n")
    sys.stdout.flush()


def strict_json(value: Any) -> Any:
    if isinstance(value, Document):
        return strict_json(value.to_dict())
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def warn(text: str) -> None:
    stderr.print(f"warning: {text}", style="yellow")


def table(*headers: str) -> Table:
    """A table in the house style. A header that starts with `>` is aligned right."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        right = header.startswith(">")
        made.add_column(header.lstrip(">"), justify="right" if right else "left", overflow="fold")
    return made


def print_plain_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Like `table`, for a list too long for its layout: a line a row, however wide."""
    lines = [[header.lstrip(">") for header in headers], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = ["<>"[header.startswith(">")] for header in headers]
    form = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    print(printable("\n".join(form.format(*line).rstrip() for line in lines)))


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{count / size:,.{2 if unit == 'GiB' else 0}f} {unit}"
    return f"{count:.0f} B"
