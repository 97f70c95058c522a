"""Opens a stored run's data again, and proves that it is what the run was fed."""

from bench_specs import InputError, Workload
from bench_specs.intervals import Intervals, merge_intervals
from corecli.data.dataset import open_dataset
from corecli.data.prepare import load_data
from corecli.data.source import DataSource
from corecli.results.store import StoredRun
from corecli.workload.validation import validated


def fed_workload(run: StoredRun) -> Workload:
    if not run.result.work_id or "data" not in (run.result.work or {}):
        raise InputError(
            f"bench did not feed run {run.result.run_id}, so it cannot know what its steps "
            "held: another trainer has its own sample order."
        )
    return validated(Workload, run.result.workload)


def skipped_steps(run: StoredRun) -> Intervals:
    skipped = merge_intervals((step.step, step.step) for step in run.steps() if step.skipped)
    if not skipped:
        raise InputError(f"run {run.result.run_id} skipped no step; choose some with --steps.")
    return skipped


def replay_data(run: StoredRun, workload: Workload, steps: Intervals) -> DataSource:
    """The data, refused unless it has the run's identity and these steps their stored digests."""
    run_id, last = run.result.run_id, steps[-1][1]
    if last > workload.steps:
        raise InputError(f"run {run_id} has {workload.steps} steps, so there is no step {last}.")
    source = load_data(workload)
    changed = f"{workload.data} or its tokenizer has changed since run {run_id}"
    if source.identity != (run.result.work or {})["data"]:
        raise InputError(f"{changed}; restore it to see what that run was fed.")
    dataset, size = open_dataset(source), workload.global_batch
    for step in run.steps():
        if step.batch_digest and any(first <= step.step <= end for first, end in steps):
            digest = dataset.read((step.step - 1) * size, size).digest
            if digest != step.batch_digest:
                raise InputError(
                    f"{changed}: step {step.step} had batch_digest {step.batch_digest}, "
                    f"and now has {digest}."
                )
    return source
