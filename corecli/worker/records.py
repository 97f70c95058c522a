"""Record files: each rank appends JSON lines to its own, and the `bench` process follows them.

A line's `kind` is `built`, then `step` for each step, and last `done` or `error`.
"""

import json
from pathlib import Path
from typing import Any


def _path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.jsonl"


class RecordWriter:
    def __init__(self, folder: Path, rank: int) -> None:
        self._file = _path(folder, rank).open("ab", buffering=0)

    def write(self, kind: str, **fields: Any) -> None:
        self._file.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")


class RecordReader:
    def __init__(self, folder: Path, rank: int) -> None:
        self._path = _path(folder, rank)
        self._path.touch()
        self._offset = 0

    def new(self) -> list[dict[str, Any]]:
        """The whole lines written since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return [json.loads(line) for line in whole.splitlines()]
