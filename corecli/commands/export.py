"""`bench export`."""

from pathlib import Path
from typing import Annotated

import typer

from bench_specs import InputError, UnsupportedError
from corecli.commands.flags import DEFAULT_RESULTS, JsonFlag, ResultsFlag, RunArgument
from corecli.output import print_json, stderr


def export(
    reference: RunArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    file_format: Annotated[str, typer.Option("--format", help="csv: a row a step.")] = "csv",
    results: ResultsFlag = DEFAULT_RESULTS,
    as_json: JsonFlag = False,
) -> None:
    """Write a run's steps to a file for other tools."""
    from corecli.analysis.spreadsheet import write_csv
    from corecli.results import store

    if file_format != "csv":
        raise UnsupportedError(f"cannot export as {file_format!r}; the only --format is csv.")
    run = store.Store(results).find(reference)
    steps = run.steps()
    stored = (store.RESULT_FILE, store.STEPS_FILE, "metrics.jsonl", store.WORKLOAD_FILE)
    if output.name in stored and output.with_name(store.RESULT_FILE).exists():
        raise InputError(f"{output} is part of a stored result; choose another --output.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        file = output.open("w", encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}.") from None
    with file:
        write_csv(run.result, steps, file)
    if as_json:
        print_json(
            {"run_id": run.result.run_id, "path": str(output.absolute()), "rows": len(steps)}
        )
    else:
        stderr.print(f"Wrote {len(steps):,} steps of {run.result.run_id} to {output}.")
