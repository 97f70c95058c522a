"""A small model, run for real on the CPU, to learn what the meta device cannot show."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench_specs.errors import UnsupportedError
from bench_specs.kit.any_model import building
from bench_specs.kit.any_model.seeding import find_seeding

_ROWS, _LENGTH = 2, 32
_NUDGE = 2.0**-23
"""A weight is moved by about one rounding."""
_LEAK = 1e-3
"""How far later tokens may move earlier logits, relative to them. Experts' batches round anew."""


class Untrainable(UnsupportedError):
    """The model runs, but not as bench needs it to."""


class Trial(NamedTuple):
    untrained: set[str]
    """The parameters that got no gradient."""
    magnification: float
    """How far the median tensor's gradient moves when the weights are nudged, in nudges."""


def seeded_model(keys: dict[str, Any]) -> Any:
    """On the CPU, with weights like those of a run."""
    model = building.build(keys)
    seeding = find_seeding(model)
    building.make_buffers(model)
    ties = building.tied_names(model)
    torch.default_generator.manual_seed(0)
    for name, parameter in list(model.named_parameters()):
        values = seeding.values.get(name)
        if values is None:
            mean, std = seeding.noise[name]
            values = torch.empty(parameter.shape).uniform_(-(3**0.5), 3**0.5) * std + mean
        building.set_tensor(model, name, nn.Parameter(values, parameter.requires_grad))
    building.tie(model, ties)
    return model


def random_tokens(model: Any) -> Tensor:
    length = min(_LENGTH, max(0, getattr(model.config, "max_position_embeddings", 0)) or _LENGTH)
    return torch.randint(model.config.vocab_size, (_ROWS, length + 1))


def run_trial(keys: dict[str, Any]) -> Trial:
    """Raises for a model that bench could not train or check."""
    model = seeded_model(keys)
    tokens = random_tokens(model)
    length = tokens.shape[1] - 1
    tokens[1, : length // 2] = tokens[0, : length // 2]
    calls: list[nn.Module] = []
    layers = building.layer_list(model)[1]
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: calls.append(module))

    logits, gradients = backward(model, tokens)
    if calls != list(layers):
        raise Untrainable("its forward pass does not run each layer once, in order")
    ours, theirs = logits[:, : length // 2]
    if (ours - theirs).norm() > _LEAK * ours.norm():
        raise Untrainable("its positions see later tokens, so it is no causal language model")

    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter * torch.empty_like(parameter).uniform_(-_NUDGE, _NUDGE)
    _, nudged = backward(model, tokens)
    moves = [(nudged[name] - each).norm() / each.norm() for name, each in gradients.items()]
    untrained = {name for name, _ in model.named_parameters()} - gradients.keys()
    return Trial(untrained, torch.stack(moves).nanmedian().item() / _NUDGE)


def backward(model: Any, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The logits, and the gradient of each parameter that got one."""
    model.zero_grad()
    logits = building.logits_of(model, tokens[:, :-1].contiguous())
    loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    if not loss.isfinite():
        raise Untrainable("its loss is not finite from the weights that it starts with")
    loss.backward()
    named = model.named_parameters()
    return logits.detach(), {name: each.grad for name, each in named if each.grad is not None}
