"""The keys that say how a watched script trains, and the refusal of what no key can say."""

from collections.abc import Iterator, Sequence
from typing import Any

from bench_specs import Result, Step, UnsupportedError
from bench_specs.precision import PRECISIONS
from corecli.audit.ranks import AuditedStep

_RULES = ("adamw", "sgd")
_SETTINGS = ("lr", "betas", "eps", "weight_decay")
_DECAYED_VECTORS = "optimizer.vectors_with_weight_decay"
_DECAY_EXCEPTIONS = {
    _DECAYED_VECTORS: "weight decay on {}; decay all tensors, or only the matrices",
    "optimizer.matrices_without_weight_decay": "no weight decay on {}; decay every matrix",
}


def refuse_inexpressible(result: Result, first: AuditedStep, steps: Sequence[Step]) -> None:
    if reasons := list(_of_the_run(result, first, steps)) or list(_of_the_training(result, first)):
        raise UnsupportedError(f"no workload can express the script's {'; '.join(reasons)}.")


def _of_the_run(result: Result, first: AuditedStep, steps: Sequence[Step]) -> Iterator[str]:
    models = first.ranks[0].models
    if first.split.divides_model:
        yield "model, which is divided among its ranks"
    elif result.work is None:
        yield "inputs, among which no tokens were seen"
    if len(models) > 1:
        yield f"{len(models)} models"
    elif models and models[0].config is None:
        yield f"model {models[0].name}, which has no transformers config"
    if steps[0].update != 1:
        yield f"resume at step {steps[0].update}, as the optimizer's state is not kept"
    if any(step.overflows for step in steps):
        yield "skipping of updates that overflowed"
    if any(step.lr is None for step in steps):
        yield "optimizer, which has no learning rate"


def _of_the_training(result: Result, first: AuditedStep) -> Iterator[str]:
    assert result.audit is not None
    assert result.watch is not None
    work = result.work or {}
    if result.watch.dropout:
        yield "dropout, whose masks differ between frameworks; turn it off"
    if result.known.precision not in PRECISIONS:
        yield f"precision {result.known.precision}"
    elif (master := (result.framework.dtypes or {}).get("master_weights", "float32")) != "float32":
        yield f"updating of weights in {master}; load the model in float32, and train in bf16"
    if work.get("optimizer.name") not in _RULES:
        yield f"optimizer {work.get('optimizer.name')}, where bench takes AdamW and plain SGD"
    if work.get("optimizer.momentum"):
        yield "momentum"
    if work.get("optimizer.name") == "sgd" and work.get("optimizer.weight_decay"):
        yield "weight decay under SGD"
    groups = [group.settings for group in first.ranks[0].groups]
    for option in ("amsgrad", "maximize"):
        if any(settings.get(option) for settings in groups):
            yield option
    for key in _SETTINGS:
        if len({repr(each[key]) for each in groups if each.get(key) or key == "lr"}) > 1:
            yield f"groups with different values of {key}"
    for key, text in _DECAY_EXCEPTIONS.items():
        if (patterns := work.get(key)) and not _decays_all(result, first):
            yield text.format(patterns[0] + " and others" * (len(patterns) > 1))
    if not first.clipping.is_single:
        yield "clipping, which is not of the whole gradient's norm"
    for name, check in result.audit.checks.items():
        if check.status == "allowed" or (check.status == "unchecked" and name == "loss_weights"):
            yield f"{name}, as {check.reason}"


def _decays_all(result: Result, first: AuditedStep) -> bool:
    """As `AdamW(model.parameters())` does, where any norm or bias is trained."""
    all_decay = all(group.settings.get("weight_decay") for group in first.ranks[0].groups)
    return all_decay and _DECAYED_VECTORS in (result.work or {})


def optimizer_keys(result: Result, first: AuditedStep, steps: Sequence[Step]) -> dict[str, Any]:
    work = result.work or {}
    rates = [step.lr or 0.0 for step in steps]
    keys = {"name": work["optimizer.name"], "lr": max(rates), "clip": work.get("optimizer.clip", 0)}
    if len(set(rates)) > 1:
        keys["rates"] = rates
    if keys["name"] == "adamw":
        keys |= {key: work.get(f"optimizer.{key}", 0) for key in ("betas", "eps", "weight_decay")}
    if _decays_all(result, first):
        keys["decay_all"] = True
    return keys
