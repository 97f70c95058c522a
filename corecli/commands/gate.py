"""`bench gate`."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from bench_specs import InputError
from corecli.commands.compare import (
    GATE_PANEL,
    AnyHardwareFlag,
    AnyWorkFlag,
    MarkdownFlag,
    MaxMemoryGrowthFlag,
    ToleranceFlag,
    check_one_format,
    print_and_exit,
    print_candidates,
)
from corecli.commands.flags.common import DEFAULT_RESULTS, JsonFlag, ResultsFlag, workload_flags
from corecli.commands.run import DryRunFlag, print_problems, warn_early
from corecli.commands.watch import AllowFlag
from corecli.util.output import stderr, warn

_SCRIPT_PANEL = "With -- COMMAND"


def _side_flag(side: str) -> Any:
    text = f"Set a workload key for the {side} alone, as --set does; repeatable."
    return typer.Option(f"--{side}", metavar="KEY=VALUE", help=text, rich_help_panel=GATE_PANEL)


def _script_flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=_SCRIPT_PANEL)


@workload_flags()
def gate(
    request: dict[str, Any],
    baseline: Annotated[list[str] | None, _side_flag("baseline")] = None,
    candidate: Annotated[list[str] | None, _side_flag("candidate")] = None,
    command: Annotated[list[str] | None, typer.Option("--command-word", hidden=True)] = None,
    baseline_ref: Annotated[
        str | None, _script_flag("REF", "The baseline is this git revision.")
    ] = None,
    baseline_dir: Annotated[
        Path | None, _script_flag("DIR", "The baseline's folder. Default: the candidate's.")
    ] = None,
    candidate_dir: Annotated[
        Path | None, _script_flag("DIR", "The candidate's folder. Default: the working folder.")
    ] = None,
    allowed: AllowFlag = None,
    max_slowdown: Annotated[
        str,
        typer.Option(
            metavar="N%", help="How far speed per device may fall.", rich_help_panel=GATE_PANEL
        ),
    ] = "3%",
    max_memory_growth: MaxMemoryGrowthFlag = None,
    max_time: Annotated[
        str,
        typer.Option(
            metavar="TIME",
            help="Start no repeat that would end after this time, such as 90s or 10m.",
            rich_help_panel=GATE_PANEL,
        ),
    ] = "10m",
    bisect: Annotated[
        bool,
        typer.Option(
            "--bisect",
            help="Exit as `git bisect run` expects: 0 for pass, 1 for fail, and 125 for undecided "
            "or a side that cannot start.",
            rich_help_panel=GATE_PANEL,
        ),
    ] = False,
    any_work: AnyWorkFlag = False,
    any_hardware: AnyHardwareFlag = False,
    tolerance: ToleranceFlag = None,
    as_markdown: MarkdownFlag = False,
    dry_run: DryRunFlag = False,
    results: ResultsFlag = DEFAULT_RESULTS,
    as_json: JsonFlag = False,
) -> None:
    """Did a change cost speed? Train both sides in turns until that is decided.

    After --, give a command to gate your own script, as in: --baseline-ref main -- python train.py
    """
    began = time.monotonic()

    from corecli.analysis.compare import Comparison
    from corecli.analysis.gate import SIDES, make_gate
    from corecli.display.dry_run import print_plans, print_sides
    from corecli.display.verdict import format_ratio, verdict_words
    from corecli.gate import bisecting
    from corecli.gate.decide import Question, decide
    from corecli.gate.script.decide import decide_script
    from corecli.gate.script.request import Folders, request_sides
    from corecli.gate.sides import plan_sides
    from corecli.gate.time_limit import parse_duration
    from corecli.same_work.verdict import check_tolerance
    from corecli.workload.request import parse_assignment

    check_one_format(as_json, as_markdown)
    check_tolerance(tolerance)
    limits = make_gate(max_slowdown, max_memory_growth, any_work, any_hardware)
    assert limits is not None
    question = Question(limits, tolerance, began, parse_duration(max_time))
    changes = [
        dict(parse_assignment(flag, text) for text in texts or ())
        for flag, texts in (("--baseline", baseline), ("--candidate", candidate))
    ]

    def report_look(repeat: int, found: Comparison) -> None:
        ratio = f"speed ratio {format_ratio(found)}" if found.speed_ratio else verdict_words(found)
        stderr.print(f"repeat {repeat}, {time.monotonic() - began:.0f} s: {ratio}, {found.gate}")

    folders = Folders(baseline_ref, baseline_dir, candidate_dir)
    early: Collection[str] = ()
    if command:
        sides = request_sides(command, allowed or (), folders, request, changes)
        if dry_run:
            print_sides(sides, as_json)
            return
        if folders.baseline_ref is None and folders.baseline is None and not any(changes):
            warn("both sides are the same; name a baseline with --baseline-ref or --baseline-dir.")
        decision = decide_script(sides, question, results, report_look)
    elif folders != Folders() or allowed:
        raise InputError(
            "--baseline-ref, --baseline-dir, --candidate-dir and --allow need a command after --; "
            "for a framework's checkout, give --baseline env.PYTHONPATH=FOLDER."
        )
    else:
        plans = plan_sides(request, changes, dry_run)
        early = warn_early(plans)
        if dry_run:
            print_plans(plans, as_json)
            return
        decision = decide(plans, question, results, report_look)
    for side, run in zip(SIDES, (decision.baseline, decision.candidate), strict=True):
        # The ratio's interval already holds what the turns left of each side's noise.
        noise = run.result.warnings_with("noisy_timing")
        print_problems(run, [*early, *noise], side)
    candidates = [(decision.candidate.result, decision.comparison)]
    if bisect and not decision.interrupted:
        print_candidates(decision.baseline.result, candidates, as_json, as_markdown)
        raise bisecting.answer(decision.comparison, decision.baseline, decision.candidate)
    print_and_exit(decision.baseline.result, candidates, as_json, as_markdown, decision.interrupted)
