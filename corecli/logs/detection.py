"""Choosing the reader: all read along, until one finds a step."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench_specs import InputError, LogReader, LogStep
from corecli.errors import suggestion
from corecli.plugins.install import first_party
from corecli.plugins.manager import get_plugins


class Detector:
    def __init__(self, name: str | None) -> None:
        self._kinds = get_plugins().log_readers()
        if name is not None and name not in self._kinds:
            raise InputError(f"no installed plugin reads {name!r}{suggestion(name, self._kinds)}")
        self._named = name
        self._readers = [kind() for each, kind in self._kinds.items() if name in (None, each)]
        self.reader: LogReader | None = None

    def read_line(self, line: str) -> Sequence[LogStep]:
        if self.reader:
            return self.reader.read_line(line)
        return self._first([reader.read_line(line) for reader in self._readers])

    def read_document(self, document: dict[str, Any], path: Path | None) -> Sequence[LogStep]:
        try:
            return self._first([reader.read_document(document, path) for reader in self._readers])
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"it is damaged: {type(error).__name__}: {error}") from None

    def finish(self) -> Sequence[LogStep]:
        if self.reader:
            return self.reader.finish()
        return self._first([reader.finish() for reader in self._readers])

    def no_steps(self) -> str:
        """Why there is nothing to store."""
        if known := next((reader for reader in self._readers if reader.recognised), None):
            why = "".join(f" {text}" for text in known.facts.warnings[:1])
            return f"its format is {known.name}, but it holds no training step.{why}"
        if self._named:
            return f"it holds no step in the format {self._named}."
        installed = {plugin.name for plugin in get_plugins().installed}
        more = "; `bench plugins list` has more" * bool(first_party().keys() - installed)
        known_formats = ", ".join(sorted(self._kinds))
        return f"unknown format, or no training step in it. bench reads {known_formats}{more}."

    def _first(self, answers: list[Sequence[LogStep]]) -> Sequence[LogStep]:
        for reader, steps in zip(self._readers, answers, strict=True):
            if steps:
                self.reader = reader
                return steps
        return ()
