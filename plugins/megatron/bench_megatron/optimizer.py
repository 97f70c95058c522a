"""Megatron's optimizer, set up for bench's update rule."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.module import param_is_not_shared

from bench_megatron.versions import counts_on_this_tp_rank
from bench_specs import OptimizerSpec
from bench_specs.torch_support import sum_of_squares


class Master(NamedTuple):
    """The fp32 weights that this rank updates for one parameter."""

    tensor: torch.Tensor
    elements: slice | None
    """Under the distributed optimizer, the range of the flattened parameter that `tensor` holds."""


class Optimizer:
    """Megatron's `chain` of optimizers. Each of its `members` wraps an `inner` AdamW or SGD.

    There is one member, and a second for experts that are not replicated as the rest is.
    """

    def __init__(self, spec: OptimizerSpec, chunks: list[DistributedDataParallel]) -> None:
        config = OptimizerConfig(
            optimizer={"adamw": "adam", "sgd": "sgd"}[spec.name],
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
        self.members = [each for each in self.chain.chained_optimizers if each.optimizer]
        self.inner = [member.optimizer for member in self.members]
        self.updates = 0
        self.holds_gradient = False
        self._masters = self._find_masters(chunks)
        # Without Transformer Engine or Apex, Megatron falls back to torch's optimizers.
        self.torch_adamw = isinstance(self.inner[0], torch.optim.AdamW)
        for group in self._groups():
            # Megatron leaves this to its LR scheduler. Without it, norms and biases would decay.
            group["weight_decay"] = spec.weight_decay * (1 if spec.decay_all else group["wd_mult"])
            if self.torch_adamw:
                group["fused"] = True  # Transformer Engine's and Apex's are fused too.

    def _groups(self) -> list[dict[str, Any]]:
        return [group for inner in self.inner for group in inner.param_groups]

    def _find_masters(self, chunks: list[DistributedDataParallel]) -> dict[torch.Tensor, Master]:
        if not self.chain.config.use_distributed_optimizer:
            # In fp32 a parameter is its own master.
            return {
                parameter: Master(getattr(parameter, "main_param", parameter), None)
                for chunk in chunks
                for parameter in chunk.parameters()
                if parameter.requires_grad
            }
        masters = {}
        for member in self.members:
            parameters = chain(*member.model_fp32_groups, *member.model_float16_groups)
            shards = chain(*member.shard_fp32_groups, *member.shard_fp32_from_float16_groups)
            for parameter, shard in zip(parameters, shards, strict=True):
                own = member._get_model_param_range_map(parameter)["param"]
                masters[parameter] = Master(shard, slice(own.start, own.end))
        return masters

    def state_of(self, master: torch.Tensor) -> dict[str, torch.Tensor]:
        return next((inner.state[master] for inner in self.inner if master in inner.state), {})

    def master_of(self, parameter: torch.Tensor) -> Master | None:
        """None if the parameter is frozen, or if other replicas update all of it."""
        return self._masters.get(parameter)

    @torch.no_grad()
    def set_weights(self, values: Iterable[tuple[Any, torch.Tensor]]) -> None:
        """Set parameters, and their master copies from the same values, not from rounded ones."""
        for parameter, value in values:
            parameter.copy_(value)
            master = self.master_of(parameter)
            if master is not None and self.chain.config.bf16:
                own = value if master.elements is None else value.flatten()[master.elements]
                master.tensor.copy_(own)

    def allocate_state(self) -> None:
        """Make Adam's moments now: Megatron can neither save nor load an empty state."""
        if self.chain.config.optimizer == "adam":
            for member in self.members:
                member.init_state_fn(member.optimizer, self.chain.config)
        self.set_updates(0)

    def set_updates(self, updates: int) -> None:
        """Set the count behind Adam's bias correction, which Megatron does not always restore."""
        self.updates = updates
        if self.torch_adamw:
            for master in self.masters():
                self.state_of(master)["step"] = torch.tensor(float(updates), device=master.device)
        elif self.chain.config.optimizer == "adam":
            for group in self._groups():
                group["step"] = updates

    def step(self, lr: float) -> float:
        """Clip and update. Returns the global gradient norm before clipping."""
        for group in self._groups():
            group["lr"] = lr
        _, grad_norm, _ = self.chain.step()
        self.updates += 1
        self.holds_gradient = True
        return float(grad_norm)

    @contextmanager
    def before_clipping(self, callback: Callable[[], None]) -> Iterator[None]:
        """While open, `step` calls back once the gradients are reduced but not yet clipped."""

        def get_grad_norm() -> Any:
            callback()
            return type(self.chain).get_grad_norm(self.chain)

        self.chain.get_grad_norm = get_grad_norm
        try:
            yield
        finally:
            del self.chain.get_grad_norm

    def masters(self) -> list[torch.Tensor]:
        """The fp32 weights that this rank updates."""
        return [master.tensor for master in self._masters.values()]

    def state_tensors(self) -> Iterator[torch.Tensor]:
        for master in self.masters():
            yield from (value for key, value in self.state_of(master).items() if key != "step")

    def param_norm(self, device: torch.device) -> float:
        """Counts each weight once, by the same rules and ranks as Megatron's gradient norm."""
        total = torch.zeros((), dtype=torch.float64, device=device)
        for member in self.members:
            counted = (
                master
                for master in member.get_parameters()
                if param_is_not_shared(master) and counts_on_this_tp_rank(master, member)
            )
            squares = sum_of_squares(counted, device)
            dist.all_reduce(squares, group=member.get_grad_stats_parallel_group())
            total += squares
        return float(total.sqrt())
