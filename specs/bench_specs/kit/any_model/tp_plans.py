"""How a model's own plan splits its layers for tensor parallelism."""

import math
import re
from typing import Any, Literal, get_args

from torch import nn

from bench_specs.errors import UnsupportedError
from bench_specs.kit.any_model.building import layer_list
from bench_specs.kit.any_model.kinds import expert_count

Style = Literal[
    "colwise",
    "colwise_gather_output",
    "rowwise",
    "rowwise_split_input",
    "replicated_with_grad_allreduce",
    "mla_kv_a_proj",
    "local_params",
]
"""Those of transformers' styles that bench can follow."""
_ON_SPLIT_FEATURES = ("q_norm", "k_norm", "act_fn")
"""These modules see only a rank's own features. Some plans forget to sum their gradients."""


def planned_styles(model: Any) -> dict[str, Style]:
    """The style of each module or parameter that the plan names within the layers.

    Routed experts are left out, so they stay whole, as those of bench's own architectures do.
    """
    path, layers = layer_list(model)
    modules = dict(layers.named_modules(prefix=path))
    experts = tuple(f"{name}." for name, each in modules.items() if expert_count(each, name))
    plan = model.tp_plan or {}
    styles = {}
    for name in (*modules, *dict(layers.named_parameters(path))):
        # The `unit_` styles differ only where tp does not divide the heads, which is refused.
        style = plan.get(re.sub(r"\.\d+\b", ".*", name), "replicate").removeprefix("unit_")
        if style != "replicate" and not f"{name}.".startswith(experts):
            styles[name] = style
    for name in [name for name, style in styles.items() if style == "colwise"]:
        for sibling in _ON_SPLIT_FEATURES:
            if (other := f"{name.rpartition('.')[0]}.{sibling}") in modules:
                styles.setdefault(other, "replicated_with_grad_allreduce")
    return styles


def largest_tp(model: Any) -> int:
    """Any tp that divides this cuts each of the plan's matrices into equal parts."""
    styles = planned_styles(model)
    if not styles:
        raise UnsupportedError(f"transformers has no tp plan for {type(model).__name__}'s layers")
    if unknown := sorted(set(styles.values()) - set(get_args(Style))):
        raise UnsupportedError(f"bench lacks the style {unknown[0]} of transformers' tp plan")
    return math.gcd(
        *(
            module.out_features if styles[name].startswith("colwise") else module.in_features
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) and "wise" in styles.get(name, "")
        )
    )
