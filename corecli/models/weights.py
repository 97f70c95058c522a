"""Initial weights: checked in the `bench` process, opened in each worker."""

import math
from typing import Any

from bench_specs import ModelSpec, Weights, Workload
from bench_specs.base import Spec


class WeightsSource(Spec):
    identity: dict[str, Any]
    """What decides the values, for `work_id`. Never a path."""
    tensors: dict[str, tuple[str, str]] | None = None
    """For pretrained weights: each parameter's file, and its key there."""


def prepare_weights(workload: Workload) -> WeightsSource:
    """Download and check pretrained weights. Seeded ones need no file and no network."""
    if workload.weights == "seeded":
        return WeightsSource(identity={"kind": "seeded", "seed": workload.seed})
    from corecli.models.pretrained import locate_tensors, sampled_digest

    tensors = locate_tensors(workload.model)
    size = sum(math.prod(stored.shape) for stored in tensors.values())
    return WeightsSource(
        identity={"kind": "pretrained", "size": size, "digest": sampled_digest(tensors)},
        tensors={name: (stored.file, stored.key) for name, stored in tensors.items()},
    )


def open_weights(source: WeightsSource, model: ModelSpec) -> Weights:
    if source.tensors is None:
        from corecli.models.seeded import SeededWeights

        return SeededWeights(model, source.identity["seed"])
    from corecli.models.pretrained import PretrainedWeights

    return PretrainedWeights(model, source.tensors)
