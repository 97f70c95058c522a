"""What must hold to train one of transformers' own model classes."""

import json
import math
from functools import cache
from importlib.util import find_spec
from typing import Any

from bench_specs import Framework, ModelSpec, UnsupportedError, Workload
from bench_specs.kit.any_model.messages import Answer, Question
from bench_specs.kit.any_model.own_configs import config_keys
from corecli.models.asking import ask_transformers


def check_transformers_class(workload: Workload, framework: Framework[Any]) -> None:
    model = workload.model
    if "transformers" not in framework.modes:
        lacking = "does not train transformers' own model classes"
        if model.trace:
            lacking = f"lacks the architecture {model.trace.model_type}, and {lacking}"
        raise UnsupportedError(f"{framework.name} {lacking}; use fsdp or deepspeed.")
    unsplit_axes = {axis: size for axis, size in workload.axes.items() if axis not in ("dp", "tp")}
    asked = {
        **{f"{axis} {size}": size > 1 for axis, size in unsplit_axes.items()},
        "pack": workload.pack,
        f"precision {workload.precision}": workload.precision not in ("fp32", "bf16"),
        f"optimizer {workload.optimizer.name}": workload.optimizer.name not in ("adamw", "sgd"),
        f"recompute {workload.recompute}": workload.recompute not in ("none", "full"),
    }
    if refused := [name for name, wanted in asked.items() if wanted]:
        raise UnsupportedError(
            f"transformers' own model classes do not run with {' or '.join(refused)} in bench."
        )
    config_keys(model)
    if workload.plugins.get(framework.name, {}).get("python"):
        return
    for package in ("transformers", "peft") if workload.lora else ("transformers",):
        if find_spec(package) is None:
            raise UnsupportedError(f"transformers' own model classes need `pip install {package}`.")
    if workload.tp > 1 and "tp" in framework.modes:
        _check_tp_plan(model, workload.tp)


def _check_tp_plan(model: ModelSpec, tp: int) -> None:
    answer = _asked_about_tp(model.config or json.dumps(config_keys(model)), model.name)
    kinds = model.trace.kinds if model.trace else ()
    heads = [model.kv_heads, *(each.kv_heads for kind in kinds for each in kind.attention)]
    if answer.largest_tp and (largest := math.gcd(answer.largest_tp, *heads)) % tp:
        raise UnsupportedError(
            f"tp {tp} cannot split {model.name}'s key heads and matrices evenly; "
            f"use a tp that divides {largest}."
        )
    if answer.why_no_tp:
        raise UnsupportedError(f"tp {tp} cannot split {model.name}: {answer.why_no_tp}; use dp.")


@cache
def _asked_about_tp(config: str, label: str) -> Answer:
    """`tune` checks many settings of one model."""
    return ask_transformers(Question(config=config, tp=True), label)
