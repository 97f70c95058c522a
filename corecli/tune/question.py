"""What `bench tune` is asked: a request, a number of devices, and the frameworks to choose from."""

from dataclasses import dataclass, replace
from pathlib import Path

from bench_specs import InputError, ScriptFramework
from corecli.estimate.cluster import Cluster
from corecli.plugins.manager import get_plugins
from corecli.plugins.usability import require_usable, usability
from corecli.tune.refusals import Rules
from corecli.tune.search import Effort, Outcome, search
from corecli.tune.space import MAX_DEVICES, Space
from corecli.workload.paths import anchored
from corecli.workload.request import Request
from corecli.workload.resolve import listed, resolve

_NOT_FOR_TUNING = {
    "sweep": "it searches by itself; `bench estimate` takes a sweep",
    "resume": "it weighs runs from their start",
}


@dataclass(frozen=True)
class Question:
    request: Request
    frameworks: tuple[str | None, ...]
    """Only None where no framework's plugin is installed."""
    devices: int
    cluster: Cluster
    rules: Rules

    def spaces(self, as_last_resort: bool = False) -> list[Space]:
        own = self.rules.needs_own_trainer
        return [
            Space(self.request, name, self.devices, self.cluster, own, as_last_resort)
            for name in self.frameworks
        ]

    def answer(self, top: int, effort: Effort | None = None) -> Outcome:
        """LoRA goes beyond what bench's own trainers do only if nothing else runs and fits."""
        outcome = self._search(top, effort)
        if outcome.best or self.rules != Rules() or not self.spaces()[0].base.lora:
            return outcome
        again = replace(self, rules=Rules(any_lora=True))._search(top, effort)
        best = [
            replace(each, refusal=self.rules.refusal(each.estimate.workload, each.estimate.layout))
            for each in again.best
        ]
        return replace(again, best=best) if best else outcome

    def _search(self, top: int, effort: Effort | None) -> Outcome:
        """Options that round more are taken only if nothing fits without them."""
        outcome = search(self.spaces(), self.rules, top, effort)
        if outcome.best or not outcome.survey.seen:
            return outcome
        leaner = [space for space in self.spaces(as_last_resort=True) if space.last_resort]
        again = search(leaner, self.rules, top, effort) if leaner else outcome
        return again if again.best else outcome


def planned_for(request: Request) -> tuple[str | None, int | None]:
    """The request's own `device_name` and `devices_per_node`, checked as any key is."""
    workload = resolve({key: request.get(key) for key in ("device_name", "devices_per_node")})
    return workload.device_name, workload.devices_per_node


def make_question(
    request: Request,
    devices: int,
    cluster: Cluster,
    syntax: str | None,
    measures: bool,
    writes: bool = False,
) -> Question:
    for key, reason in _NOT_FOR_TUNING.items():
        if request.get(key):
            raise InputError(f"tune takes no {key}: {reason}.")
    if not 1 <= devices <= MAX_DEVICES:
        raise InputError(f"--devices is {devices:,}, but should be from 1 to {MAX_DEVICES:,}.")
    frameworks = _frameworks(request, syntax, measures)
    rules = Rules(trained_here=measures, printed=syntax is not None, written=writes)
    question = Question(anchored(request, Path.cwd()), frameworks, devices, cluster, rules)
    cluster.check_nodes(devices, question.spaces()[0].base.nodes)
    return question


def _frameworks(request: Request, syntax: str | None, measures: bool) -> tuple[str | None, ...]:
    plugins = get_plugins()
    asked = [str(name) for name in listed(request.get("frameworks") or ["all"])]
    named = [plugins.framework(name).name for name in asked if name != "all"]
    if syntax is not None:
        if "all" not in asked and syntax not in named:
            raise InputError(
                f"--format {syntax[:40]} prints that framework's arguments, but the search is "
                f"among {', '.join(named)}; give -f {syntax[:40]}, or leave --format out."
            )
        named = [plugins.framework(syntax).name]
    for name in named if measures else ():
        if not request.get("plugins", {}).get(name, {}).keys() & {"python", "script"}:
            require_usable(plugins.framework(name))
    if syntax is None and "all" in asked:
        named += [
            name
            for name, framework in plugins.frameworks.items()
            if not isinstance(framework, ScriptFramework)
            and not (measures and usability(framework).problem)
        ]
    if measures and not named:
        raise InputError("no framework is usable; `bench plugins list` says what to install.")
    return tuple(dict.fromkeys(named)) or (None,)
