"""Following the ranks' record files, and joining each step's records into one Step."""

from collections import Counter, deque
from pathlib import Path
from typing import Any

from bench_specs import BenchError, Built, Memory, Step
from bench_specs.result import Environment, RankRecord
from corecli.worker.records import RecordReader

_AGREED = ("step", "skipped", "batch_digest", "lr")
_SHARED_TO = 1e-6


class Merger:
    """One start of the ranks."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self.ranks: dict[int, RankRecord] = {}
        self.environment: Environment | None = None
        self.errors: dict[int, tuple[float, str]] = {}
        self.done: set[int] = set()
        self.warnings: list[str] = []
        self.phases: list[Counter[str]] = [Counter() for _ in range(ranks)]
        """Each rank's total seconds in each phase of the measured steps."""
        self._readers = [RecordReader(folder, rank) for rank in range(ranks)]
        self._pending: list[deque[dict[str, Any]]] = [deque() for _ in range(ranks)]

    def read(self) -> None:
        for rank, reader in enumerate(self._readers):
            for record in reader.new():
                self._take(rank, record)

    def next_step(self) -> Step | None:
        """The next step that every rank has finished, if there is one."""
        if not all(self._pending):
            return None
        records = [pending.popleft() for pending in self._pending]
        _check_agreement(records)
        phases = [record.pop("phases", {}) for record in records]
        step = Step.model_validate(records[0])
        if step.seconds is not None:
            step.seconds = max(record["seconds"] for record in records)
            step.time = max(record["time"] for record in records)
            step.tokens_per_second_per_device = (step.tokens or 0) / step.seconds / len(records)
        if step.measured:
            for total, own in zip(self.phases, phases, strict=True):
                total.update(own)
        return step

    def _take(self, rank: int, record: dict[str, Any]) -> None:
        kind = record.pop("kind")
        if kind == "step":
            self._pending[rank].append(record)
        elif kind == "built":
            built = Built.model_validate(record["built"])
            self.ranks[rank] = RankRecord(rank=rank, **built.to_dict())
            if record["environment"]:
                self.environment = Environment.model_validate(record["environment"])
        elif kind == "done":
            memory = record["memory"]
            self.ranks[rank].memory = Memory.model_validate(memory) if memory else None
            self.ranks[rank].metrics = record.get("metrics") or None
            self.warnings += filter(None, [record.get("warning")])
            self.done.add(rank)
        else:
            self.errors[rank] = (record["time"], record["message"])


def _check_agreement(records: list[dict[str, Any]]) -> None:
    first = records[0]
    for rank, record in enumerate(records):
        keys = [key for key in _AGREED if record.get(key) != first.get(key)]
        # Written so that a NaN on both sides passes: that is for the divergence check to report.
        keys += [
            key
            for key in ("loss", "grad_norm")
            if not keys
            and abs(record.get(key, 0) - first.get(key, 0)) > _SHARED_TO * abs(first.get(key, 0))
        ]
        if keys:
            raise BenchError(
                f"ranks 0 and {rank} disagree on {keys[0]} at step {first['step']}: "
                f"{first.get(keys[0])} against {record.get(keys[0])}"
            )
