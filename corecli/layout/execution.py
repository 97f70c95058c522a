"""Asking a workload's framework how it would hold and run the model."""

from dataclasses import replace

from bench_specs import Execution, Job, PipelineLayout, Workload
from corecli.models.counting.likeness import likeness
from corecli.plugins.manager import get_plugins
from corecli.workload.job import framework_options

_TRANSFORMERS_NORM_BYTES = 4 + 2
"""In bf16, its RMSNorm keeps the input in fp32, and the normalised input in bf16."""
_TEXTBOOK = Execution(fused_attention=False, dropout=True, temporaries=False)
"""With no framework named: the transformer whose memory Korthikanti et al. count."""


def planned_device(workload: Workload) -> str:
    """A layout is planned for an accelerator unless the workload names its device."""
    return "cuda" if workload.device == "auto" else workload.device


def execution_of(workload: Workload, device: str, layout: PipelineLayout) -> Execution:
    """As the workload's framework states it; without one, the defaults."""
    if not workload.frameworks:
        return Execution()
    plugins = get_plugins()
    options = framework_options(workload)
    job = Job(workload, options, layout, plugins.device(device), planned_only=True)
    framework = plugins.framework(workload.frameworks[0])
    execution = framework.execution(job)
    model = workload.model
    if model.implementation == "bench" or "transformers" not in framework.modes:
        return execution
    fused_attention = model.trace is None or model.trace.fused_attention
    return as_in_transformers(replace(execution, fused_attention=fused_attention), workload)


def as_in_transformers(execution: Execution, workload: Workload) -> Execution:
    """With the layers of transformers' classes, which are made of plain operators."""
    model = likeness(workload.model)
    return replace(
        execution,
        fused_norms=model.family == "gpt2",
        unfused_norm_bytes=_TRANSFORMERS_NORM_BYTES if workload.arithmetic.is_mixed else 8,
        fused_activation=False,
        latent_values="view",
        composed_gelu=True,
        follows_tp_plan=True,
        keeps_sorted_answers=True,
        # Only DeepSeek's router and its kin compute in fp32.
        router_keeps_fp32=model.latent_attention is not None,
    )


def planned_execution(workload: Workload, device: str) -> Execution:
    """With no framework named, as the first that has options states it."""
    frameworks = get_plugins().frameworks
    names = workload.frameworks or tuple(name for name in workload.plugins if name in frameworks)
    if not names:
        return _TEXTBOOK
    model = workload.model
    stages = min(workload.pp * workload.vpp, model.layers + 2)
    layout = PipelineLayout.even(model.layers, stages, model.mtp_layers)
    return execution_of(workload.model_copy(update={"frameworks": names[:1]}), device, layout)
