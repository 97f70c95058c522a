"""The documents and samples that text and JSON Lines files hold, before tokenising."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench_specs.errors import InputError
from corecli.data.text_files import SURROGATE, Advance, read_text


class Text(NamedTuple):
    """A document of the stream."""

    place: str
    chunks: Iterable[str]


class Pair(NamedTuple):
    """A sample whose completion alone bears loss."""

    place: str
    prompt: str
    completion: str


class Ids(NamedTuple):
    """A sample as tokens, with labels aligned to them."""

    place: str
    ids: list[int]
    labels: list[int]


Document = Text | Pair | Ids

_KEYS = {Text: "text", Pair: "prompt and completion", Ids: "input_ids"}


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def read_documents(files: Sequence[Path], advance: Advance = lambda _: None) -> Iterator[Document]:
    """Every file's documents, which must be of one kind."""
    first = None
    for file in files:
        for document in _documents(file, advance):
            first = first or document
            if type(document) is not type(first):
                raise InputError(
                    f"{document.place} holds {_KEYS[type(document)]}, but {first.place} holds "
                    f"{_KEYS[type(first)]}; keep to one kind."
                )
            yield document


def _documents(file: Path, advance: Advance) -> Iterator[Document]:
    if not is_json_lines(file):
        yield Text(str(file), read_text(file, advance))
        return
    for number, line in enumerate(read_text(file, advance, by_line=True), 1):
        # Files that were joined with `cat` keep their byte-order marks.
        if line := line.lstrip("\ufeff").rstrip():
            yield _parse(line, f"{file}: line {number}")


def _parse(line: str, place: str) -> Document:
    if line.lstrip().startswith("["):
        raise InputError(
            f"{place} starts a JSON array; write one object a line, as `jq -c '.[]'` does."
        )
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        fault = str(error)
        if isinstance(error, json.JSONDecodeError):
            near = line[max(error.pos - 10, 0) : error.pos + 20]
            fault = f"{error.msg.removesuffix(' at')} at column {error.colno}, near {near!r}"
        raise InputError(f"{place} is not JSON ({fault}); write one whole object a line.") from None
    if not isinstance(fields, dict):
        raise InputError(f"{place} is not a JSON object; write one object a line.")
    if fields.get("input_ids") is not None:
        return _ids(fields, place)
    if fields.get("prompt") is not None and fields.get("completion") is not None:
        return Pair(place, _string(fields, "prompt", place), _string(fields, "completion", place))
    if "text" in fields:
        return Text(place, [_string(fields, "text", place)])
    found = [key for key, value in fields.items() if value is not None]
    raise InputError(f"{place} needs text, or prompt and completion, or input_ids; it has {found}.")


def _ids(fields: dict[str, Any], place: str) -> Ids:
    ids = _integers(fields, "input_ids", place, [])
    labels = _integers(fields, "labels", place, ids)
    mask = _integers(fields, "attention_mask", place, [1] * len(ids))
    for key, values in (("labels", labels), ("attention_mask", mask)):
        if len(values) != len(ids):
            raise InputError(
                f"{place} has {len(ids)} input_ids and {len(values)} {key}; they must be aligned."
            )
    real = mask.count(1)
    if mask != [1] * real + [0] * (len(ids) - real):
        raise InputError(f"{place}: attention_mask must be ones, then zeros; pad on the right.")
    return Ids(place, ids[:real], labels[:real])


def _integers(fields: dict[str, Any], key: str, place: str, default: list[int]) -> list[int]:
    values = fields.get(key)
    if values is None:
        return default
    rule = f"{place}: {key} must be a list of integers"
    if not isinstance(values, list):
        raise InputError(f"{rule}, not {json.dumps(values)[:40]}.")
    if set(map(type, values)) - {int}:
        other = next(value for value in values if type(value) is not int)
        raise InputError(f"{rule}, and holds {json.dumps(other)[:40]}.")
    return values


def _string(fields: dict[str, Any], key: str, place: str) -> str:
    value = fields[key]
    if not isinstance(value, str):
        raise InputError(f"{place}: {key} must be a string, not {json.dumps(value)[:40]}.")
    if not value.isascii() and (found := SURROGATE.search(value)):
        raise InputError(f"{place}: {key} holds {found[0]!a}, half of a surrogate pair.")
    return value
