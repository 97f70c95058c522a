"""What must hold before any rank starts."""

from typing import Any

import psutil

from bench_specs import (
    DEVICE_AXES,
    FEATURES,
    MODES,
    DeviceInfo,
    Framework,
    InputError,
    Job,
    UnsupportedError,
    Workload,
    axis_refusals,
)
from bench_specs.precision import DEFAULT_PRECISION, FP32
from bench_specs.update_rules import DEFAULT_OPTIMIZER
from corecli.data.dataset import open_dataset
from corecli.data.source import DataSource
from corecli.metrics.accelerators import other_accelerators
from corecli.models.counting.adapter_counts import adapter_parameters
from corecli.models.counting.counts import parameters
from corecli.plugins.manager import get_plugins
from corecli.plugins.probe_process import Probe
from corecli.run.planning.transformers_class import check_transformers_class
from corecli.util.output import format_bytes


def check_trainable(workload: Workload) -> None:
    model = workload.model
    if untrainable := model.untrainable(workload.seq_len):
        remedy = " Turn multi-token prediction off with --set model.mtp_layers=0."
        if not model.mtp_layers:
            remedy = " transformers may train it: --set model.implementation=transformers."
        raise UnsupportedError(
            f"model {model.name} has what bench cannot train: {'; '.join(untrainable)}."
            + (remedy if model.mtp_layers or (model.unimplemented and not model.trace) else "")
        )
    framework = get_plugins().framework(workload.frameworks[0])
    if model.implementation == "transformers":
        check_transformers_class(workload, framework)
    if lacking := [name for name in _features(workload) if name not in framework.modes]:
        labels = ", ".join(f"{FEATURES[name]} ({name})" for name in lacking)
        raise UnsupportedError(f"{framework.name} does not support {labels}.")
    if workload.seq_len > model.max_positions:
        raise InputError(
            f"seq_len {workload.seq_len} is above the model's max_positions "
            f"{model.max_positions}; lower it, or set model.max_positions."
        )
    for reason in axis_refusals(model, workload.seq_len, workload.axes):
        raise UnsupportedError(reason)
    if workload.ep > 1 and not model.has_experts(model.layers - 1):
        raise InputError(
            f"ep {workload.ep} spreads experts, and all of the model's layers are dense."
        )
    if workload.pack and (experts := model.routed_experts and model.experts):
        if experts.aux_loss:
            raise UnsupportedError(
                "pack would change the balancing loss, which is taken over each padded row; "
                "leave out --pack or model.experts.aux_loss."
            )
        if experts.routing == "balanced":
            raise UnsupportedError(
                "pack would change balanced routing, which goes by a token's place in its row; "
                "leave out --pack or model.experts.routing."
            )
    for axis in ("tp", "pp", "ep"):
        if workload.lora and workload.axes[axis] > 1:
            raise UnsupportedError(
                f"LoRA does not run with {axis} {workload.axes[axis]}; to spread the frozen "
                "weights over devices, use --dp with a framework's sharding."
            )
    if workload.from_step and not workload.resume:
        raise InputError("from_step needs a run to resume; add --resume RUN.")


def choose_device(workload: Workload, probe: Probe, local: bool) -> str:
    plugins = get_plugins()
    framework = workload.frameworks[0]
    seen = [name for name in probe.devices if name in plugins.devices]
    if workload.device == "auto" and seen:
        return max(seen, key=lambda name: plugins.devices[name].priority)
    device = plugins.device("cpu" if workload.device == "auto" else workload.device)
    if local and device.name not in seen:
        if problem := probe.unusable_devices.get(device.name):
            raise UnsupportedError(f"{framework} cannot use {problem}.")
        cause = probe.device_errors.get(device.name)
        variable = device.visibility_variable
        hint = f"check the driver, {variable} and that the framework is built for it"
        raise UnsupportedError(
            f"{framework} sees no {device.name} device"
            + (f": {cause}" if cause else f"; {hint}." if variable else ".")
        )
    return device.name


def unused_accelerators(probe: Probe) -> list[str]:
    """Why a framework that is left on the CPU cannot use each accelerator of this machine.

    Each completes "it cannot use ...". The framework's own reasons are the more exact.
    """
    if probe.unusable_devices:
        return list(probe.unusable_devices.values())
    if kind := probe.kind_without_plugin:
        return [f"this machine's {kind} device: bench needs a device plugin for it"]
    return other_accelerators()


def look_for_devices() -> dict[str, DeviceInfo]:
    """What this machine has, where there is no framework to ask."""
    return {name: info for name, each in get_plugins().devices.items() if (info := each.look())}


def look_for_driver_problems() -> dict[str, str]:
    """Devices that this machine has and that no program can reach, each with the reason."""
    problems = {name: each.driver_problem() for name, each in get_plugins().devices.items()}
    return {name: f"this machine's {name} devices: {why}" for name, why in problems.items() if why}


def check_fed(workload: Workload, data: DataSource) -> None:
    """A script is fed one file of tokens, which it cuts into samples itself."""
    name = workload.frameworks[0]
    samples = open_dataset(data).samples
    if workload.skip:
        raise UnsupportedError(f"{name} cannot skip steps.")
    if open_dataset(data).padded:
        raise UnsupportedError(f"{name} trains on a stream of tokens, not on padded samples.")
    if samples is not None and samples < workload.steps * workload.global_batch:
        raise UnsupportedError(
            f"{name} cannot wrap round the data's {samples:,} samples; lower --steps."
        )


def check_framework(framework: Framework[Any], job: Job[Any]) -> None:
    name = framework.name
    on_cpu = job.device.kind == "cpu"
    if job.workload.lora and framework.is_script(job.options):
        raise UnsupportedError(f"{name}'s script does not support LoRA (lora).")
    # Only a script that brings its own model gets this far with a feature that it does not name.
    features = set(_features(job.workload)) & framework.modes.keys()
    for mode in sorted(_modes(job.workload) | features | framework.uses(job)):
        label = (MODES | FEATURES).get(mode, mode.replace("_", " "))
        support = framework.modes.get(mode)
        if support is None:
            raise UnsupportedError(f"{name} does not support {label}.")
        if reason := support.no_cpu if on_cpu else support.no_gpu:
            raise UnsupportedError(
                f"{name} cannot run {label} on {job.device.name}: {reason.rstrip('.')}."
            )
    if job.workload.profile and framework.is_script(job.options):
        raise UnsupportedError(
            "--profile applies only to bench's own trainers; use the script's own flags for it."
        )
    for key in ("keep_memory", "pin_cores"):
        if getattr(job.workload, key) and (not on_cpu or framework.is_script(job.options)):
            raise UnsupportedError(f"{key} applies only to bench's own trainers on a CPU.")
    if job.workload.pp > 1:
        get_plugins().format_layout(name, job.layout, job.workload.pp)
    framework.check(job)


def _features(workload: Workload) -> list[str]:
    axes = [axis for axis, size in workload.axes.items() if size > 1 and axis in FEATURES]
    packing = ["pack"] if workload.pack else []
    adapters = ["lora"] if workload.lora else []
    profiling = ["profile"] if workload.profile else []
    return [*workload.model.features(workload.seq_len), *adapters, *axes, *packing, *profiling]


def _modes(workload: Workload) -> set[str]:
    asked = {
        **{axis: size > 1 for axis, size in workload.axes.items() if axis in MODES},
        workload.precision: workload.precision != DEFAULT_PRECISION,
        workload.optimizer.name: workload.optimizer.name != DEFAULT_OPTIMIZER,
        f"recompute_{workload.recompute}": workload.recompute != "none",
        "checkpoint": workload.checkpoint_every or workload.resume,
        "eval": workload.eval_every,
        "decay_all": workload.optimizer.decay_all,
    }
    return {mode for mode, wanted in asked.items() if wanted}


def check_device(workload: Workload, info: DeviceInfo | None) -> None:
    """Without `info` the ranks are elsewhere, and check their own devices."""
    if info is None:
        if workload.peak_tflops == "measure":
            raise UnsupportedError(
                "--peak-tflops measure times this machine; give the nodes' peak."
            )
        return
    name = workload.frameworks[0]
    label = info.model or workload.device
    if workload.arithmetic.base not in info.precisions:
        raise UnsupportedError(f"{name} has no {workload.precision} on {label}.")
    recipes = info.fp8_recipes
    if workload.fp8 and recipes is not None and workload.fp8.recipe not in recipes:
        remedy = f"fp8.recipe {' or '.join(recipes)}" if recipes else "--precision bf16"
        raise UnsupportedError(f"{label} has no {workload.fp8.recipe} fp8; use {remedy}.")
    if info.count is not None and workload.devices > info.count:
        axes = (f"{axis} {size}" for axis in DEVICE_AXES if (size := workload.axes[axis]) > 1)
        raise UnsupportedError(
            f"{' × '.join(axes)} needs {workload.devices} "
            f"devices, but {name} sees {info.count} ({label})."
        )
    if workload.peak_tflops == "measure" and info.count is not None:
        raise UnsupportedError(f"--peak-tflops measure times a CPU; give {label}'s as a number.")


def _least_bytes(workload: Workload) -> int:
    weight_and_gradient = 2 * FP32.bytes
    each_trained = weight_and_gradient + workload.optimizer.rule.state_bytes
    if workload.lora is None:
        return parameters(workload.model) * each_trained
    frozen = parameters(workload.model) * workload.arithmetic.bytes
    return frozen + adapter_parameters(workload.model, workload.lora) * each_trained


def check_host_memory(*workloads: Workload) -> None:
    """Refuse CPU runs whose fp32 weights, gradients and optimizer state alone cannot all fit."""
    plugins = get_plugins()
    needed = sum(
        _least_bytes(workload)
        for workload in workloads
        if plugins.launcher(workload.launcher).is_local(workload)
        and plugins.device(workload.device).kind == "cpu"
    )
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    if needed > total:
        what = workloads[0].model.name
        remedy = "--shrink, or fewer layers (--set model.layers=2)"
        if len(workloads) > 1:
            what = f"{len(workloads)} paired runs"
            remedy = "--no-paired, under which whole repeats alternate"
        raise UnsupportedError(
            f"training {what} takes at least {format_bytes(needed)}, and this "
            f"machine has {format_bytes(total)}; try {remedy}."
        )
