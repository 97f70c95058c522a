"""From a watched run to the plans that train its work on the frameworks."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench_specs import CodedWarning, InputError, Step, UnsupportedError
from bench_specs.observer import WatchRequest
from corecli.plugins.manager import get_plugins
from corecli.plugins.usability import require_usable
from corecli.run.expand_request import requested_frameworks
from corecli.run.planning.checks import check_host_memory
from corecli.run.planning.content_digests import content_digests
from corecli.run.planning.plan import Plan, make_plan
from corecli.run.planning.watched_work import note_script_work
from corecli.run.rivals.expressible import optimizer_keys, refuse_inexpressible
from corecli.run.rivals.model_folder import write_model
from corecli.run.rivals.samples_file import check_labels, read_steps, write_samples
from corecli.run.watching.command import WatchedCommand
from corecli.same_work.tolerances import MIN_STEPS
from corecli.worker.leftovers import RECORDS_PREFIX
from corecli.workload.request import Request
from corecli.workload.resolve import resolve

WORK_FOLDER = "work"
KEPT_STEPS = 20
"""Of a script that runs to its own end."""
_NOTABLE_PADDING = 1.1


@dataclass
class Rivals:
    """The frameworks that are to train a script's work."""

    names: list[str]
    are_all: bool
    plans: list[Plan] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    @classmethod
    def checked(cls, frameworks: Sequence[str], steps: int | None) -> "Rivals":
        """Before the script starts."""
        if steps is not None and steps < MIN_STEPS:
            raise InputError(f"verifying the frameworks takes {MIN_STEPS} steps; raise --steps.")
        names, are_all = requested_frameworks({"frameworks": list(frameworks)})
        for name in () if are_all else names:
            require_usable(get_plugins().framework(name))
        return cls(names, are_all)

    def keeping(self, request: WatchRequest, watched: WatchedCommand) -> WatchRequest:
        """The request that also has the observers keep the work."""
        _kept(watched).mkdir()
        keys = {"keeps": str(_kept(watched)), "kept_steps": request.steps or KEPT_STEPS}
        return request.model_copy(update=keys)

    def plan(self, watched: WatchedCommand, warmup_steps: int) -> None:
        """Once the script has ended. Its work stays only if a framework takes it."""
        folder = watched.stored.path / WORK_FOLDER
        try:
            if watched.result.status == "ok":
                request = _make_workload(watched, folder) | {"warmup_steps": warmup_steps}
                self._plan_each(request, watched.stored.steps())
                if self.plans:
                    self._share_work(watched, request, folder)
        except InputError as error:
            self.refusals.append(str(error))
        finally:
            shutil.rmtree(_kept(watched))
            if not self.plans:
                shutil.rmtree(folder, ignore_errors=True)

    def _plan_each(self, request: Request, steps: Sequence[Step]) -> None:
        """Where the script pads less than whole rows would, a framework that can do so packs."""
        resolve(request)
        computed = sum(step.positions or 0 for step in steps[: request["steps"]])
        padded = request["steps"] * request["global_batch"] * request["seq_len"]
        choices = [{"pack": True}, {}] if padded > _NOTABLE_PADDING * computed else [{}]
        for name in self.names:
            for choice in choices:
                try:
                    plan = make_plan(resolve(request | choice, name))
                    check_host_memory(plan.workload)
                except UnsupportedError as error:
                    if not choice:
                        self.refusals.append(f"{name}: {error}")
                    continue
                self.plans.append(plan)
                if choice:
                    request.setdefault("plugins", {})[name] = choice
                break

    def _share_work(self, watched: WatchedCommand, request: Request, folder: Path) -> None:
        first = self.plans[0]
        result = watched.result
        assert first.work is not None
        assert result.work is not None
        note_script_work(first.workload, first.work, result.work)
        for plan in self.plans:
            plan.work = result.work
        result.content_digests = content_digests(first)
        # Without this machine's device, it can be estimated for any other.
        keys = {key: value for key, value in request.items() if key not in ("device", "threads")}
        watched.save_workload(keys | {"frameworks": [plan.framework.name for plan in self.plans]})
        text = f"The script's first weights and its training samples are stored in {folder}."
        watched.warn(CodedWarning("stores_work", text))


def _kept(watched: WatchedCommand) -> Path:
    return watched.stored.path / f"{RECORDS_PREFIX}kept"


def _make_workload(watched: WatchedCommand, folder: Path) -> Request:
    result = watched.result
    first = watched.first_step
    if first is None or result.audit is None or result.warnings_with("observer_error"):
        raise UnsupportedError("the script's work was not seen in whole.")
    stored = watched.stored.steps()
    refuse_inexpressible(result, first, stored)
    ranks = len(first.ranks)
    steps = read_steps(_kept(watched), ranks)
    if not result.audit.failures():
        check_labels(steps[0], first)
    folder.mkdir()
    keys = write_model(first.ranks[0], _kept(watched), folder)
    keys |= write_samples(steps, ranks, folder / "samples.jsonl")
    rows = range(result.workload["micro_batch"], 0, -1)
    return keys | {
        "micro_batch": next(size for size in rows if keys["global_batch"] // ranks % size == 0),
        "dp": ranks,
        "device": result.known.device,
        "precision": result.known.precision,
        "threads": result.environment.threads,
        "tags": result.tags,
        "optimizer": optimizer_keys(result, first, stored[: len(steps)]),
    }
