"""The manifest of a workload whose model is a `ModelSpec`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from bench_specs import TensorInfo, Workload, model_tensors
from bench_specs.update_rules import UPDATE_RULES, UpdateSettings
from corecli.results.manifest import PER_TENSOR, Manifest, SampledTensor, UpdateGroup

_FOR_ALL_EXPERTS = 2**17
"""A model may have tens of thousands of expert tensors, so they share this many samples."""
_FOR_WHOLE_MATRICES = 2**18
_LARGEST_WHOLE_MATRIX = 2**22
"""A model's smallest matrix may pass the budget before, up to this many elements."""
_SCORE_PARTS = {"q", "k", "q_norm", "k_norm", "q_a", "q_a_norm", "q_b"}


def workload_manifest(workload: Workload) -> Manifest:
    model = workload.model
    infos = model_tensors(model, workload.lora).values()
    expert_tensors = sum(info.expert is not None for info in infos)
    per_expert = min(PER_TENSOR, max(2, _FOR_ALL_EXPERTS // max(expert_tensors, 1)))
    whole = _whole_matrices(infos, workload)
    groups: dict[tuple[str, bool], int] = {}
    tensors = []
    for info in infos:
        group = None
        if not info.frozen:
            rule = workload.optimizer.rule.rule_for(info)
            group = groups.setdefault((rule.name, workload.optimizer.decays(info)), len(groups))
        samples = min(info.size, PER_TENSOR if info.expert is None else per_expert)
        tensor = _describe(info, samples, group, workload)
        if info.name in whole:
            tensor = replace(
                tensor, samples=info.size, matrices=len(info.parts), transposed=info.transposed
            )
        tensors.append(tensor)
    return Manifest(
        tensors=tuple(tensors),
        groups=tuple(_group(rule, decays, workload) for rule, decays in groups),
        layers=model.layers,
        precision=workload.precision,
        clip=workload.optimizer.clip,
        experts=model.experts.count if model.experts else 0,
        may_flip=may_flip(workload),
        rotary=model.family == "llama",
        split_by=tuple(axis for axis, size in workload.axes.items() if size > 1),
    )


def may_flip(workload: Workload) -> bool:
    experts = workload.model.routed_experts
    return bool(experts and experts.routing == "learned" and experts.active < experts.count)


def _whole_matrices(infos: Iterable[TensorInfo], workload: Workload) -> set[str]:
    """One of each kind of projection, the smallest first, from the first or the last layer."""
    kinds: dict[tuple[str, ...], list[TensorInfo]] = defaultdict(list)
    for info in infos:
        if workload.optimizer.rule.rule_for(info).takes_whole_matrices:
            kinds[info.parts].append(info)
    chosen: set[str] = set()
    elements = 0
    for number, kind in enumerate(sorted(kinds.values(), key=lambda kind: kind[0].size)):
        info = kind[-(number % 2)]
        elements += info.size
        if elements <= (_FOR_WHOLE_MATRICES if chosen else _LARGEST_WHOLE_MATRIX):
            chosen.add(info.name)
    return chosen


def _group(rule: str, decays: bool, workload: Workload) -> UpdateGroup:
    spec = workload.optimizer
    weight_decay = spec.weight_decay if decays else 0.0
    shared = UpdateSettings(spec.lr, *spec.betas, spec.eps, weight_decay)
    own = UPDATE_RULES[rule]
    return UpdateGroup(rule, own.own_settings(shared, spec.to_dict()), spec.lr_factor(own))


def _describe(
    info: TensorInfo, samples: int, group: int | None, workload: Workload
) -> SampledTensor:
    model = workload.model
    among_experts = info.layer is not None and model.has_experts(info.layer)
    routed = info.expert is not None or info.parts[0] in ("router", "mlp_norm")
    if model.trace:  # It does not say which norm feeds the experts.
        routed = info.stacked or info.role in ("router", "norm")
    return SampledTensor(
        name=info.name,
        shape=info.shape,
        samples=samples,
        group=group,
        layer=info.layer,
        role=info.role,
        expert=info.expert,
        follows_routing=among_experts and routed,
        zero_gradient=_has_zero_gradient(info, workload),
        fused_qkv_bias=info.kind == "bias" and info.parts == ("q", "k", "v"),
        tied=info.parts == ("embedding",) and model.tied,
        whole_under_tp=info.tp_dim is None,
    )


def _has_zero_gradient(info: TensorInfo, workload: Workload) -> bool:
    experts = workload.model.experts
    if info.role == "router" and experts and not workload.model.trace:
        return experts.active == 1 and experts.normalize and not experts.aux_loss
    # A lone token attends only to itself, whatever its scores are.
    return set(info.parts) <= _SCORE_PARTS and workload.seq_len == 1
