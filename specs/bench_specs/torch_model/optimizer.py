"""torch's optimizer for the model's parameters, set up as the workload says."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bench_specs.errors import UnsupportedError
from bench_specs.kit.torch_muon import MuonWithAdamW
from bench_specs.torch_model.names import find_parameter, is_expert_stack
from bench_specs.update_rules import UpdateRule
from bench_specs.workload import Workload


def make_optimizer(
    parameters: Mapping[str, nn.Parameter], workload: Workload, fused: bool = True
) -> torch.optim.Optimizer:
    """The optimizer for `parameters`, which are keyed as in the model's `named_parameters`.

    It leaves out the frozen ones.
    """
    spec = workload.optimizer
    # A fused kernel cannot mix plain tensors with DTensors, nor DTensors of two meshes.
    grouped: dict[tuple[UpdateRule, bool, Any], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in parameters.items():
        # The table is asked, and not the parameter, because a flat shard has lost its shape.
        tensor = find_parameter(workload.model, name, workload.lora).tensor
        if not tensor.frozen:
            mesh = getattr(parameter, "device_mesh", None)
            grouped[spec.rule.rule_for(tensor), spec.decays(tensor), mesh].append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": members, "weight_decay": spec.weight_decay if decays else 0.0}
        for (_, decays, _), members in grouped.items()
    ]
    match spec.name:
        case "sgd":
            return torch.optim.SGD(groups, spec.lr, foreach=True)
        case "adamw":
            return torch.optim.AdamW(groups, spec.lr, spec.betas, spec.eps, fused=fused)
        case "muon":
            for group, (rule, _, _) in zip(groups, grouped, strict=True):
                group |= {"use_muon": rule is spec.rule, "lr_factor": spec.lr_factor(rule)}
            return MuonWithAdamW(groups, spec, fused)
    raise UnsupportedError(f"the shared torch model has no optimizer for {spec.rule.label}.")


def muon_shapes(names: Iterable[str], workload: Workload) -> dict[str, tuple[int, ...]]:
    """The shapes before any sharding of those of these parameters that Muon updates."""
    model = workload.model
    shapes = {}
    for name in names:
        tensor, rows = find_parameter(model, name, workload.lora)
        if workload.optimizer.rule.rule_for(tensor).takes_whole_matrices:
            stack = [model.experts.count] if model.experts and is_expert_stack(name) else []
            shapes[name] = (*stack, len(rows), tensor.shape[0 if tensor.transposed else 1])
    return shapes


@torch.no_grad()
def clip_gradients(gradients: Sequence[Tensor], norm: Tensor, limit: float) -> None:
    """Scale local gradients as torch's `clip_grad_norm_` does, given the global `norm`.

    A `limit` of 0 turns clipping off.
    """
    if limit and gradients:
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_(list(gradients), factor.to(gradients[0]))


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """A group with a peak of its own, as Muon's is, follows the step's rate in proportion."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_factor", 1)


def step_optimizer(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Update the weights at this step's learning rate."""
    set_learning_rate(optimizer, lr)
    optimizer.step()
