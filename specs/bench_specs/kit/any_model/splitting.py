"""Tensor parallelism for one of transformers' own classes, by that class's plan.

The plan is carried out with torch's styles. transformers' own are private, and they sum a
replicated weight's whole gradient after each backward pass, which is wrong for micro-batches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from bench_specs.kit.any_model.building import set_tensor, tie, tied_names
from bench_specs.kit.any_model.tp_plans import Style, planned_styles
from bench_specs.kit.torch_tensor_parallel import sum_gradient_over_ranks


def split_by_plan(model: Any, mesh: DeviceMesh) -> None:
    """Split the layers as planned, and the vocabulary as for bench's own architectures."""
    ties = tied_names(model)
    parameters = dict(model.named_parameters())
    split = partial(parallelize_module, device_mesh=mesh, src_data_rank=None)
    linear_styles: dict[Style, ParallelStyle] = {
        "colwise": ColwiseParallel(),
        "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
        "rowwise": RowwiseParallel(),
        "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
    }
    for name, style in planned_styles(model).items():
        if name in parameters:  # Such as attention's sinks, of which each head has one.
            _distribute(model, name, mesh, Shard(0))
            continue
        module = model.get_submodule(name)
        if style in linear_styles:
            split(module, parallelize_plan=linear_styles[style])
            if style == "rowwise" and "shared" in name:
                # Llama 4 adds to its shared expert's output in place, which a view forbids.
                module.register_forward_hook(lambda _module, _inputs, output: output.clone())
        elif style == "mla_kv_a_proj":
            width = model.config.qk_rope_head_dim
            module.register_forward_hook(partial(_share_rotary_key, mesh, width))
        elif style == "local_params":
            module.forward = partial(_with_local_parameters, module, module.forward, None)
        else:
            # Each rank uses the module for its own heads, so its gradient is a term of a sum.
            for own, _ in list(module.named_parameters(recurse=False)):
                _distribute(module, own, mesh, Replicate())
            module.forward = partial(_with_local_parameters, module, module.forward, [Partial()])
    split(model.get_input_embeddings(), parallelize_plan=RowwiseParallel(input_layouts=Replicate()))
    split(model.get_output_embeddings(), parallelize_plan=ColwiseParallel(use_local_output=False))
    tie(model, ties)


def _distribute(module: nn.Module, name: str, mesh: DeviceMesh, placement: Placement) -> None:
    whole = module.get_parameter(name)
    placed = distribute_tensor(whole.detach(), mesh, [placement], src_data_rank=None)
    set_tensor(module, name, nn.Parameter(placed, whole.requires_grad))


def _with_local_parameters(
    module: nn.Module,
    forward: Callable[..., Any],
    gradients: list[Placement] | None,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Run `forward` on plain tensors. Without `gradients`, each is placed as its weight is."""
    held: dict[str, Any] = module._parameters
    placed = {name: each for name, each in held.items() if hasattr(each, "to_local")}
    held.update({name: each.to_local(grad_placements=gradients) for name, each in placed.items()})
    try:
        return forward(*arguments, **keywords)
    finally:
        held.update(placed)


def _share_rotary_key(
    mesh: DeviceMesh, width: int, _module: nn.Module, _inputs: Any, output: Tensor
) -> Tensor:
    """In latent attention, the projection's last columns go straight to every rank's heads."""
    latent, key = output[..., :-width], output[..., -width:]
    return torch.cat([latent, sum_gradient_over_ranks(mesh, key)], dim=-1)
