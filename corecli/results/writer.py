"""Writing a result folder."""

import contextlib
import fcntl
import json
import secrets
from datetime import datetime
from pathlib import Path

from bench_specs import InputError, Result, Step
from corecli.files import write_atomically
from corecli.results.store import LOCK_FILE, RESULT_FILE, STEPS_FILE, WORKLOAD_FILE


def new_run_id(created: datetime, framework: str) -> str:
    return f"{created:%Y%m%d-%H%M%S}-{framework}-{secrets.token_hex(3)}"


class ResultWriter:
    """Owns a new result folder until `close`."""

    def __init__(self, results: Path, result: Result) -> None:
        self.result = result
        self.path = results.absolute() / result.run_id
        try:
            self.path.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"cannot store results in {results}: {error.strerror}.") from None
        self._lock = (self.path / LOCK_FILE).open("wb")
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._steps = (self.path / STEPS_FILE).open("ab", buffering=0)
        write_atomically(self.path / WORKLOAD_FILE, json.dumps(result.workload, indent=2) + "\n")
        self.save()

    def add(self, step: Step) -> None:
        self._steps.write(step.to_json().encode() + b"\n")

    def save(self) -> None:
        write_atomically(self.path / RESULT_FILE, self.result.to_json(indent=2) + "\n")

    def close(self) -> None:
        self.save()
        self._steps.close()
        (self.path / LOCK_FILE).unlink(missing_ok=True)
        self._lock.close()
