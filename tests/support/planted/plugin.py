"""The framework `planted`. Its entry point is this module."""

from typing import Literal, get_args

from bench_specs import Framework, FrameworkInfo, FrameworkOptions, Package, Support, hookimpl

BENCH_API = 1

Bug = Literal[
    "unaveraged_gradients",
    "data_shifted",
    "rate_shifted",
    "layer_dropped",
    "no_mask",
    "wrong_rope",
    "no_clipping",
    "decay_on_norms",
    "no_decay",
    "adam_eps",
    "erf_gelu",
]


def bugs_of(family):
    """The bugs that a model of this family can have."""
    absent = {"gpt2": "wrong_rope", "llama": "erf_gelu"}[family]
    return [bug for bug in get_args(Bug) if bug != absent]


class PlantedOptions(FrameworkOptions):
    bug: Bug | None = None
    """What to get wrong, while reporting as if nothing were."""
    attention: Literal["fused", "plain"] = "fused"
    """torch's attention kernel, or a softmax written out."""
    adam: Literal["fused", "plain"] = "fused"
    """torch's AdamW kernel, or its loop over tensors."""
    bf16: Literal["whole", "autocast"] = "whole"
    """Compute everything in bf16, as Megatron and FSDP do, or only the matrix products."""


class Planted(Framework[PlantedOptions]):
    name = "planted"
    options = PlantedOptions
    requires = (Package("torch", ("torch",), "2.5"),)
    modes = {"bf16": Support(), "sgd": Support()}

    def probe(self):
        import torch

        return FrameworkInfo(version=torch.__version__)

    def runtime(self, kind):
        from bench_specs.torch_support import TorchRuntime

        return TorchRuntime(kind)

    def trainer(self, context):
        from .trainer import PlantedTrainer

        return PlantedTrainer(context.job.workload, context.job.options, context.weights)


@hookimpl
def bench_frameworks():
    return [Planted()]
