"""A request: the workload keys that the user gave, as a nested dict, not yet checked."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bench_specs import InputError, Workload
from bench_specs.workload import PER_FRAMEWORK_KEYS
from corecli.plugins.manager import first_party_frameworks, get_plugins
from corecli.workload.limits import check_structure
from corecli.workload.scalars import Scalar, parse_json, settled, takes_text

Request = dict[str, Any]

_WHOLE_MODEL = {"family", "vocab", "hidden", "layers", "heads", "max_positions"}


def describes_whole_model(model: Mapping[str, Any]) -> bool:
    """Whether these keys are a model of their own, rather than changes to a named one."""
    return model.keys() >= _WHOLE_MODEL


def merged(request: Request, changes: Mapping[Any, Any]) -> Request:
    """A copy of `request` with `changes`, whose keys may be dotted, nested or short forms."""
    result = copy.deepcopy(request)
    for key, value in changes.items():
        _set(result, _long_form(str(key).split(".")), value)
    return result


def overrides_of(keys: Iterable[str], request: Request) -> list[str]:
    """The request's keys that outrank one of these, as `plugins.fsdp.dp` does `dp`."""
    given = flattened(request)
    overrides = (
        f"plugins.{framework}.{key}"
        for key in keys
        if key in PER_FRAMEWORK_KEYS
        for framework in get_plugins().frameworks
    )
    return [key for key in overrides if given.get(key) is not None]


def merged_over_overrides(request: Request, changes: Mapping[str, Any]) -> Request:
    """Like `merged`, but a change to `dp` also replaces the request's `fsdp.dp`."""
    return merged(request, {**dict.fromkeys(overrides_of(changes, request)), **changes})


def framework_of(key: str) -> str | None:
    """The one framework that a dotted key is for, if it is not for all."""
    path = _long_form(key.split("."))
    frameworks = {*get_plugins().frameworks, *first_party_frameworks()}
    return path[1] if path[0] == "plugins" and path[1:] and path[1] in frameworks else None


def full_names(table: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    """Each key that `table` sets, in its one spelling: `plugins.fsdp.tp` for `fsdp.tp`."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from full_names(value, f"{prefix}{key}.")
        else:
            yield ".".join(_long_form(f"{prefix}{key}".split(".")))


def _long_form(path: list[str]) -> list[str]:
    if path[0] in Workload.model_fields:
        return path
    if path[0] in plugin_names():
        return ["plugins", *path]
    return [{"framework": "frameworks", "tag": "tags"}.get(path[0], path[0]), *path[1:]]


def plugin_names() -> set[str]:
    """The names that may stand under `plugins`, installed or not."""

    return {*get_plugins().option_types(), *first_party_frameworks()}


def _set(request: Request, path: list[str], value: Any) -> None:
    if len(path) > 9:
        raise InputError(f"{'.'.join(path[:10])} is nested deeper than any workload key.")
    if not isinstance(value, dict):
        value = as_typed(".".join(path), value)
    if path[0] == "sweep" and len(path) > 1:  # Swept keys stay dotted.
        if not isinstance(value, dict):
            path = ["sweep", ".".join(path[1:])]
    elif path == ["model"] and not isinstance(value, dict):
        path = ["model", "name"]
    if isinstance(value, dict):
        # A new name comes first, since it may clear the model's other keys.
        for key in sorted(value, key=lambda key: key != "name"):
            _set(request, [*path, *str(key).split(".")], value[key])
        return
    if path == ["model", "name"]:
        model = request.get("model", {})
        if describes_whole_model(model) and model.get("name", value) != value:
            del request["model"]
    table = request
    for key in path[:-1]:
        if not isinstance(table.get(key), dict):
            table[key] = {}
        table = table[key]
    table[path[-1]] = value


def as_typed(key: str, value: Any) -> Any:
    """A parser's value for a dotted key. Where the key holds text, a number stays as typed."""
    if isinstance(value, dict):
        return {str(name): as_typed(f"{key}.{name}", item) for name, item in value.items()}
    if not isinstance(value, Scalar | list):
        return value
    return settled(value, takes_text(_long_form(key.removeprefix("sweep.").split("."))))


def parse_value(text: str, key: str = "") -> Any:
    """A value from the command line: JSON if it reads as JSON, else the text itself."""
    try:
        value = parse_json(text, parse_constant=str)
        check_structure(value)
    except (ValueError, RecursionError):
        return text
    return as_typed(key, value) if key else settled(value)


def parse_setting(key: str, text: str) -> Any:
    """A key's value from the command line. An environment variable's stays the text that it is."""
    return text if key.startswith("env.") else parse_value(text, key)


def parse_assignment(flag: str, text: str) -> tuple[str, Any]:
    key, value = split_assignment(flag, text)
    return key, parse_setting(key, value)


def split_assignment(flag: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        # What follows a variable's name may be a secret.
        shown = re.sub(r"(?s)^(\s*env\.\w*\W).+", r"\1...", text)
        raise InputError(f"{flag} takes key=value, not {shown!r}.")
    return key.strip(), value.strip()


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
