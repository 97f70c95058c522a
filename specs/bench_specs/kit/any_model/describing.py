"""The fields of a `ModelSpec` for one of transformers' models."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from bench_specs.errors import UnsupportedError
from bench_specs.kit.any_model import building, kinds
from bench_specs.kit.any_model.configs import Keys
from bench_specs.kit.any_model.tp_plans import planned_styles
from bench_specs.kit.any_model.tracing import AFTER, BEFORE, Tracer
from bench_specs.kit.any_model.trial import Trial
from bench_specs.trace import PlannedSplit, Trace, TracedPart, TracedTensor

_NO_LIMIT = 2**31 - 1
"""The `max_positions` of a model that states none."""
_ORDINARY_MAGNIFICATION = 20.0
"""Llama and most others magnify a nudge of their weights by less than this."""


def first_line(error: Exception) -> str:
    text = " ".join(str(error).split())[:200].rstrip(".")
    return text if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {text}"


def describe(keys: Keys, trial: Trial | None, problem: str | None) -> dict[str, Any]:
    """`trial` is of this model or of its shrunk twin. `problem` is why it cannot be trained."""
    # The experts' grouped product runs on the meta device only in bf16.
    model = building.build(keys, torch.bfloat16)
    config = model.config
    path, layers = building.layer_list(model)
    layer_kinds = kinds.layer_kinds(model)
    firsts = kinds.first_of_each(layer_kinds)
    like = [layer_kinds.index(kind) for kind in layer_kinds]
    fused_attention = config._attn_implementation != "eager"
    tracer = Tracer(model, like, planned_styles(model))
    parts = _Parts(model, tracer, path, trial)

    embedding = model.get_input_embeddings().weight
    names = [name for name, _ in model.named_parameters()]
    start = next(place for place, name in enumerate(names) if name.startswith(f"{path}."))
    after = [name for name in names[start:] if not name.startswith(f"{path}.")]
    traced = [parts.layer(index, layers[index]) for index in firsts]
    stacks = [each for part in traced for each in part.tensors if each.stacked]
    visited = kinds.visited_experts(config)
    if stacks and (visited is None or len({each.shape[0] for each in stacks}) > 1):
        raise UnsupportedError("its config does not say how many experts a token visits")
    why_uncounted = min(tracer.limits, key=tracer.limits.__getitem__, default=None)
    trace = Trace(
        model_type=config.model_type,
        layer_list=path,
        embedding=parts.part(BEFORE, "", names[:start], experts=0),
        kinds=tuple(traced),
        order=tuple(map(firsts.index, like)),
        head=parts.part(AFTER, "", after, experts=0),
        counted_up_to=min(tracer.limits.values(), default=None),
        why_uncounted=why_uncounted,
        fused_attention=fused_attention,
        kept_logits=tracer.kept_logits if len(embedding) != embedding.shape[1] else 0,
        sensitivity=_sensitivity(trial),
    )
    ties = building.tied_names(model)
    if any(name.startswith(f"{path}.") for name in ties):
        raise UnsupportedError("its layers share weights, which bench cannot count or shard")
    if parts.failure and trial is None:
        problem = problem or f"a forward pass that fails ({parts.failure})"
    attention = next((each for part in traced for each in part.attention), None)
    hidden = getattr(config, "hidden_size", embedding.shape[1])
    positions = getattr(config, "max_position_embeddings", None) or 0
    fields = {
        "family": "other",
        "implementation": "transformers",
        "vocab": len(embedding),
        "hidden": hidden,
        "layers": len(layers),
        "heads": attention.heads if attention else 1,
        "kv_heads": attention.kv_heads if attention else 1,
        "head_dim": attention.head_dim if attention else hidden,
        "ffn": _inner_width(traced, hidden, stacked=False) or hidden,
        "max_positions": positions if positions > 0 else _NO_LIMIT,
        "tied": bool(ties),
        "qk_norm": any(".q_norm." in each.name for part in traced for each in part.tensors),
        "unimplemented": [problem] if problem else [],
        "config": json.dumps(keys, sort_keys=True),
        "trace": trace.to_dict(),
    }
    if stacks:
        width = _inner_width(traced, hidden, stacked=True)
        fields["experts"] = {"count": stacks[0].shape[0], "active": visited, "ffn": width}
    return fields


class _Parts:
    """Runs the tracer, and sorts what it saw into the model's parts."""

    def __init__(self, model: Any, tracer: Tracer, path: str, trial: Trial | None) -> None:
        self._model = model
        self._tracer = tracer
        self._path = path
        self._untrained = {self._within_layer(name) for name in trial.untrained} if trial else set()
        self.failure = None
        try:
            tracer.run()
        except Exception as error:  # Such as an operator whose shapes depend on the data.
            self.failure = first_line(error)
            tracer.limits[f"it does not run on the meta device ({self.failure})"] = 0
            tracer.seen.clear()

    def layer(self, index: int, layer: nn.Module) -> TracedPart:
        experts = max(kinds.expert_count(module, path) for path, module in layer.named_modules())
        names = [name for name, _ in layer.named_parameters()]
        prefix = f"{self._path}.{index}."
        seen = self._tracer.seen[index]
        split = PlannedSplit(
            styles=tuple(
                (name.removeprefix(prefix), style)
                for name, style in self._tracer.styles.items()
                if name.startswith(prefix)
            ),
            saved_bytes=round(seen.split_bytes / self._tracer.length),
            attention=seen.splits_attention,
        )
        return self.part(index, prefix, names, experts).model_copy(update={"split": split})

    def part(self, place: int, prefix: str, names: Iterable[str], experts: int) -> TracedPart:
        seen = self._tracer.seen[place]
        return TracedPart(
            tensors=tuple(self._tensor(prefix, name, experts) for name in names),
            attention=tuple(seen.attention),
            other_flops=round(seen.other_flops / self._tracer.length),
            saved_bytes=round(seen.saved_bytes / self._tracer.length),
        )

    def _tensor(self, prefix: str, name: str, experts: int) -> TracedTensor:
        tracer = self._tracer
        parameter = self._model.get_parameter(prefix + name)
        path = (prefix + name).rpartition(".")[0]
        module = self._model.get_submodule(path)
        shape = tuple(parameter.shape)
        if not shape:
            raise UnsupportedError(f"{prefix}{name} is a scalar, which bench cannot shard")
        role = kinds.role_of(name, module, shape, experts)
        stacked = kinds.expert_count(module, path) == shape[0]
        if self.failure:
            frozen = self._within_layer(prefix + name) in self._untrained
            uses = int(role == "projection" and len(shape) > 1 + stacked and not frozen)
        else:
            frozen = parameter not in tracer.trained
            # Llama 4 runs every expert on every token, but only the chosen ones count.
            products = tracer.products[parameter] * (role != "router" and not frozen)
            uses = round(products / tracer.length / parameter.numel())
            uses = int(products > 0) if stacked else uses
        adaptable = module in tracer.called and uses > 0
        return TracedTensor(name, shape, role, uses, stacked, frozen, adaptable)

    def _within_layer(self, name: str) -> str:
        is_inside = name.startswith(f"{self._path}.")
        return name.removeprefix(f"{self._path}.").partition(".")[2] if is_inside else name


def _inner_width(parts: list[TracedPart], hidden: int, stacked: bool) -> int:
    """Of the widest MLP, or of an expert: that of the projection that leads back."""
    matrices = [
        each.shape[-2:]
        for part in parts
        for each in part.tensors
        if each.uses and each.stacked == stacked and len(each.shape) > 1
        if "attn" not in each.name and "attention" not in each.name
    ]
    if stacked:
        widths = (sum(shape) - hidden if hidden in shape else min(shape) for shape in matrices)
        return min(widths, default=hidden)
    return max((inputs for outputs, inputs in matrices if outputs == hidden), default=0)


def _sensitivity(trial: Trial | None) -> float:
    return max(1.0, round(trial.magnification / _ORDINARY_MAGNIFICATION, 1)) if trial else 1.0
