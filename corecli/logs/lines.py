"""A log's bytes as clean lines, however it was saved."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from bench_specs import InputError

_LONGEST_LINE = 2**20
_LARGEST_DOCUMENT = 2**28
_COLOUR = re.compile(r"\[\d{1,2}(?:;\d{1,3}){0,4}m")
# Colours and cursor moves; also as text, with the escape spelt out or lost in a paste.
_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]|(?:\^\[|\\x1b|\\033)?" + _COLOUR.pattern)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_text(raw: IO[bytes]) -> io.TextIOWrapper:
    """A carriage return ends a line too, which parts a progress bar's updates."""
    stream = cast("io.BufferedReader", raw)
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = cast("io.BufferedReader", gzip.GzipFile(fileobj=raw))
    try:
        start = stream.peek(64)[:64]
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"it cannot be unpacked: {error}.") from None
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and len(start) > 3 and start.count(0) * 3 > len(start):
        encoding = "utf-16-le" if start[0] else "utf-16-be" if start[1] else encoding
    return io.TextIOWrapper(stream, encoding, errors="replace")


def clean(line: str) -> str:
    if "\x1b" in line or _COLOUR.search(line):  # Far quicker than the substitution.
        line = _ESCAPE.sub("", line)
    return line if line.isascii() else line.replace("\xa0", " ")


def clean_lines(text: IO[str], warn: Callable[[str], None]) -> Iterator[str]:
    try:
        while line := text.readline(_LONGEST_LINE):
            yield clean(line)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        warn("The compressed file is cut off or damaged; what came before that was read.")


def as_document(lines: Iterator[str]) -> tuple[dict[str, Any] | None, list[str]]:
    """The file as one JSON object if it is that, else the lines that were taken to find out."""
    taken, size = [], 0
    for line in lines:
        taken.append(line)
        size += len(line)
        start = "".join(taken).lstrip() if len(taken) < 5 else None
        if size > _LARGEST_DOCUMENT or (start and not re.match(r'\{\s*("|$)', start)):
            return None, taken
    try:
        document = json.loads("".join(taken))
    except (ValueError, RecursionError):
        return None, taken
    return (document, []) if isinstance(document, dict) else (None, taken)
