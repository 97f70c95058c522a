"""Runs collectors beside the ranks, and reduces what they wrote to the measured steps."""

import json
import math
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from bench_specs.collector import Collector
from bench_specs.result import MetricSummary
from corecli.analysis.curve import Curve, Steps

SHORTEST_PERIOD = 0.2
LONGEST_PERIOD = 5.0
PATIENCE = 2.0
"""Seconds that `stop` waits for the collectors."""


def metrics_file(folder: Path, node: int = 0) -> Path:
    """A file a node, as appends from several machines would overwrite each other."""
    return folder / (f"metrics.node{node}.jsonl" if node else "metrics.jsonl")


def metrics_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("metrics*.jsonl"))


class Sampler:
    """One start of the ranks. A thread for each collector, so that one that hangs stalls no other.

    Lines are appended to `path`: `{"time": Unix seconds, "<collector>.<series>": value, ...}`.
    """

    def __init__(self, collectors: Iterable[Collector], path: Path, prefix: str = "") -> None:
        self._prefix = prefix
        self.warnings: list[str] = []
        self._collectors = list(collectors)
        self._path = path
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._writing = threading.Lock()

    def start(self, pids: Callable[[], Sequence[int]]) -> None:
        """`pids` may wait until the ranks have started."""
        for collector in self._collectors:
            name = getattr(collector, "name", type(collector).__name__)
            thread = threading.Thread(
                target=self._collect, args=(collector, name, pids), name=name, daemon=True
            )
            self._threads.append(thread)
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        deadline = time.monotonic() + PATIENCE
        while self._threads:
            thread = self._threads.pop()
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self.warnings.append(
                    f"The {thread.name} collector stopped answering, so its figures end early."
                )

    def _collect(self, collector: Collector, name: str, pids: Callable[[], Sequence[int]]) -> None:
        try:
            collector.start(list(pids()))
            try:
                self._poll(collector, self._prefix + name)
            finally:
                collector.stop()
        except (Exception, SystemExit) as error:
            cause = str(error) or type(error).__name__
            self.warnings.append(f"The {name} collector was dropped: {cause}")

    def _poll(self, collector: Collector, name: str) -> None:
        began, period = time.monotonic(), SHORTEST_PERIOD
        while not self._stopping.wait(period):
            values = {f"{name}.{key}": float(value) for key, value in collector.sample().items()}
            values = {key: value for key, value in values.items() if math.isfinite(value)}
            if values and not self._stopping.is_set():
                with self._writing, self._path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps({"time": time.time()} | values) + "\n")
            # A short run needs close samples. They take time from ranks on a CPU, and a long run
            # would fill the disk with them.
            age = time.monotonic() - began
            period = min(max(SHORTEST_PERIOD, min(age / 15, 1.0), age / 300), LONGEST_PERIOD)


def summarize_metrics(path: Path, steps: Steps) -> dict[str, MetricSummary]:
    """Each series over the measured steps and their gaps. One with no sample there is absent."""
    windows = _joined(Curve.of(steps).wall_spans())
    ends = [end for _, end in windows]
    last_seen: dict[str, float] = {}
    series: dict[str, list[tuple[float, float]]] = {}
    for now, values in read_metrics(path):
        index = bisect_left(ends, now)
        start = windows[index][0] if index < len(windows) else math.inf
        for name, value in values.items():
            # The period grows, so a sample weighs as much as the time since the one before.
            if (weight := now - max(start, last_seen.get(name, start))) > 0:
                series.setdefault(name, []).append((value, weight))
            last_seen[name] = now
    return {
        name: MetricSummary(
            mean=sum(value * weight for value, weight in samples) / sum(w for _, w in samples),
            max=max(value for value, _ in samples),
            samples=len(samples),
        )
        for name, samples in sorted(series.items())
    }


def _joined(spans: Iterable[Sequence[float]]) -> list[tuple[float, float]]:
    windows: list[tuple[float, float]] = []
    for start, end in (map(float, span) for span in spans):
        if windows and start <= windows[-1][1]:
            start = windows.pop()[0]
        windows.append((start, end))
    return windows


def read_metrics(path: Path) -> Iterator[tuple[float, dict[str, float]]]:
    if not path.exists():
        return
    with path.open(encoding="utf-8") as file:
        for line in file:
            try:
                values = json.loads(line)
            except ValueError:  # cut off by a kill or a full disk
                continue
            yield values.pop("time"), values
