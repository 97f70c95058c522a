"""The optimizer, clipping, and the sums of squares behind the global norms."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bench_fsdp.grid import Grid
from bench_fsdp.strategies.base import Part
from bench_fsdp.tensors import local
from bench_specs import OptimizerSpec
from bench_specs.torch_support import sum_of_squares


def make_optimizer(part: Part, spec: OptimizerSpec) -> torch.optim.Optimizer:
    # A fused kernel cannot mix plain tensors with DTensors, nor DTensors of two meshes.
    grouped: dict[tuple[bool, Any], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in part.parameters.items():
        # By name, since FSDP1's shards have lost their shapes.
        decayed = name.endswith("weight") and "norm." not in name
        grouped[decayed, getattr(parameter, "device_mesh", None)].append(parameter)
    groups = [
        {"params": parameters, "weight_decay": spec.weight_decay if decayed else 0.0}
        for (decayed, _), parameters in grouped.items()
    ]
    if spec.name == "sgd":
        return torch.optim.SGD(groups, spec.lr, foreach=True)
    return torch.optim.AdamW(groups, spec.lr, spec.betas, spec.eps, fused=True)


class Updater:
    """Updates this rank's parts. It never communicates: its sums are to be added over all ranks."""

    def __init__(self, parts: Sequence[Part], spec: OptimizerSpec, grid: Grid) -> None:
        self.optimizers = [make_optimizer(part, spec) for part in parts]
        self.parameters = [parameter for part in parts for parameter in part.parameters.values()]
        self._clip, self._device = spec.clip, grid.device
        # The parameters, by how many ranks hold each of their elements.
        self._by_copies: dict[int, list[nn.Parameter]] = defaultdict(list)
        stage_ranks = grid.mesh.size() // grid.size("pp")
        for part in parts:
            for name, parameter in part.parameters.items():
                # A tied head is listed only where it is a copy of another stage's embedding.
                if not (name == "lm_head.weight" and part.job.workload.model.tied):
                    self._by_copies[stage_ranks // part.pieces(parameter)].append(parameter)

    @torch.no_grad()
    def weight_squares(self) -> list[Tensor]:
        """This rank's terms of the squared parameter norm."""
        return [
            sum_of_squares(map(local, parameters), self._device) / copies
            for copies, parameters in self._by_copies.items()
        ]

    @torch.no_grad()
    def gradient_squares(self) -> list[Tensor]:
        """This rank's terms of the squared gradient norm."""
        terms = []
        for copies, parameters in self._by_copies.items():
            if not (gradients := _gradients(parameters)):
                continue
            if gradients[0].is_cpu:  # torch's own norm is inexact there.
                squares = sum_of_squares(gradients, gradients[0].device)
            else:
                squares = torch.stack(torch._foreach_norm(gradients)).square().sum()
            terms.append(squares / copies)
        return terms

    @torch.no_grad()
    def step(self, lr: float, grad_norm: Tensor) -> None:
        if self._clip and (gradients := _gradients(self.parameters)):
            # The factor of torch's clip_grad_norm_, applied to the shards directly.
            factor = (self._clip / (grad_norm + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_(gradients, factor.to(gradients[0]))
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()

    def state(self) -> list[Tensor]:
        """The optimizers' tensors."""
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        return [value for state in states for value in state.values() if torch.is_tensor(value)]


def _gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    # Under FSDP1 a parameter that lies wholly in other ranks' shards has no gradient.
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
