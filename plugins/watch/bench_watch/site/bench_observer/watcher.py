"""Follows the script from step to step.

A step is over only when the next forward pass begins, because ZeRO and scripts with several
optimizers update more than once in a step. That is also where a script is stopped.
"""

from __future__ import annotations

import itertools
import multiprocessing.util
import sys
import threading
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import nn

from .audit.step import AuditedStep
from .batches import Batch, argument_names, by_name, find_tokens, tensors_in
from .device import Host, copy_to_host, device_of
from .guard import guarded, in_backward, take_errors
from .keeper import Keeper
from .models import Models
from .process import describe_process
from .records import Records
from .steps import Step
from .timeline import (
    BACKWARD,
    COMMUNICATION,
    FORWARD,
    MORE_FORWARD,
    OBSERVING,
    OPTIMIZER,
    OWN_CODE,
    Timeline,
)
from .turns import TurnTaker

_MOST_AUDITED_PASSES = 2048
"""Past this many passes with no update, the audit lets go of what it has gathered."""
_WRITING_INTERVAL = 0.25
"""Seconds. Short steps are counted and written several at a time, which costs far less."""


class Entered(NamedTuple):
    """A module's call that is under way."""

    hook: Any
    outermost: bool


class Watcher:
    def __init__(self, records: Records) -> None:
        self.resting = False
        """While this is true, modules are called as if there were no observer."""
        self._records = records
        self._request = records.request()
        self._default_seed = torch.initial_seed()
        self._models = Models()
        self._argument_names: weakref.WeakKeyDictionary[nn.Module, list[str] | None]
        self._argument_names = weakref.WeakKeyDictionary()
        self._learners: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()

        self._thread: int | None = None
        """The thread that trains. Nothing is timed or counted before its first training pass."""
        self._device = Host(torch.device("cpu"))
        self._timeline = Timeline(self._device)
        self._step = Step(1)
        self._unwritten: deque[Step] = deque()
        self._last_written = 0.0
        self._audit: AuditedStep | None = None
        self._audits_owed: int = self._request["audit_steps"]
        self._in_module = False
        self._in_backward = False
        self._pass_root: int | None = None
        """The id of the module that began the latest forward pass, until its backward pass."""
        self._batch: Batch | None = None
        """That of the latest forward pass."""
        self._may_be_evaluating = False
        self._loss: torch.Tensor | None = None
        self._regular_pauses = {"evaluation", "reference", "saving"}
        self._compiled_graphs = 0
        self._turns = TurnTaker(self._request.get("turns"))
        self._turn_of_step = 0
        folder = self._request.get("keeps")
        self.keeper = Keeper(folder, self._request["kept_steps"]) if folder else None
        self._stopped = False
        self._finished = False

    # Forward passes

    def note_parent(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if self._thread is None:
            self._models.note_parent(parent, name, child)

    def enter_module(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Entered | None:
        if in_backward():  # Recomputation.
            hook = self._audit and self._audit.watch_call(module, recomputed=True)
            return Entered(hook, outermost=False) if hook else None
        if self._thread not in (None, threading.get_ident()) or torch._C._get_tracing_state():
            return None
        if self._in_module:
            return Entered(self._audit and self._audit.watch_call(module), outermost=False)
        if (names := self._names_if_model(module)) is None or self._device.is_capturing():
            return None
        trains = torch.is_grad_enabled() and self._can_learn(module, args, kwargs)
        if trains and self._step.number == 1 and not self._step.updates:
            self._start_on(device_of([*tensors_in([args, kwargs]), *module.parameters()]))
        if self._thread is None:
            return None
        self._close_finished_step()
        hook = None
        if trains:
            self._enter_training_call(module, names, args, kwargs)
            hook = self._audit and self._audit.watch_call(module, outermost=True)
        else:
            evaluates = module in self._trained and not module.training
            self.note_pause("evaluation" if evaluates else "reference")
            self._timeline.enter(FORWARD)
        self._in_module = True
        self.resting = not hook
        return Entered(hook, outermost=True)

    def leave_module(self, entered: Entered) -> None:
        if entered.hook:
            entered.hook.remove()
        if entered.outermost:
            self._in_module = self.resting = False
            self._timeline.leave()

    def _names_if_model(self, module: nn.Module) -> list[str] | None:
        """None for a module with no weights, such as a loss or a transform of the data."""
        if module not in self._argument_names:
            has_weights = next(module.parameters(), None) is not None
            self._argument_names[module] = argument_names(module) if has_weights else None
        return self._argument_names[module]

    def _can_learn(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A frozen teacher or encoder may be called with gradients on, and is still not trained."""
        if module not in self._learners:
            weights = self._models.whole_model(module).parameters()
            inputs = tensors_in([args, kwargs])
            if not any(each.requires_grad for each in itertools.chain(inputs, weights)):
                return False
            self._learners.add(module)
        return True

    def _enter_training_call(
        self, module: nn.Module, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        named = by_name(names, args, kwargs)
        tokens = find_tokens(named)
        if self._pass_root not in (None, id(module)):
            # A script that embeds its tokens itself gives their mask to a later module.
            earlier = self._batch if tokens is None else None
            if earlier and earlier.add_arguments(named) and self._audit:
                self._audit.reread_batch()
            self._timeline.enter(MORE_FORWARD)
            return
        if self._may_be_evaluating:
            self._take_back_pass()
        batch = self._batch = None if tokens is None else Batch(tokens, named)
        if self.keeper:
            self.keeper.note_batch(batch, kwargs, self._step.number)
        self._pass_root = id(module)
        self._may_be_evaluating = bool(batch) and not module.training and module in self._trained
        if module.training:
            self._trained.add(module)
        self._step.passes += 1
        if self._step.passes > _MOST_AUDITED_PASSES:
            self._drop_audit()
        elif batch:
            self._step.batches.append(batch)
        if self._audit:
            self._audit.begin_pass(batch)
        self._timeline.enter(FORWARD)
        self._timeline.note_training_pass()

    def _take_back_pass(self) -> None:
        """No backward pass followed it, so the script was evaluating and left out `no_grad`."""
        self._step.passes -= 1
        del self._step.batches[-1:]
        self.note_pause("evaluation")
        if not self._step.passes:
            self._timeline.forget_training_pass()

    def _start_on(self, device: Host) -> None:
        """It starts again if the script tried its model on the CPU, and has now moved it."""
        if self._thread is not None and device.device.type in ("cpu", self._device.device.type):
            return
        self._thread = threading.get_ident()
        self._device = device
        self._pass_root = None
        self._timeline = Timeline(self._device)
        self._seeded = torch.initial_seed() != self._default_seed
        self._step = Step(1)
        self._begin_audit()
        # A process that `multiprocessing` forked ends without running `atexit`.
        multiprocessing.util.Finalize(None, guarded("steps", self.finish), exitpriority=0)

    # Backward passes

    def note_loss(self, loss: Any) -> None:
        """The first to be told before a backward pass is the script's own, with no loss scale."""
        if self._loss is None and isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._loss = None if self._device.is_capturing() else copy_to_host(loss)

    def enter_backward(self, roots: Any, accumulates: bool) -> bool:
        if self._in_backward or self._in_module or not self.enter(BACKWARD):
            return False
        if accumulates:
            for root in tensors_in(roots)[:1]:
                self.note_loss(root)
            if self._loss is not None and self._step.passes <= _MOST_AUDITED_PASSES:
                self._step.losses.append(self._loss)
            self._step.backward_passes += 1
        if self._audit:
            self._audit.begin_backward(accumulates)
        self._in_backward = True
        self._may_be_evaluating = False
        self.resting = not self._audit
        return True

    def leave_backward(self, _call: object) -> None:
        self._in_backward = self.resting = False
        self._pass_root = self._loss = None
        self.leave()

    # Updates

    def note_clip(self, limit: Any, norm: Any) -> None:
        if len(self._step.clips) < _MOST_AUDITED_PASSES:
            self._step.note_clip(limit, norm)

    def note_scaler_update(self, scaler: Any) -> None:
        """A loss scaler that met an overflow has skipped the update, so the step starts again."""
        skipped = self._step
        if scaler.is_enabled() and skipped.backward_passes and not skipped.updates:
            self._step = Step(skipped.number)
            self._step.overflows = skipped.overflows + 1
            self._timeline.restart()
            self._begin_audit()

    def enter_update(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        if has_closure and not self._in_backward:
            self._close_finished_step()
        self.enter(OPTIMIZER)
        if self._audit and not has_closure:
            self._audit.before_update(optimizer)

    def enter_closure(self, _call: object) -> bool:
        self.enter(OWN_CODE)
        return True

    def leave_closure(self, optimizer: torch.optim.Optimizer) -> None:
        self.leave()
        if self._timeline.activity != OPTIMIZER:  # The timeline began inside the first closure.
            self.enter(OPTIMIZER)
        if self._audit:
            self._audit.before_update(optimizer)

    def leave_update(self, optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        if self._is_following():
            if self._audit:
                self._audit.after_update(optimizer)
            self._step.note_update(optimizer)
            self._pass_root = None
            self._may_be_evaluating = False
            self._timeline.note_update()
            self._timeline.leave()

    # Anything else that the script does

    def enter(self, activity: str) -> bool:
        if following := self._is_following():
            self._timeline.enter(activity)
        return following

    def enter_collective(self, _call: object) -> bool:
        """Inside a pass or an update, it belongs to that."""
        return self._timeline.activity == OWN_CODE and self.enter(COMMUNICATION)

    def leave(self, _call: object = None) -> None:
        self._timeline.leave()

    def note_pause(self, kind: str) -> None:
        """After an update, it belongs to the next step, which `_close_step` sees to."""
        if self._step.updates:
            self._step.fields.setdefault("later_pauses", set()).add(kind)
        else:
            self._step.pauses.add(kind)

    def _is_following(self) -> bool:
        """An optimizer may run inside the backward pass, on a thread of autograd's."""
        ours = self._thread == threading.get_ident() or self._in_backward
        return ours and not self._device.is_capturing()

    # From one step to the next

    def _close_finished_step(self) -> None:
        if self._step.updates:
            self._close_step()
        if self._turns.address and self._turn_of_step < self._step.number:
            self._await_turn()
        if self._step.number > (self._request.get("steps") or sys.maxsize):
            self._stopped = True
            self.finish()
            raise SystemExit(0)

    def _await_turn(self) -> None:
        """The step's first batch has been loaded by now, and that time stays in the step."""
        self._turn_of_step = self._step.number
        self._timeline.enter(OBSERVING)
        try:
            self._device.wait_for(self._device.mark())
            self._turns.wait()
        finally:
            self._timeline.leave()

    def _close_step(self) -> None:
        step, self._step = self._step, Step(self._step.number + 1)
        self._step.pauses = step.fields.pop("later_pauses", set())
        # What comes in every step, as DPO's reference does, is part of the training.
        if step.number > 1:
            self._regular_pauses &= step.pauses
        paused = bool(step.pauses - self._regular_pauses)
        step.changes = self._timeline.take_step(without_lead=paused)
        graphs, self._compiled_graphs = self._compiled_graphs, _compiled_graphs()
        step.fields.update(
            paused=paused, compiled=graphs != self._compiled_graphs, memory=self._device.memory()
        )
        self._unwritten.append(step)
        if step.number == 1:
            self._records.write(kind="process", **describe_process(self._device, self._seeded))
        audit = self._audit
        writes = audit is not None or step.ended > self._last_written + _WRITING_INTERVAL
        if writes:
            self._timeline.enter(OBSERVING)
        try:
            if audit:
                step.fields["audit"] = guarded("steps", audit.record)()
                step.batches = audit.trained_batches() or step.batches
                self._audits_owed -= not audit.overflowed
            step.fields["errors"] = take_errors()
            self._begin_audit()
            if writes:
                self._last_written = step.ended
                self._write_steps(wait=audit is not None)
        finally:
            if writes:
                self._timeline.leave()

    def _write_steps(self, wait: bool) -> None:
        while self._unwritten:
            marks = [change.mark for change in self._unwritten[0].changes[-1:]]
            for mark in marks if wait else ():
                self._device.wait_for(mark)
            if not all(map(self._device.has_reached, marks)):
                return
            step = self._unwritten.popleft()
            if self.keeper:
                guarded("steps", self.keeper.keep_samples)(step)
            self._records.write(kind="step", **step.record(self._device))

    def _begin_audit(self) -> None:
        self._drop_audit()
        number = self._step.number
        if self._audits_owed > 0 or (self._request["audits_later"] and _is_later_audit(number)):
            keeper = self.keeper if number == 1 else None
            self._audit = AuditedStep(self._models, self._device, number == 1, keeper)

    def _drop_audit(self) -> None:
        if self._audit:
            self._audit.remove_hooks()
        self._audit = None

    def after_fork(self) -> None:
        """The child of a process that trains is a loader's worker, with no steps of its own."""
        if self._thread is not None:
            self._thread = -1
            self._audit = None
            self.resting = self._finished = True

    def finish(self) -> None:
        if self._finished or self._thread is None:
            return
        self._finished = True
        try:
            if self._step.updates:
                self._close_step()
            self._drop_audit()
            self._write_steps(wait=True)
        finally:
            self._records.write(
                kind="end", stopped=self._stopped, passes=self._step.passes, errors=take_errors()
            )


def _is_later_audit(step: int) -> bool:
    """Steps 16, 64, 256 and so on: a few, however long the run."""
    return step in (4**power for power in range(2, 16))


def _compiled_graphs() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters.get("stats", {}).get("unique_graphs", 0)) if utils else 0
