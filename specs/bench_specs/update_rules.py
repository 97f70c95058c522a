"""The optimizers, each as a rule: its settings, the state that it keeps, and its replay.

A new optimizer is one more class in `UPDATE_RULES`. Every framework refuses it until it names it
in its `modes`. The replays compute on NumPy arrays, but importing this does not import NumPy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from bench_specs.muon import MOMENTUM, MuonScale
from bench_specs.precision import BF16, DEFAULT_PRECISION

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from bench_specs.sampling import Quantity
    from bench_specs.tensors import TensorInfo

    Floats = NDArray[np.float64]


@dataclass(frozen=True)
class UpdateSettings:
    """The values with which one step updates a group of tensors."""

    lr: float
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    clip_factor: float = 1.0
    """What clipping multiplies the gradient by."""
    muon_scale: MuonScale = "original"


@dataclass(frozen=True)
class Transition:
    """Sampled elements on both sides of one step. NaN stands for one that is not known."""

    count: int
    """How many steps have been trained, this one included."""
    old_weights: Floats
    weights: Floats
    old_state: tuple[Floats, ...]
    """In the order of the rule's `state`, as is the next."""
    state: tuple[Floats, ...]
    gradient: Floats
    """After clipping, as the trainer showed it."""
    clip_roundings: float
    """By how many roundings the usual formulas for clipping differ on this step."""


class UpdateRule(ABC):
    """How an optimizer updates a tensor."""

    name: str
    """As `optimizer.name` takes it."""
    label: str
    """As a sentence names it."""
    settings: tuple[str, ...] = ()
    """The keys under `optimizer` that it reads, beyond the learning rate and the clip."""
    defaults: Mapping[str, Any] = {}
    """Of those keys that no other rule has. A workload with another rule leaves them out."""
    lr_key: str = "lr"
    """The key that holds its peak learning rate."""
    state: tuple[Quantity, ...] = ()
    """What it keeps for each weight, in fp32."""
    precision: str = DEFAULT_PRECISION
    """That in which it works out an update. Two runs' curves agree no better than it allows."""
    takes_whole_matrices: bool = False
    """Whether a weight's step depends on the rest of its matrix. If so, `replay` leaves it NaN."""

    @property
    def state_bytes(self) -> int:
        """For each weight."""
        return 4 * len(self.state)

    def rule_for(self, tensor: TensorInfo) -> UpdateRule:
        """The rule that updates this tensor, for an optimizer that leaves some to another."""
        return self

    def own_settings(self, shared: UpdateSettings, keys: Mapping[str, Any]) -> UpdateSettings:
        """Given what the keys under `optimizer` mean to every rule, and those keys."""
        return shared

    def gradient(self, step: Transition, settings: UpdateSettings) -> Floats:
        """The gradient that was applied. A rule's state may tell it where the trainer did not."""
        return step.gradient

    @abstractmethod
    def replay(self, step: Transition, settings: UpdateSettings) -> list[Floats]:
        """What the weights, and then each part of the state, should be after the step."""

    @abstractmethod
    def rounded_sizes(self, step: Transition, settings: UpdateSettings) -> list[Floats]:
        """For each of those, the size of the terms whose rounding can move it."""


class Sgd(UpdateRule):
    """It has no momentum and no weight decay."""

    name = "sgd"
    label = "SGD"

    def replay(self, step: Transition, settings: UpdateSettings) -> list[Floats]:
        return [step.old_weights - settings.lr * step.gradient]

    def rounded_sizes(self, step: Transition, settings: UpdateSettings) -> list[Floats]:
        mean_weight = (abs(step.old_weights) + abs(step.weights)) / 2
        change = abs(step.weights - step.old_weights)
        return [mean_weight + change * (1 + step.clip_roundings)]


class AdamW(UpdateRule):
    name = "adamw"
    label = "AdamW"
    settings = ("betas", "eps", "weight_decay", "decay_all")
    state = ("first_moment", "second_moment")

    def gradient(self, step: Transition, settings: UpdateSettings) -> Floats:
        implied = (step.state[0] - settings.beta1 * step.old_state[0]) / (1 - settings.beta1)
        return first_known(step.gradient, implied)

    def replay(self, step: Transition, settings: UpdateSettings) -> list[Floats]:
        gradient = self.gradient(step, settings)
        old_first, old_second = step.old_state
        first = settings.beta1 * old_first + (1 - settings.beta1) * gradient
        second = settings.beta2 * old_second + (1 - settings.beta2) * gradient**2
        # From the run's own moments, so that their rounding does not count twice.
        mean = first_known(step.state[0], first) / (1 - settings.beta1**step.count)
        square = first_known(step.state[1], second) / (1 - settings.beta2**step.count)
        direction = mean / (abs(square) ** 0.5 + settings.eps)
        decayed = step.old_weights * (1 - settings.lr * settings.weight_decay)
        return [decayed - settings.lr * direction, first, second]

    def rounded_sizes(self, step: Transition, settings: UpdateSettings) -> list[Floats]:
        """Kernels hold the betas in fp32, so 1 − beta and the bias corrections are far coarser."""
        import numpy as np

        beta1, beta2 = settings.beta1, settings.beta2
        old_first, old_second = step.old_state
        gradient = abs(self.gradient(step, settings))
        weights = abs(step.old_weights) + abs(step.weights)
        corrections = sum(
            (1 + step.count * beta**step.count) / (1 - beta**step.count) for beta in (beta1, beta2)
        )
        # Decay and Adam's step can cancel, so the step's size is not just the change.
        decay = settings.lr * settings.weight_decay * weights
        step_size = abs(step.weights - step.old_weights) + decay
        first = abs(old_first) + gradient * (1 + step.clip_roundings * (1 - beta1))
        second = old_second + gradient**2 * (1 + 2 * step.clip_roundings * (1 - beta2))
        # A gradient that is read off the first moment carries that moment's rounding.
        from_first = 2 * gradient * first * (1 - beta2) / (1 - beta1)
        second += np.isnan(step.gradient) * from_first
        return [weights / 2 + step_size * corrections / 2, first, second]


class Muon(UpdateRule):
    """As `torch.optim.Muon` has it by default, on each projection of the layers apart."""

    name = "muon"
    label = "Muon"
    settings = (*AdamW.settings, "muon_lr", "muon_scale")
    defaults = {"muon_lr": 0.02, "muon_scale": "original"}
    lr_key = "muon_lr"
    state = ("first_moment",)
    precision = BF16.base
    takes_whole_matrices = True

    def own_settings(self, shared: UpdateSettings, keys: Mapping[str, Any]) -> UpdateSettings:
        return replace(shared, lr=keys["muon_lr"], beta1=MOMENTUM, muon_scale=keys["muon_scale"])

    def rule_for(self, tensor: TensorInfo) -> UpdateRule:
        return self if tensor.is_layer_matrix else UPDATE_RULES[AdamW.name]

    def gradient(self, step: Transition, settings: UpdateSettings) -> Floats:
        implied = (step.state[0] - settings.beta1 * step.old_state[0]) / (1 - settings.beta1)
        return first_known(step.gradient, implied)

    def replay(self, step: Transition, settings: UpdateSettings) -> list[Floats]:
        momentum = settings.beta1 * step.old_state[0] + (1 - settings.beta1) * step.gradient
        return [step.weights * float("nan"), momentum]

    def rounded_sizes(self, step: Transition, settings: UpdateSettings) -> list[Floats]:
        gradient = abs(step.gradient) * (1 + step.clip_roundings * (1 - settings.beta1))
        return [abs(step.weights), abs(step.old_state[0]) + gradient]


def first_known(preferred: Floats, other: Floats) -> Floats:
    import numpy as np

    return np.where(np.isnan(preferred), other, preferred)


UPDATE_RULES: dict[str, UpdateRule] = {rule.name: rule for rule in (AdamW(), Sgd(), Muon())}
DEFAULT_OPTIMIZER = "adamw"
"""Every framework has this one. Any other is a mode of its own name."""

if TYPE_CHECKING:
    OptimizerName = str
else:
    OptimizerName = Literal[tuple(UPDATE_RULES)]
