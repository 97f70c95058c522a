"""A plan: one framework's run, checked and ready to start."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bench_specs import DeviceInfo, Job, Step, Workload
from bench_specs.intervals import format_intervals
from bench_specs.result import FrameworkRecord, Resumed, SweepPoint
from corecli.data.prepare import prepare_data
from corecli.data.source import DataSource
from corecli.metrics.environment import usable_cores
from corecli.metrics.matmul import measure_matmul_tflops
from corecli.models.weights import WeightsSource, prepare_weights
from corecli.plugins.manager import get_plugins
from corecli.plugins.probe import interpreter, probe
from corecli.plugins.usability import require_usable
from corecli.run import checks
from corecli.worker.job import Start
from corecli.workload.job import framework_options, make_job
from corecli.workload.work import describe_work

_DEVICE_CHOSEN_HERE = (
    "this machine shows no accelerator, so the ranks use CPUs; "
    "if the nodes have one, give --device."
)


@dataclass
class Plan:
    job: Job[Any]
    python: str
    framework: FrameworkRecord
    device: DeviceInfo | None
    """Unknown where the ranks run on other machines."""
    data: DataSource
    eval_data: DataSource | None
    weights: WeightsSource
    work: dict[str, Any]
    warnings: list[str]
    prediction: dict[str, Any] | None = None
    measured_peak: float | None = None
    sweep: SweepPoint | None = None
    start: Start | None = None
    resumed_from: Resumed | None = None
    earlier_steps: list[Step] = field(default_factory=list)
    """Steps before the checkpoint, or the whole repeats of an interrupted run of a sweep."""
    earlier_metrics: list[Path] = field(default_factory=list)

    @property
    def workload(self) -> Workload:
        return self.job.workload

    @property
    def label(self) -> str:
        swept = self.sweep.values if self.sweep else {}
        return " ".join([self.framework.name, *(f"{key}={value}" for key, value in swept.items())])


def make_plan(workload: Workload, dry_run: bool = False) -> Plan:
    """Check a one-framework workload, cheapest checks first, and settle all that is `auto`."""
    plugins = get_plugins()
    framework = plugins.framework(workload.frameworks[0])
    options = framework_options(workload)
    checks.check_trainable(workload)
    launcher = plugins.launcher(workload.launcher)
    local = launcher.is_local(workload)
    if not dry_run:
        launcher.require()
    if workload.device != "auto":
        plugins.device(workload.device)
    if workload.layout != "auto":
        workload.pipeline_layout()
    if options.python is None:
        require_usable(framework)
    data = prepare_data(workload)
    eval_data = prepare_data(workload, held_out=True) if workload.eval_every else None

    python = interpreter(framework.name, options.python)
    answer = probe(framework.name, python)
    threads = workload.threads or max(1, usable_cores() // workload.devices if local else 1)
    early = [] if local or workload.device != "auto" else [_DEVICE_CHOSEN_HERE]
    settled = {"device": checks.choose_device(workload, answer, local), "threads": threads}
    workload = workload.model_copy(
        update=settled | {"tokenizer": data.tokenizer or workload.tokenizer}
    )
    prediction, asked = None, workload
    unplanned = dry_run and workload.layout == "auto" and workload.layout_cost == "profile"
    if workload.layout == "auto":
        from corecli.planning.auto import plan_for_run

        # A profile is itself a run, so a dry run checks the plan by FLOPs in its place.
        by_flops = workload.model_copy(update={"layout_cost": None})
        layout, prediction = plan_for_run(by_flops if unplanned else workload)
        workload = workload.model_copy(update={"layout": layout})
    job, device = make_job(workload), answer.devices[workload.device] if local else None
    checks.check_framework(framework, job)
    launcher.check(job)
    checks.check_device(workload, device)

    weights = prepare_weights(workload)
    warnings = [*data.warnings, *(eval_data.warnings if eval_data else ()), *_warnings(workload)]
    warnings += [
        f"{framework.name} could not look for {name} devices: {cause}"
        for name, cause in answer.device_errors.items()
    ]
    warnings += early if job.device.kind == "cpu" else []
    warnings += (prediction or {}).get("warnings", [])
    if unplanned:
        job, prediction = replace(job, workload=asked), None
        warnings.append("layout auto is settled by a profile, which a dry run does not start.")
    measure = workload.peak_tflops == "measure"
    return Plan(
        job=job,
        python=python,
        framework=FrameworkRecord(
            name=framework.name,
            plugin_version=answer.plugin_version,
            options=options.to_dict(),
            **(answer.framework.to_dict() if answer.framework else {}),
        ),
        device=device,
        data=data,
        eval_data=eval_data,
        weights=weights,
        work=describe_work(workload, weights.identity, data.identity),
        warnings=warnings,
        prediction=prediction,
        measured_peak=measure_matmul_tflops(threads, workload.precision) if measure else None,
    )


def _warnings(workload: Workload) -> list[str]:
    steps, warnings = workload.steps, []
    if late := tuple(
        (max(first, steps + 1), last) for first, last in workload.skip if last > steps
    ):
        warnings.append(f"skip {format_intervals(late)} lies past the last step, {steps}.")
    for key in ("checkpoint_every", "eval_every"):
        if (getattr(workload, key) or 0) > steps:
            warnings.append(f"{key} {getattr(workload, key)} never falls due in {steps} steps.")
    return warnings
