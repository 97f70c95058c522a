"""Conformance checks for a plugin. They drive the `bench` command, from outside.

`bench plugins check NAME` runs them. In a plugin's own tests, one line does:

    test_conformance = conformance("NAME")
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench_specs.testing.command import Bench, Check, CheckFailed, CheckSkipped
from bench_specs.testing.suite import checks_for

__all__ = ["Bench", "Check", "CheckFailed", "CheckSkipped", "checks_for", "conformance"]


def conformance(plugin: str, flags: Sequence[str] = ()) -> Callable[..., None]:
    """A pytest test with a case for each check. `flags` are added to every `bench run`."""
    import pytest

    checks = checks_for(plugin, flags)

    def test(check: Check, tmp_path: Path) -> None:
        try:
            check.run(Bench(tmp_path))
        except CheckSkipped as reason:
            pytest.skip(str(reason))

    marked: Any = pytest.mark.parametrize("check", checks, ids=[check.name for check in checks])
    return marked(test)  # type: ignore[no-any-return]
