"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from bench_specs import Workload

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON, one document a line.")]
ResultsFlag = Annotated[
    Path, typer.Option("--results", envvar="BENCH_RESULTS", help="The folder of results.")
]
DEFAULT_RESULTS = Path("bench-results")

RUN_HELP = "A run's id or its first or last few characters, a result folder, latest or latest:TAG."
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)]
RunsArgument = Annotated[list[str], typer.Argument(metavar="RUN...", help=RUN_HELP)]

_FLAGS: dict[str, dict[str, Any]] = {
    "Work": {
        "model": str,
        "shrink": bool,
        "weights": str,
        "data": str,
        "tokenizer": str,
        "chat_template": str,
        "steps": int,
        "seq_len": int,
        "global_batch": int,
        "seed": int,
        "skip": str,
    },
    "Execution": {
        "frameworks": list[str],
        "micro_batch": int,
        "pack": bool,
        "dp": int,
        "tp": int,
        "pp": int,
        "vpp": int,
        "cp": int,
        "ep": int,
        "layout": str,
        "precision": str,
        "device": str,
        "layout_cost": str,
        "recompute": str,
        "threads": int,
        "launcher": str,
        "nodes": int,
        "step_timeout": float,
    },
    "Checkpoints and evaluation": {
        "checkpoint_every": int,
        "resume": str,
        "from_step": int,
        "eval_every": int,
        "eval_data": str,
    },
    "Measurement": {
        "warmup_steps": int,
        "repeat": int,
        "paired": bool,
        "profile": bool,
        "sweep": list[str],
        "peak_tflops": str,
        "tags": list[str],
    },
}
_NAMES = {
    "frameworks": ("--framework", "-f"),
    "tags": ("--tag",),
    "paired": ("--paired/--no-paired",),
    "profile": ("--profile/--no-profile",),
    "pack": ("--pack/--no-pack",),
}
_HELP = {
    "frameworks": "A framework to run; repeatable. `all` is every usable one.",
    "model": "A preset, a config.json, a model folder or a Hub id. Default: llama-tiny.",
    "recompute": "What the backward pass recomputes: `none`, `selective` (attention's core), "
    "`per_op` (all but attention's output and every second matrix product) or `full` (whole "
    "layers). Default: none.",
    "sweep": "key=a,b or key=[...]: one result for each combination; repeatable.",
    "tags": "A label, by which latest:TAG finds the run; repeatable.",
}

Command = Callable[..., None]


def workload_flags(*keys: str, file: bool = True) -> Callable[[Command], Command]:
    """Give a command a workload file, `--set`, and the flags of `keys` (of all, if none is named).

    The command takes them merged, as its parameter `request`. With `file=False` the file is the
    option `--workload` rather than an argument.
    """
    flags = {
        key: _flag(key, kind, panel)
        for panel, kinds in _FLAGS.items()
        for key, kind in kinds.items()
        if not keys or key in keys
    }
    help_text = "A TOML, YAML or JSON workload; flags win over it."
    source = (
        typer.Argument(metavar="WORKLOAD_FILE", help=help_text, show_default=False)
        if file
        else typer.Option("--workload", help=help_text)
    )
    setter = typer.Option("--set", metavar="KEY=VALUE", help="Set any workload key; repeatable.")
    added = {
        "workload_file": Annotated[Path | None, source],
        "assignments": Annotated[list[str] | None, setter],
        **{f"key_{key}": annotation for key, annotation in flags.items()},
    }

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            values = {key: given.pop(f"key_{key}") for key in flags}
            request = _request(given.pop("workload_file"), values, given.pop("assignments"))
            command(request=request, **given)

        return _with_parameters(wrapper, command, "request", added)

    return decorate


def flag_group(name: str, group: type[Any]) -> Callable[[Command], Command]:
    """Give a command a flag for each field of the dataclass `group`, whose defaults are None.

    The command takes them as one instance, in its parameter `name`.
    """
    added = inspect.get_annotations(group, eval_str=True)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            values = group(**{key: given.pop(key) for key in added})
            command(**{name: values}, **given)

        return _with_parameters(wrapper, command, name, added)

    return decorate


def _with_parameters(
    wrapper: Command, command: Command, replaced: str, added: dict[str, Any]
) -> Command:
    """Show Typer the command's parameters, with `added` in place of the one that they make up."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [p.replace(kind=keyword) for p in own if p.name != replaced]
    parameters += [
        inspect.Parameter(name, keyword, default=None, annotation=annotation)
        for name, annotation in added.items()
    ]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper


def _flag(key: str, kind: Any, panel: str) -> Any:
    field = Workload.model_fields[key]
    text = _HELP.get(key, field.description or "")
    if key not in _HELP and isinstance(field.default, int | str):
        text += f" Default: {field.default}."
    names = _NAMES.get(key, ("--" + key.replace("_", "-"),))
    return Annotated[kind | None, typer.Option(*names, help=text, rich_help_panel=panel)]


def _request(
    file: Path | None, flags: dict[str, Any], assignments: list[str] | None
) -> dict[str, Any]:
    from corecli.workload.file import read_workload_file
    from corecli.workload.request import merged, parse_assignment, split_assignment

    request = read_workload_file(file) if file else {}
    for text in flags.pop("sweep", None) or ():
        key, values = split_assignment("--sweep", text)
        request = merged(request, {f"sweep.{key}": values})
    request = merged(request, {key: value for key, value in flags.items() if value is not None})
    for text in assignments or ():
        key, value = parse_assignment("--set", text)
        request = merged(request, {key: value})
    return request
