"""A command's `--help`: examples, then its common flags in groups. `--help-all` has every flag."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from typer.core import TyperCommand, TyperOption

_HELP_ALL = "--help-all"
_UNGROUPED = "Options"
_PLACEHOLDERS = {"int": "N", "float": "X", "path": "PATH"}


@dataclass(frozen=True)
class Page:
    examples: tuple[str, ...]
    common: str | None = None
    """The flags that `--help` shows, with spaces between them. None shows them all."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """The help of each workload flag that means something else here than under `bench run`."""
    defaults: Mapping[str, str] = field(default_factory=dict)
    """The same where only the default is another: what follows "Default:"."""


_SIZES = "--model --seq-len --global-batch"
_AXES = "--micro-batch --dp --tp --pp"
_LAYOUT_FLAGS = (
    f"{_SIZES} --pp --vpp --framework --cost --costs --micro-batches --schedule --memory "
    "--device-name --format --json"
)
_LAYOUT_TEXTS = {
    "--model": "A preset, a config.json, a model folder or a Hub id. Or give --costs.",
    "--framework": "The one framework whose rules and memory the layout must suit.",
    "--steps": "For --cost profile: the steps of each trial run, of which it trains at most 15.",
    "--warmup-steps": "For --cost profile: the untimed steps of each trial run, from 1 to 3.",
}
_LAYOUT_DEFAULTS = {
    "--global-batch": "from --micro-batches, else 8, rounded up to fill the pipeline",
    "--micro-batch": "from --micro-batches, else as in a run",
}
_SEARCHED = f"{_AXES} --vpp --cp --ep --recompute --layout"
PAGES = {
    "watch": Page(
        (
            "bench watch -- python train.py",
            "bench watch --steps 10 -- torchrun --nproc-per-node 2 train.py",
        )
    ),
    "gate": Page(
        (
            "bench gate --baseline-ref main -- python train.py",
            "bench gate -f fsdp --candidate recompute=full",
        ),
        "--baseline-ref --baseline-dir --allow --baseline --candidate --max-slowdown "
        f"--max-memory-growth --max-time --bisect {_SIZES} --steps --framework --set --markdown "
        "--results --json",
        texts={
            "--framework": "The framework of both sides, unless a side sets its own.",
            "--repeat": "The fewest repeats, if time allows. An answer on speed takes at least 3.",
            "--sweep": "Refused: give what differs with --baseline and --candidate.",
            **dict.fromkeys(("--resume", "--from-step"), "Refused: both sides start afresh."),
        },
        defaults={
            "--steps": "50",
            "--global-batch": "8, or enough for four micro-batches on each replica",
            "--micro-batch": "as in a run, but small enough to give each replica four",
            "--threads": "1 on a CPU",
            "--paired": "on a CPU, and with -- COMMAND",
        },
    ),
    "run": Page(
        ("bench run -f all", "bench run -f fsdp --model gpt2 --sweep micro_batch=1,2,4"),
        f"{_SIZES} --weights --data --steps --framework {_AXES} --precision --device --repeat "
        "--paired --sweep --tag --checkpoint-every --resume --set --dry-run --results --json",
    ),
    "compare": Page(("bench compare latest:before latest:after --max-slowdown 3%",)),
    "estimate": Page(
        ("bench estimate -f fsdp --model llama3.2-1b --device-name H200 --seq-len 2048",),
        f"{_SIZES} --framework {_AXES} --precision --recompute --device-name --calibrate --tokens "
        "--price --set --json",
        texts={"--resume": "Refused: give that run's workload.json."},
    ),
    "tune": Page(
        ("bench tune --model llama3-8b --device-name H200 --devices 8 --precision bf16",),
        f"{_SIZES} --framework --precision --devices --memory --top --measure --output --format "
        "--device-name --calibrate --tokens --price --set --json",
        texts={
            "--framework": "A framework to search; repeatable. Default: all.",
            "--sweep": "Refused: tune searches by itself. `bench estimate` takes a sweep.",
            **dict.fromkeys(("--resume", "--from-step"), "Refused: tune weighs whole runs."),
        },
        defaults=dict.fromkeys(_SEARCHED.split(), "searched"),
    ),
    "list": Page(("bench list --framework fsdp --tag nightly",)),
    "show": Page(("bench show latest",)),
    "tag": Page(("bench tag latest baseline",)),
    "remove": Page(("bench remove latest",)),
    "report": Page(("bench report --output report.html", "bench report --serve")),
    "export": Page(("bench export latest --format csv --output steps.csv",)),
    "import": Page(("bench import train.log --model llama3-8b --devices 8",)),
    "record": Page(("bench record --tag nightly -- python train.py",)),
    "model": Page(("bench model llama3-8b --seq-len 8192",)),
    "data show": Page(
        ("bench data show --data corpus.txt --steps 3-5", "bench data show --run latest"),
        f"{_SIZES} --data --tokenizer --chat-template --steps --ids --run --set --results --json",
    ),
    "layout show": Page(
        ("bench layout show 7,5 --model gpt2 --pp 2",),
        _LAYOUT_FLAGS,
        texts=_LAYOUT_TEXTS,
        defaults=_LAYOUT_DEFAULTS | {"--pp": "the layout's stages, divided by --vpp"},
    ),
    "layout plan": Page(
        ("bench layout plan --model gpt2 --pp 2",),
        _LAYOUT_FLAGS,
        texts=_LAYOUT_TEXTS | {"--pp": "Pipeline ranks. Required."},
        defaults=_LAYOUT_DEFAULTS,
    ),
    "plugins list": Page(("bench plugins list --probe",)),
    "plugins options": Page(("bench plugins options fsdp",)),
    "plugins check": Page(("bench plugins check fsdp --only llama",)),
    "plugins new": Page(("bench plugins new mychip --kind device",)),
}


class CommandWithPage(TyperCommand):
    """A command whose help follows its entry in PAGES. A flag's group is its `rich_help_panel`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_HELP_ALL] = _HELP_ALL in args
        return super().parse_args(ctx, args)

    def get_help_option_names(self, ctx: Any) -> list[str]:
        return [*super().get_help_option_names(ctx), _HELP_ALL]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        page = PAGES[ctx.command_path.partition(" ")[2]]
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        with formatter.section("Examples" if len(page.examples) > 1 else "Example"):
            for example in page.examples:
                formatter.write(f"  {example}\n")  # Not wrapped, so that it can be copied.

        common = None if ctx.meta.get(_HELP_ALL) else page.common
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
        left_out = 0
        for parameter in self.params:
            if not isinstance(parameter, TyperOption):
                groups["Arguments"].append(_row(parameter, ctx, page))
            elif parameter.hidden:
                continue
            elif common and parameter.opts[0] not in common.split():
                left_out += 1
            else:
                groups[parameter.rich_help_panel or _UNGROUPED].append(_row(parameter, ctx, page))
        for title in sorted(groups, key=lambda title: (title != "Arguments", title == _UNGROUPED)):
            with formatter.section(title):
                formatter.write_dl(groups[title])
        if left_out:
            formatter.write_paragraph()
            formatter.write_text(f"`{ctx.command_path} --help-all` lists {left_out} more flags.")


def _row(parameter: Any, context: Any, page: Page) -> tuple[str, str]:
    """Typer's own row, with a word in place of a Python type such as <list[str]>."""
    names, text = parameter.get_help_record(context)
    names = re.sub(r"<(?:list\[)?(\w+).*>", lambda kind: _PLACEHOLDERS.get(kind[1], "TEXT"), names)
    flag = parameter.opts[0]
    text = page.texts.get(flag, text)
    if flag in page.defaults:
        text = f"{text.partition(' Default: ')[0]} Default: {page.defaults[flag]}."
    return names, " ".join(text.split())
