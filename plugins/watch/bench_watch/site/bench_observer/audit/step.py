"""One audited step: it hooks each module for the length of its call, and gathers what they show."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import torch
from torch import nn

from ..batches import Batch
from ..device import Host
from ..guard import audit_hook, guarded
from ..keeper import Keeper
from ..models import Model, Models
from ..process import runs_megatron
from .forward_pass import ForwardPass
from .parameters import Parameters
from .updates import Updates

_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")


class AuditedStep:
    def __init__(self, models: Models, device: Host, is_first: bool, keeper: Keeper | None) -> None:
        self._known_models = models
        self._device = device
        self._is_first = is_first
        self._models: list[Model] = []
        self._model_of: dict[nn.Module, Model] = {}
        self._parameters = Parameters(keeper)
        self._updates = Updates(self._parameters, self._models)
        self._passes: list[ForwardPass] = []
        self._current: ForwardPass | None = None
        self._passes_without_tokens = 0
        self._wrappers: set[str] = set()
        self._first_random_state = self._random_state = b""
        self._draws_random_numbers = False
        self.overflowed = False
        self.before_update = audit_hook("update", self._updates.before)
        self.after_update = audit_hook("update", self._updates.after)

    def begin_pass(self, batch: Batch | None) -> None:
        self._end_pass()
        self._device.wait_for(self._device.mark())  # For the batch's copy.
        if batch is None:
            self._passes_without_tokens += 1
            return
        self._current = ForwardPass(batch, runs_megatron(), self._is_first)
        self._current.may_probe = self._is_first and not self._passes
        self._passes.append(self._current)

    def reread_batch(self) -> None:
        self._device.wait_for(self._device.mark())
        if self._current:
            self._current.read_batch()

    def begin_backward(self, accumulates: bool) -> None:
        self._end_pass()
        self._parameters.backward_pass += accumulates
        self._parameters.accumulating = accumulates

    def watch_call(
        self, module: nn.Module, outermost: bool = False, recomputed: bool = False
    ) -> Any:
        """The hook goes first, so that it runs before FSDP or ZeRO shards the weights again."""
        if outermost:
            self._meet(self._known_models.whole_model(module))
            self._random_state = self._device.random_state()
            self._first_random_state = self._first_random_state or self._random_state
        kind = type(module).__name__
        if kind in _WRAPPERS or kind.startswith("FSDP"):
            self._wrappers.add("FSDP2" if kind.startswith("FSDP") else kind)
        if self._current and self._current.may_probe and _has_hooks(module, self._wrappers):
            self._current.may_probe = False
        hook = audit_hook("gradient", functools.partial(self._see_call, outermost, recomputed))
        return nn.Module.register_forward_hook(module, hook, prepend=True)  # TorchScript's refuses.

    def _meet(self, root: nn.Module) -> None:
        if root not in self._model_of:
            model = Model(root, self._known_models.number(root))
            self._models.append(model)
            self._model_of.update({m: model for m in model.slots if m not in self._model_of})

    def _see_call(
        self, outermost: bool, recomputed: bool, module: nn.Module, args: Any, output: Any
    ) -> None:
        model = self._model_of.get(module)
        if model:
            self._parameters.see(module, model, called=True)
        # A weight may be used with no call of its module: by a fused kernel, or in compiled code.
        if outermost or module._forward_pre_hooks:
            whole = self._known_models.whole_model(module) if outermost else module
            for each in whole.modules():
                if each in self._model_of:
                    self._parameters.see(each, self._model_of[each], called=False)
        if outermost:
            self._draws_random_numbers |= self._random_state != self._device.random_state()
        if self._current and not recomputed:
            if outermost and not model:
                model = self._model_of[self._known_models.whole_model(module)]
            if model:
                guarded("loss", self._current.see)(module, model, args, output)
            if outermost:
                guarded("attention", self._current.end_call)(output)

    def trained_batches(self) -> list[Batch]:
        """Not those of passes that no backward pass followed, such as a trial before the loop."""
        return [each.batch for each in self._passes if each.was_reached]

    def _end_pass(self) -> None:
        if self._current:
            self._current.end()
        self._current = None

    def remove_hooks(self) -> None:
        self._end_pass()
        self._parameters.remove_hooks()

    def record(self) -> dict[str, Any]:
        self.overflowed = self._parameters.overflowed()
        updates = self._updates
        used = self._parameters.used
        names = [slot.name for model in self._models for s in model.slots.values() for slot in s]
        return {
            "models": [model.describe() for model in self._models],
            "wrappers": sorted(self._wrappers),
            "tensor_parallel": self._parameters.tensor_parallel,
            "dropout": self._draws_random_numbers,
            "random_state": hashlib.sha256(self._first_random_state).hexdigest()[:16],
            "overflowed": self.overflowed,
            "tensors": [
                used[name].record(updates.findable(name))
                for name in dict.fromkeys(names)
                if name in used
            ],
            "passes": [each.record() for each in self._passes],
            "passes_without_tokens": self._passes_without_tokens,
            "groups": updates.groups,
            "held": sorted(updates.held),
            "updates": updates.records,
        }


def _has_hooks(module: nn.Module, wrappers: set[str]) -> bool:
    """Whether anything but torch's own kernels might run in a backward pass through this call.

    Sharding, checkpointing and offloading all work by hooks, which expect to run once.
    """
    saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return bool(
        wrappers - {"DistributedDataParallel"}
        or module._forward_hooks
        or module._forward_pre_hooks
        or saved_tensor_hooks is None
        or saved_tensor_hooks(True)
    )
