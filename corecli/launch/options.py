"""Option types that launchers share."""

import shlex
from typing import Annotated, Any

from pydantic import BeforeValidator


def _words(given: Any) -> Any:
    return shlex.split(given) if isinstance(given, str) else given


def _items(given: Any) -> Any:
    return [item.strip() for item in given.split(",")] if isinstance(given, str) else given


Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
"""A list, or a text that is split as a shell would split it. Nothing in it is expanded."""
Items = Annotated[tuple[str, ...], BeforeValidator(_items)]
"""A list, or a text with commas."""
