"""Cambricon cards' memory, utilisation and power, from the table that `cnmon` prints."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from statistics import fmean

from bench_specs import Collector, UnsupportedError

PERIOD = 1.0
"""The fewest seconds between readings, as each starts a process."""
_PATIENCE = 10.0

# Two lines a card, of three cells each:
#   | Card  VF  Name  Firmware | (varies)     | Util  (varies) |
#   | Fan  Temp  Pwr:Usage/Cap | Memory-Usage | (varies)       |
_CARD = re.compile(
    r"^\| *(?P<card>\d+) +/ +(?P<name>\S+)[^|\n]*\|[^|\n]*\|(?P<util>[^|\n]*)\| *\n"
    r"\|(?P<power>[^|\n]*)\|(?P<memory>[^|\n]*)\|",
    re.MULTILINE,
)
# Series: its cell, the number in that cell, the scale to its unit, and how cards are joined.
_SERIES: dict[str, tuple[str, str, int, Callable[[list[float]], float]]] = {
    "memory_used_bytes": ("memory", r"^ *(\d+) MiB/", 2**20, max),
    "utilization_percent": ("util", r"^ *(\d+)%", 1, fmean),
    "power_watts": ("power", r" (\d+(?:\.\d+)?) W/", 1, sum),
}
# Two chips share a board and each shows the board's power; the table does not say which two.
_SHARED_BOARDS = ("MLU370-X8",)


class CnmonCollector(Collector):
    name = "cnmon"

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._due = 0.0

    def sample(self) -> dict[str, float]:
        if time.monotonic() < self._due:
            return {}
        self._due = time.monotonic() + PERIOD
        try:
            done = subprocess.run(
                ["cnmon"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_PATIENCE,
                check=False,
            )
        except FileNotFoundError:
            raise UnsupportedError("cnmon is not on the PATH.") from None
        if done.returncode:
            cause = (done.stderr + done.stdout).strip().partition("\n")[0]
            raise UnsupportedError(f"cnmon exited with code {done.returncode}: {cause}")
        return read_table(done.stdout, self._ranks, os.environ.get("MLU_VISIBLE_DEVICES"))


def read_table(text: str, ranks: int, visible: str | None) -> dict[str, float]:
    """The figures of the first `ranks` visible cards. A series needs a reading from each."""
    cards = {match["card"]: match for match in _CARD.finditer(text)}
    if not cards:
        raise UnsupportedError("cnmon printed no table of cards that bench can read.")
    if visible is not None and list(cards) != list(map(str, range(len(cards)))):
        raise UnsupportedError(
            f"cnmon numbers its cards {', '.join(cards)}, so MLU_VISIBLE_DEVICES is ambiguous."
        )
    numbers = list(cards) if visible is None else [entry.strip() for entry in visible.split(",")]
    chosen = [cards[number] for number in dict.fromkeys(numbers[:ranks]) if number in cards]
    if len(chosen) < ranks:
        raise UnsupportedError(f"cnmon shows {len(chosen)} of the run's {ranks} cards.")
    values = {}
    for name, (cell, pattern, scale, join) in _SERIES.items():
        readings = [found for card in chosen if (found := re.search(pattern, card[cell]))]
        if len(readings) == ranks:
            values[name] = join([float(reading[1]) * scale for reading in readings])
    if any(card["name"] in _SHARED_BOARDS for card in chosen):
        values.pop("power_watts", None)
    return values
