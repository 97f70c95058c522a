"""`bench tune`."""

import gc
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bench_specs import InputError
from corecli.commands.flags.cluster import ClusterFlags, Price, Tokens
from corecli.commands.flags.common import (
    DEFAULT_RESULTS,
    JsonFlag,
    ResultsFlag,
    flag_group,
    workload_flags,
)
from corecli.commands.run import INTERRUPTED, MISMATCH, RUN_FAILED, print_problems, warn_early
from corecli.util.output import print_json, stderr, stdout, warn
from corecli.util.redaction import redact_command

if TYPE_CHECKING:
    from rich.console import Console

    from corecli.estimate.budget import Budget
    from corecli.tune.measure import Measured
    from corecli.tune.question import Question
    from corecli.tune.refusals import Rules
    from corecli.tune.search import Candidate

MOST_SETTINGS = 1000
MOST_SIZES = 32
DEFAULT_TOP = 5


def _option(name: str, text: str, metavar: str, **more: Any) -> Any:
    return typer.Option(name, help=text, metavar=metavar, rich_help_panel="Tuning", **more)


def _count(name: str, text: str) -> Any:
    return _option(name, text, "K", min=1, max=MOST_SETTINGS)


Devices = Annotated[
    str, _option("--devices", "How many devices to use, or several sizes: 8,64,256.", "N")
]
Memory = Annotated[str | None, _option("--memory", "Of each device, such as 80GiB.", "SIZE")]
Top = Annotated[int | None, _count("--top", "How many settings to print. Default: 5.")]
Measure = Annotated[
    int | None, _count("--measure", "Train the best K here, and rank them by measurement.")
]
Output = Annotated[Path | None, _option("--output", "Write the winner as a workload.", "FILE")]
Format = Annotated[
    str | None,
    _option("--format", "Print the winner as arguments for megatron or paddle.", "SYNTAX"),
]


@workload_flags()
@flag_group("flags", ClusterFlags)
def tune(
    request: dict[str, Any],
    flags: ClusterFlags,
    devices: Devices,
    memory: Memory = None,
    tokens: Tokens = None,
    price: Price = None,
    top: Top = None,
    measure: Measure = None,
    output: Output = None,
    syntax: Format = None,
    results: ResultsFlag = DEFAULT_RESULTS,
    as_json: JsonFlag = False,
) -> None:
    """Find the fastest settings that fit a number of devices. Whatever you give stays fixed."""
    from corecli.commands.flags.layout_problem import parse_memory
    from corecli.estimate.budget import Budget
    from corecli.tune.advice import early_warnings
    from corecli.tune.question import make_question, planned_for
    from corecli.tune.workload_file import check_output

    gc.set_threshold(100_000)  # A search keeps nearly every object that it makes.
    sizes = _sizes(devices)
    budget = Budget.parse(tokens, price)
    for_one_size = {"--top": top, "--measure": measure, "--output": output, "--format": syntax}
    for flag, value in for_one_size.items():
        if value is not None and len(sizes) > 1:
            raise InputError(f"{flag} is for one size of cluster; give --devices one number.")
    if output:
        check_output(output)
    flags = flags.or_keys(*planned_for(request))
    cluster = flags.cluster(str(request.get("device") or "auto"), results)
    if memory is not None:
        cluster = replace(cluster, memory_bytes=parse_memory(memory))
    questions = [
        make_question(request, size, cluster, syntax, measure is not None, output is not None)
        for size in sizes
    ]
    for warning in early_warnings(questions[0]):
        warn(warning)
    if len(questions) > 1:
        _tune_sizes(questions, budget, as_json)
        return
    asked = _Asked(top or DEFAULT_TOP, measure, output, budget, flags.device_name, results, as_json)
    raise typer.Exit(_tune_one(questions[0], asked))


@dataclass(frozen=True)
class _Asked:
    """What is to become of one size's answer."""

    top: int
    measure: int | None
    output: Path | None
    budget: "Budget | None"
    device_name: str | None
    results: Path
    as_json: bool


def _sizes(text: str) -> list[int]:
    try:
        sizes = [int(each) for each in text.split(",") if each.strip()]
    except ValueError:
        sizes = []
    # In `1,024` the comma may be a thousands separator.
    if not 0 < len(sizes) <= MOST_SIZES or re.search(r",\s*0\d", text):
        raise InputError(
            f"--devices {text[:40]!r} should be a number such as 1024, or up to {MOST_SIZES} of "
            "them, such as 8,64,256."
        )
    return sorted(set(sizes))


def _tune_sizes(questions: Sequence["Question"], budget: "Budget | None", as_json: bool) -> None:
    """A size at which nothing fits is left out with a warning, unless all are."""
    from corecli.display.tuning import print_sizes
    from corecli.tune.advice import nothing_found, script_only_note
    from corecli.tune.documents import size_documents

    answers = [(question, question.answer(1)) for question in questions]
    found = [(question, outcome) for question, outcome in answers if outcome.best]
    for question, outcome in answers:
        if not found and question is questions[-1]:
            raise nothing_found(question, outcome)
        if not outcome.best:
            warn(str(nothing_found(question, outcome, advises=False)))
    documents = size_documents([outcome for _, outcome in found], budget)
    _warn_of(documents)
    for made in documents if as_json else ():
        print_json(made)
    if not as_json:
        print_sizes(documents, stdout)
        notes = (script_only_note(question, outcome.best[0]) for question, outcome in found)
        if note := max(filter(None, notes), key=len, default=None):
            stdout.print(note)


def _tune_one(question: "Question", asked: _Asked) -> int:
    """The exit code."""
    from corecli.display.tuning import print_estimated, winner_flags
    from corecli.tune.advice import nothing_found, script_only_note
    from corecli.tune.documents import estimated_documents, measured_documents
    from corecli.tune.workload_file import winning_request, write_workload_file

    outcome = question.answer(asked.measure or asked.top)
    if not outcome.best:
        raise nothing_found(question, outcome)
    printed = question.rules.printed
    console = stderr if asked.as_json or printed else stdout
    documents = estimated_documents(outcome.best, outcome.exhaustive, asked.budget)
    _warn_of(documents)
    winner: Candidate | None = outcome.best[0]
    code = 0
    if not asked.as_json:
        print_estimated(documents, console)
    if asked.measure:
        ranked, code = _measure(outcome.best, asked.results, console)
        documents = measured_documents(ranked, outcome.exhaustive, asked.budget)
        finished = ranked and ranked[0].standing.place and code != INTERRUPTED
        winner = ranked[0].candidate if finished else None
    steps = None
    if winner and asked.budget:
        steps = asked.budget.steps(winner.estimate.filling.tokens)
    if winner and not asked.as_json:
        console.print(f"\nThe winner: {winner_flags(winner.settings)}")
        if note := script_only_note(question, winner):
            console.print(note)
    if winner and printed:
        documents[0]["arguments"] = _arguments(winner, question.rules, steps)
        if not asked.as_json:
            print(redact_command(documents[0]["arguments"]))
    for made in documents if asked.as_json else ():
        print_json(made)
    if winner and asked.output:
        write_workload_file(asked.output, winning_request(winner, asked.device_name, steps))
        stderr.print(f"Wrote {asked.output}.")
    elif asked.output or (printed and not winner):
        stderr.print("error: there is no measured winner to write.", style="red")
    return code


def _warn_of(documents: Sequence[dict[str, Any]]) -> None:
    for warning in dict.fromkeys(each for made in documents for each in made.get("warnings", ())):
        warn(warning)


def _measure(
    candidates: Sequence["Candidate"], results: Path, console: "Console"
) -> tuple[list["Measured"], int]:
    """The candidates by measured speed, and the exit code."""
    from corecli.display.ranking import print_ranking
    from corecli.run.execute import execute
    from corecli.tune.measure import plan_measurement, rank

    plans = plan_measurement(candidates)
    early = warn_early(plans)
    runs, interrupted = execute(plans, results, lambda run: print_problems(run, early))
    console.print()
    mismatch = bool(runs) and print_ranking(runs, console)
    failed = any(run.result.status != "ok" for run in runs)
    code = INTERRUPTED if interrupted else RUN_FAILED if failed else MISMATCH if mismatch else 0
    return rank(candidates, runs), code


def _arguments(winner: "Candidate", rules: "Rules", steps: int | None) -> list[str]:
    """The script's arguments. What else the user needs to know goes to stderr."""
    from corecli.tune.script_arguments import with_files_written

    workload = winner.estimate.workload
    length_is_given = winner.request.get("steps") is not None
    if steps and not length_is_given:
        workload = workload.model_copy(update={"steps": steps})
    arguments, folder = with_files_written(rules.job(workload, winner.estimate.layout))
    stderr.print(arguments.note)
    length = f"They train {workload.steps:,} steps"
    if not (steps or length_is_given):
        length += ", bench's default for a test; give --tokens or --steps for a real run"
    stderr.print(f"{length}.")
    if arguments.environment:
        variables = (f"{name}={value}" for name, value in arguments.environment.items())
        stderr.print(f"Set {shlex.join(variables)}.")
    if folder:
        stderr.print(f"The model is described in {folder}, which every node must be able to read.")
    return list(arguments.words)
