"""Megatron's optimizer, set up for bench's update rule."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared

from bench_specs import OptimizerSpec
from bench_specs.torch_support import sum_of_squares


class Optimizer:
    """Three layers deep: Megatron's chain, its one optimizer, and the AdamW or SGD inside that."""

    def __init__(self, spec: OptimizerSpec, chunks: list[DistributedDataParallel]) -> None:
        config = OptimizerConfig(
            optimizer="adam" if spec.name == "adamw" else "sgd",
            lr=spec.lr,
            weight_decay=spec.weight_decay,
            adam_beta1=spec.betas[0],
            adam_beta2=spec.betas[1],
            adam_eps=spec.eps,
            sgd_momentum=0.0,
            clip_grad=spec.clip,
            bf16=chunks[0].config.bf16,
            params_dtype=chunks[0].config.params_dtype,
            use_distributed_optimizer=chunks[0].ddp_config.use_distributed_optimizer,
        )
        self.chain = get_megatron_optimizer(config, chunks, use_gloo_process_groups=False)
        (self.megatron,) = self.chain.chained_optimizers
        self.inner = self.megatron.optimizer
        self.updates = 0
        # Without Transformer Engine or Apex, Megatron falls back to torch's optimizers.
        self.torch_adamw = isinstance(self.inner, torch.optim.AdamW)
        for group in self.inner.param_groups:
            # Megatron leaves this to its rate scheduler; without it, norms and biases decay.
            group["weight_decay"] = spec.weight_decay * group["wd_mult"]
            if self.torch_adamw:
                group["fused"] = True  # As the optimizers that it stands in for are.

    @torch.no_grad()
    def set_weights(self, values: Iterable[tuple[Any, torch.Tensor]]) -> None:
        """Set parameters, and their master copies from the same values, not from rounded ones."""
        for parameter, value in values:
            parameter.copy_(value)
            master = getattr(parameter, "main_param", None)
            if master is not None and self.chain.config.use_distributed_optimizer:
                own = self.megatron._get_model_param_range_map(parameter)["param"]
                master.copy_(value.flatten()[own.start : own.end])
            elif master is not None:
                master.copy_(value)

    def allocate_state(self) -> None:
        """Make Adam's moments now: Megatron can neither save nor load an empty state."""
        if self.chain.config.optimizer == "adam":
            self.megatron.init_state_fn(self.inner, self.chain.config)
        self.set_updates(0)

    def set_updates(self, updates: int) -> None:
        """Set the count behind Adam's bias correction, which Megatron does not always restore."""
        self.updates = updates
        if self.torch_adamw:
            for master, state in self.inner.state.items():
                state["step"] = torch.tensor(float(updates), device=master.device)
        elif self.chain.config.optimizer == "adam":
            for group in self.inner.param_groups:
                group["step"] = updates

    def step(self, lr: float) -> float:
        """Clip and update. Returns the global gradient norm before clipping."""
        for group in self.inner.param_groups:
            group["lr"] = lr
        _, grad_norm, _ = self.chain.step()
        self.updates += 1
        return float(grad_norm)

    def masters(self) -> list[torch.Tensor]:
        """The fp32 weights that this rank updates."""
        return list(self.megatron.get_parameters())

    def state_tensors(self) -> Iterator[torch.Tensor]:
        for state in self.inner.state.values():
            yield from (value for key, value in state.items() if key != "step")

    def param_norm(self, device: torch.device) -> float:
        """Counts each weight once by the rules, and over the ranks, of Megatron's gradient norm."""
        squares = sum_of_squares(
            (
                master
                for master in self.masters()
                if param_is_not_shared(master) and param_is_not_tensor_parallel_duplicate(master)
            ),
            device,
        )
        dist.all_reduce(squares, group=self.megatron.get_grad_stats_parallel_group())
        return float(squares.sqrt())
