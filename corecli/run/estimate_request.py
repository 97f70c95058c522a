"""Expands the request of one `bench estimate` as `bench run` would, and estimates each run."""

from collections.abc import Callable
from typing import Any

from bench_specs import InputError, Job, Workload
from corecli.estimate.budget import Budget
from corecli.estimate.cluster import Cluster
from corecli.estimate.document import document
from corecli.estimate.planning import plan_for_run
from corecli.estimate.step import Estimate
from corecli.hardware.cpu_probe import measure_matmul_tflops
from corecli.layout.problem import check_model_fits
from corecli.metrics.environment import usable_cores
from corecli.plugins.manager import get_plugins
from corecli.run.expand_request import requested_frameworks
from corecli.run.planning.checks import check_framework, check_trainable
from corecli.run.planning.sweep import combinations
from corecli.workload.job import framework_options
from corecli.workload.request import Request, merged
from corecli.workload.resolve import resolve


def estimate_request(
    request: Request, cluster_of: Callable[[Workload], Cluster], budget: Budget | None
) -> tuple[list[dict[str, Any]], list[str]]:
    """A document for each framework and combination, and why any other was skipped."""
    if request.get("resume"):
        raise InputError("estimate takes no resume; give it that run's workload.json.")
    documents = []
    skipped: list[str] = []
    base = {key: value for key, value in request.items() if key != "sweep"}
    for values in combinations(request):
        keys = merged(base, values)
        names = requested_frameworks(keys)[0] if keys.get("frameworks") else [""]
        for name in names:
            try:
                workload = resolve(keys, name or None)
                check_model_fits(workload, workload.pp * workload.vpp)
                made = _estimated(workload, cluster_of(workload), budget)
            except InputError as error:
                if not values:
                    raise
                label = " ".join([name, *(f"{key}={value}" for key, value in values.items())])
                skipped.append(f"{label.strip()}: {error}")
                continue
            documents.append(made | ({"sweep": values} if values else {}))
    if not documents:
        raise InputError("\n".join(["no combination can be estimated:", *skipped]))
    return documents, skipped


def _estimated(workload: Workload, cluster: Cluster, budget: Budget | None) -> dict[str, Any]:
    cluster.check_nodes(workload.devices, workload.nodes)
    if workload.peak_tflops == "measure":
        if cluster.hardware:
            raise InputError(
                f"--peak-tflops measure times a CPU; give {cluster.name}'s as a number."
            )
        threads = workload.threads or max(1, usable_cores() // workload.ranks_per_node)
        peak = measure_matmul_tflops(threads, workload.precision)
        workload = workload.model_copy(update={"peak_tflops": peak})
    if workload.layout == "auto":
        if workload.layout_cost == "profile":
            raise InputError(
                "an estimate trains nothing, so it has no profile; use --layout-cost time."
            )
        workload = workload.model_copy(update={"layout": plan_for_run(workload, cluster)[0]})
    estimate = Estimate(workload, cluster)
    made = document(estimate, budget)
    if refusal := _refusal(estimate):
        made.setdefault("warnings", []).append(refusal)
    return made


def _refusal(estimate: Estimate) -> str | None:
    """A setting that bench cannot train is estimated all the same, as others' scripts may."""
    workload = estimate.workload
    if not workload.frameworks:
        return None
    plugins = get_plugins()
    device = plugins.device(estimate.cluster.device)
    job = Job(workload, framework_options(workload), estimate.layout, device)
    framework = plugins.framework(workload.frameworks[0])
    try:
        if not framework.is_script(job.options):
            check_trainable(workload)
        check_framework(framework, job)
    except InputError as error:
        return f"`bench run` would refuse this: {error}"
    return None
