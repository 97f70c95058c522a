"""The page's tables: the runs in groups of the same work, the most telling group first."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from bench_specs import Result
from bench_specs.result import Summary
from bench_specs.shrunk import SUFFIX
from corecli.analysis.differences import hardware
from corecli.analysis.standings import AUDIT_FAILED, Standing, standings
from corecli.display.labels import Label, run_labels, short_commit, words
from corecli.display.result import model_name
from corecli.display.timing_notes import paused_steps_note, ranked_steps_note
from corecli.display.verdict import (
    describe_correction,
    describe_fp8_check,
    describe_update_check,
    format_ratio,
    limits_of_verdict,
    standing_words,
)
from corecli.report.audit import ShownAudit
from corecli.report.progress import Progress, progress
from corecli.report.reproduce import reproduce
from corecli.report.runs import Reader
from corecli.results.store import StoredRun
from corecli.same_work.identity import told_apart

BROKEN = ("failed", "diverged", "mismatch")
_LONGEST_DIFFERENCE = 48
"""In characters. A work that differs in more is called by a number, which its table explains."""
_WITHOUT_WORK = {
    "logs": ("Runs read from logs", "Their weights and data are unknown, so they are not ranked."),
    "scripts": (
        "Watched scripts",
        "Their first weights and data were not seen whole, so they are not ranked.",
    ),
}
"""The title and the explanation of each group of runs that have no `work_id`."""


@dataclass(eq=False)
class Row:
    standing: Standing
    label: str
    """Within its group."""
    name: str
    """Among all the runs of the page."""
    number: int
    """Its place among them by age, which a run keeps while the page is served."""
    line: str
    """The runs of its work that share this make one line of a trend."""
    group: "Group" = field(repr=False)

    @property
    def run(self) -> StoredRun:
        return self.standing.run

    @property
    def result(self) -> Result:
        return self.run.result

    @property
    def summary(self) -> Summary:
        """Over the steps by which it is ranked."""
        return self.standing.timed.result.summary

    @property
    def verdict(self) -> str:
        return standing_words(self.standing)

    @cached_property
    def audit(self) -> ShownAudit | None:
        return ShownAudit.of(self.result)

    @property
    def origin(self) -> str:
        """Its id, its commit, and where it was resumed."""
        commit = short_commit(self.result)
        parts = [self.result.run_id, commit and commit not in self.label and f"commit {commit}"]
        if step := _resumed_after(self.run):
            earlier = self.result.resumed_from
            parts.append(f"resumed {f'from {earlier.run_id} ' if earlier else ''}after step {step}")
        return " · ".join(part for part in [*parts, self.setting] if part)

    @property
    def own_checks(self) -> list[str]:
        """What it checked by itself, and each fault of its framework that was worked round."""
        result = self.result
        corrections = result.framework.corrections or ()
        lines = [f"Corrected {describe_correction(correction)}" for correction in corrections]
        if result.update_check:
            lines.append(f"Update check: {describe_update_check(result.update_check)}")
        if result.fp8_check:
            lines.append(f"fp8 check: {describe_fp8_check(result.fp8_check)}")
        return lines

    @property
    def interval(self) -> list[float] | None:
        """Of its speed per device. That of one repeat leaves out most of the noise."""
        summary = self.summary
        if summary.tokens_per_second_interval and summary.devices and self.result.known.repeat > 1:
            return [bound / summary.devices for bound in summary.tokens_per_second_interval]
        return None

    @property
    def timing_notes(self) -> list[str]:
        """What a reader must know to make sense of its speed."""
        notes = [ranked_steps_note(self.standing), paused_steps_note(self.standing)]
        return [note for note in notes if note]

    @property
    def against(self) -> "Row | None":
        """The row of the run that it was judged by."""
        other = self.standing.against
        return self.group.rows_by_path[other.path] if other else None

    @property
    def reason(self) -> str | None:
        """A mismatch's reason speaks of a baseline, which a table may not otherwise name."""
        if self.standing.verdict == "mismatch" and self.against:
            return f"with {self.against.label} as the baseline, {self.standing.reason}"
        return self.standing.reason

    @property
    def broken(self) -> bool:
        return self.standing.verdict in BROKEN

    @cached_property
    def speed(self) -> tuple[str, str] | None:
        """The best figure that it has, and the unit. A log may not say what a step holds."""
        summary = self.summary
        if self.broken:
            return None
        if summary.tokens_per_second_per_device:
            return _rate(summary.tokens_per_second_per_device), "tokens/s per device"
        if summary.tokens_per_second:
            return _rate(summary.tokens_per_second), "tokens/s in all"
        if summary.step_seconds:
            return f"{summary.step_seconds.mean:,.4g}", "s a step"
        return None

    @property
    def setting(self) -> str:
        """What a log says that it trained, and on what. For other runs, their group says so."""
        if self.result.work_id:
            return ""
        count = self.result.summary.devices
        devices = count and f"{count} device{'s' * (count > 1)}"
        parts = (self.filters["model"], devices, hardware(self.result))
        return " · ".join(part for part in parts if part)

    @property
    def ratio(self) -> str:
        found = self.standing.comparison
        return format_ratio(found) if found and self.standing.place else ""

    @property
    def limits_of_verdict(self) -> str:
        found = self.standing.comparison
        return limits_of_verdict(found) if found else ""

    @property
    def caveats(self) -> list[str]:
        found = self.standing.comparison
        caveats = (found.precision_difference, found.hardware_difference) if found else ()
        return [caveat for caveat in caveats if caveat]

    @cached_property
    def progress(self) -> Progress | None:
        return progress(self.run) if self.result.status == "running" else None

    @cached_property
    def command(self) -> str | None:
        return reproduce(self.result)

    @cached_property
    def filters(self) -> dict[str, str]:
        """Its value for each of the page's menus; empty where it is not known."""
        return {
            "framework": self.result.framework.name,
            "model": model_name(self.result.workload),
            "devices": str(self.result.summary.devices or ""),
            "status": self.result.status,
        }


@dataclass(eq=False)
class Group:
    key: str
    """The id of its work, or a key of _WITHOUT_WORK."""
    model: str
    difference: str
    """How its work differs from the other groups' on that model."""
    detail: str
    rows: list[Row] = field(default_factory=list)
    alias: str = ""

    @property
    def work_id(self) -> str | None:
        return None if self.key in _WITHOUT_WORK else self.key

    @property
    def title(self) -> str:
        if self.alias:
            return f"{self.model} ({self.alias})"
        return f"{self.model} with {self.difference}" if self.difference else self.model

    @cached_property
    def rows_by_path(self) -> dict[Path, Row]:
        return {row.run.path: row for row in self.rows}

    @cached_property
    def ranked(self) -> list[Row]:
        return [row for row in self.rows if row.standing.place]

    @cached_property
    def baseline(self) -> Row | None:
        others = any(row.standing.comparison for row in self.rows)
        return next((row for row in self.ranked if others and not row.standing.comparison), None)


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _resumed_after(run: StoredRun) -> int:
    """A step, or 0. A watched script has only its optimizer's own count to tell by."""
    if origin := run.result.resumed_from:
        return origin.step
    if run.result.timing_basis == "watch" and (first := next(run.each_step(), None)):
        return (first.update or first.step) - first.step
    return 0


def _group_key(result: Result) -> str:
    return result.work_id or ("scripts" if result.timing_basis == "watch" else "logs")


def grouped(runs: Sequence[StoredRun], reader: Reader) -> list[Group]:
    # By path, since a standing may hold a copy of its run that is timed otherwise.
    paths = [run.path for run in runs]
    labels = dict(zip(paths, run_labels([run.result for run in runs]), strict=True))
    by_age = sorted(runs, key=lambda run: run.result.created.timestamp())
    numbers = {run.path: number for number, run in enumerate(by_age)}
    models = _model_titles(runs)
    by_work = defaultdict(list)
    works = {}
    for run, result in zip(by_age, told_apart([run.result for run in by_age]), strict=True):
        by_work[_group_key(result)].append(run)
        works[run.path] = result
    groups = []
    for number, peers in enumerate(by_work.values(), 1):
        group = _describe(works[peers[0].path], labels[peers[0].path], models)
        if len(group.difference) > _LONGEST_DIFFERENCE:
            group.alias = f"work {number}"
        # The oldest run of a work is its baseline, and the newest log is the likeliest to matter.
        for entry in _standings(peers if group.work_id else peers[::-1], reader):
            label = labels[entry.run.path]
            mark = " (resumed)" if _resumed_after(entry.run) else ""
            own = label.within_work + mark
            name = f"{own} ({group.alias})" if group.alias else f"{label}{mark}"
            if group.work_id and len(models) > 1:
                name += f" on {group.model}"
            group.rows.append(
                Row(entry, own, name, numbers[entry.run.path], label.over_time, group)
            )
        groups.append(group)
    _make_names_unique([row for group in groups for row in group.rows])
    return _in_order(groups)


def _make_names_unique(rows: Sequence[Row]) -> None:
    """Labels differ within a work. Two works may differ in nothing that a label can say."""
    counts = Counter(row.name for row in rows)
    for row in rows:
        if counts[row.name] > 1:
            row.name += f" ({row.result.run_id[-6:]})"


def _model_path(result: Result) -> str:
    """Every model's file is called config.json, so its folder names it, or else its family."""
    name = model_name(result.workload)
    path = PurePosixPath(name.removesuffix(SUFFIX))
    if path.name != "config.json":
        return name
    model = result.workload["model"]
    family = (model.get("config") or {}).get("model_type") or model.get("family", "unnamed")
    title = str(path.parent) if path.parent.name not in ("", "..") else f"{family} model"
    return title + (SUFFIX if name.endswith(SUFFIX) else "")


def _model_titles(runs: Sequence[StoredRun]) -> dict[str, str]:
    """By `_model_path`. Without their owners or folders, unless two would then be alike."""
    names = {_model_path(run.result) for run in runs if run.result.work_id}
    short = {name: name.rstrip("/").rpartition("/")[2] for name in names}
    counts = Counter(short.values())
    return {name: title if counts[title] == 1 else name for name, title in short.items()}


def _standings(peers: Sequence[StoredRun], reader: Reader) -> list[Standing]:
    running = [Standing(run, "running") for run in peers if run.result.status == "running"]
    ended = [run for run in peers if run.result.status != "running"]
    if ended and ended[0].result.work_id:
        return running + reader.derive(standings, ended)[0]
    sound = [_without_work(run) for run in ended if run.result.status == "ok"]
    others = (run for run in ended if run.result.status != "ok")
    return running + sound + [Standing(run, run.result.status, run.result.error) for run in others]


def _without_work(run: StoredRun) -> Standing:
    if run.result.audit and (failures := run.result.audit.failures()):
        name, check = next(iter(failures.items()))
        return Standing(run, AUDIT_FAILED, f"{name}: {check.reason}")
    return Standing(run, "unverified")


def _describe(result: Result, label: Label, models: dict[str, str]) -> Group:
    if not result.work_id:
        key = _group_key(result)
        title, detail = _WITHOUT_WORK[key]
        return Group(key, title, "", detail)
    keys = result.workload
    skip = (result.work or {}).get("skip")
    data = "the script's own" if result.timing_basis == "watch" else keys.get("data", "synthetic")
    samples, length = keys.get("global_batch"), keys.get("seq_len")
    parts = [
        result.summary.parameters and f"{result.summary.parameters:,} parameters",
        samples and length and f"{samples} × {length} tokens a step",
        f"{str(data).rpartition('/')[2]} data",
        skip and f"skipping {skip}",
        f"work {result.work_id}",
    ]
    detail = " · ".join(str(part) for part in parts if part)
    return Group(result.work_id, models[_model_path(result)] or "Work", words(label.work), detail)


def tables(groups: Sequence[Group]) -> list[list[Group]]:
    """A table for each group. Those of a sweep share one, where each has a single run."""

    def key(group: Group) -> Hashable:
        sweep = group.rows[0].result.sweep
        return (sweep.id, group.model) if sweep and len(group.rows) == 1 else group

    found = defaultdict(list)
    for group in groups:
        found[key(group)].append(group)
    return list(found.values())


def _in_order(groups: Sequence[Group]) -> list[Group]:
    """Runs in progress, then comparisons, then lone runs, then logs; in each, the newest first.

    The groups of one sweep stay together, in the order in which they ran.
    """

    def origin(group: Group) -> str | None:
        sweep = group.rows[0].result.sweep
        return sweep.id if sweep else group.key

    newest: dict[str | None, int] = defaultdict(int)
    for group in groups:
        newest[origin(group)] = max(newest[origin(group)], *(row.number for row in group.rows))

    def order(group: Group) -> tuple[bool, bool, bool, int]:
        running = any(row.progress for row in group.rows)
        return not running, not group.work_id, len(group.rows) < 2, -newest[origin(group)]

    return sorted(groups, key=order)
