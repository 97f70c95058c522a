"""Builds a rank's part of the shared torch model, in the form that its ZeRO stage takes."""

from typing import Any

import deepspeed
import torch

from bench_deepspeed.options import DeepSpeedOptions, casts_weights
from bench_deepspeed.versions import gather_whole
from bench_specs import Stage, TrainerContext, Weights
from bench_specs.torch_model import (
    Layer,
    RoutedExperts,
    Transformer,
    fill,
    load_router_biases,
    make_model,
    materialize,
)
from bench_specs.torch_model.fp8 import convert_to_fp8
from bench_specs.torch_support import DTYPES


def build_model(
    context: TrainerContext[DeepSpeedOptions],
    stage: Stage,
    device: torch.device,
    config: dict[str, Any],
) -> Transformer:
    job = context.job
    workload = job.workload
    model = make_model(workload, stage, device)
    model.balancing.averaged_over = workload.dp
    convert_to_fp8(model)
    dtype = DTYPES[workload.precision]
    if casts_weights(job):
        model.to(dtype)
    elif dtype != torch.float32 and not workload.lora:  # An adapter casts its own weights.
        model.autocast = dtype
    if job.options.zero == 3 and workload.model.implementation == "transformers":
        _load_and_partition_any_class(model, context.weights, config)
    elif job.options.zero == 3:
        _load_and_partition(model, context.weights, config)
        _choose_gathered_units(model, whole_layers=job.options.config is None)
    else:
        materialize(model, context.weights, device)
    return model


def _load_and_partition(model: Transformer, weights: Weights, config: dict[str, Any]) -> None:
    """A layer at a time, so that no rank ever holds the whole model."""
    units = {name: child for name, child in model.named_children() if child is not model.layers}
    units |= {f"layers.{index}": layer for index, layer in model.layers.items()}
    if model.tied:
        del units["lm_head"]
    for prefix, unit in units.items():
        unit.to_empty(device=model.device)
        for name, parameter in unit.named_parameters(prefix):
            fill(parameter, name, weights)
        deepspeed.zero.Init(module=unit, config_dict_or_path=config)
    model.tie()
    load_router_biases(model, weights)


def _load_and_partition_any_class(
    model: Transformer, weights: Weights, config: dict[str, Any]
) -> None:
    """A layer at a time, and then all that lies outside them.

    A layer is always gathered whole, since it may read a module's weights without calling it.
    """
    paths = {module: path for path, module in model.named_modules()}
    unloaded = set(model.parameters())
    for unit in (*model.layers.values(), model):
        for name, parameter in list(unit.named_parameters(paths[unit])):
            if parameter in unloaded:
                real = torch.empty_like(parameter, device=model.device)
                fill(real, name, weights)
                path, _, last = name.rpartition(".")
                filled = torch.nn.Parameter(real, parameter.requires_grad)
                model.get_submodule(path).register_parameter(last, filled)
        if unit is model:
            model.tie()
        else:
            gather_whole(unit, type(unit))
        deepspeed.zero.Init(module=unit, config_dict_or_path=config)
    load_router_biases(model, weights)


def _choose_gathered_units(model: Transformer, whole_layers: bool) -> None:
    """Left to itself, ZeRO 3 gathers each projection on its own, as it does for a user's config.

    The experts always go together, since they read their projections without calling them.
    """
    # ZeRO 3 takes a unit's backward pass to have ended when its input's gradient is ready. Under
    # LoRA the layers up to the first adapter have no such gradient, and so cannot be units.
    input_has_gradient = model.workload.lora is None
    for layer in model.layers.values():
        unit = Layer if whole_layers and input_has_gradient else RoutedExperts
        gather_whole(layer, unit)
        input_has_gradient |= any(each.requires_grad for each in layer.parameters())
