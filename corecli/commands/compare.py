"""`bench compare`, and the flags and output that `bench gate` shares with it."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from bench_specs import InputError, Result
from corecli.commands.flags.common import DEFAULT_RESULTS, RUN_HELP, JsonFlag, ResultsFlag
from corecli.commands.run import INTERRUPTED, MISMATCH, RUN_FAILED
from corecli.util.output import print_json, stdout

if TYPE_CHECKING:
    from corecli.analysis.compare import Comparison

GATE_PANEL = "Gate (exit 3 unless it passes)"

MaxMemoryGrowthFlag = Annotated[
    str | None,
    typer.Option(metavar="N%", help="How far peak memory may grow.", rich_help_panel=GATE_PANEL),
]
AnyWorkFlag = Annotated[
    bool,
    typer.Option(
        "--any-work",
        help="Accept different or unverified work, though never a mismatch.",
        rich_help_panel=GATE_PANEL,
    ),
]
AnyHardwareFlag = Annotated[
    bool,
    typer.Option(
        "--any-hardware", help="Accept different or unknown hardware.", rich_help_panel=GATE_PANEL
    ),
]
ToleranceFlag = Annotated[
    float | None,
    typer.Option(help="The same-work check's limit on every signal. Default: by precision."),
]
MarkdownFlag = Annotated[bool, typer.Option("--markdown", help="Print a table for a pull request.")]


def compare(
    baseline: Annotated[str, typer.Argument(metavar="BASELINE", help=RUN_HELP)],
    references: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...", help="The runs to compare with it, named in the same way."
        ),
    ],
    max_slowdown: Annotated[
        str | None,
        typer.Option(
            metavar="N%", help="How far speed per device may fall.", rich_help_panel=GATE_PANEL
        ),
    ] = None,
    max_memory_growth: MaxMemoryGrowthFlag = None,
    any_work: AnyWorkFlag = False,
    any_hardware: AnyHardwareFlag = False,
    tolerance: ToleranceFlag = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="List every tensor and layer that was compared.")
    ] = False,
    as_markdown: MarkdownFlag = False,
    results: ResultsFlag = DEFAULT_RESULTS,
    as_json: JsonFlag = False,
) -> None:
    """Did each RUN do the baseline's work, and how much faster?"""
    from corecli.analysis import compare as analysis
    from corecli.analysis.gate import make_gate
    from corecli.results.store import Store

    check_one_format(as_json, as_markdown)
    gate = make_gate(max_slowdown, max_memory_growth, any_work, any_hardware)
    store = Store(results)
    first = analysis.loaded(store.find(baseline))
    runs = [store.find(reference) for reference in references]
    for reference, run in zip(references, runs, strict=True):
        if gate and run.result.run_id == first.result.run_id:
            raise InputError(
                f"{baseline} and {reference} are both {run.result.run_id}, and a run cannot be its "
                "own baseline; `bench list` shows the others."
            )
    candidates = [(run.result, analysis.compare(first, run, tolerance, verbose)) for run in runs]
    if gate:
        for result, found in candidates:
            gate.judge(found, first.result, result)
    print_and_exit(first.result, candidates, as_json, as_markdown)


def check_one_format(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise InputError("--json and --markdown both write to stdout; choose one.")


def print_candidates(
    baseline: Result,
    candidates: Sequence[tuple[Result, "Comparison"]],
    as_json: bool,
    as_markdown: bool,
) -> None:
    from corecli.analysis.compare import headline
    from corecli.display.comparison import markdown, print_comparisons

    if as_json:
        documents = [headline(result) | found.to_dict() for result, found in candidates]
        print_json({"baseline": headline(baseline), "candidates": documents})
    elif as_markdown:
        sys.stdout.write(markdown(baseline, candidates))
    else:
        print_comparisons(baseline, candidates, stdout)


def print_and_exit(
    baseline: Result,
    candidates: Sequence[tuple[Result, "Comparison"]],
    as_json: bool,
    as_markdown: bool,
    interrupted: bool = False,
) -> None:
    from corecli.analysis.compare import BROKEN

    print_candidates(baseline, candidates, as_json, as_markdown)
    if interrupted:
        raise typer.Exit(INTERRUPTED)
    if any(f.same_work == "mismatch" or f.gate in ("fail", "undecided") for _, f in candidates):
        raise typer.Exit(MISMATCH)
    if baseline.status in BROKEN or any(result.status in BROKEN for result, _ in candidates):
        raise typer.Exit(RUN_FAILED)
