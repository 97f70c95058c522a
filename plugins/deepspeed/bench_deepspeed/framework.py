"""DeepSpeed as a bench framework: what it needs, and which modes it has."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from bench_deepspeed import versions
from bench_deepspeed.checks import refusals
from bench_deepspeed.config_review import ConfigReview
from bench_deepspeed.execution import execution
from bench_deepspeed.faults import FAULTS
from bench_deepspeed.options import DeepSpeedJob, DeepSpeedOptions, compiles
from bench_specs import (
    CodedWarning,
    Execution,
    FrameworkInfo,
    Package,
    Rank,
    Support,
    Trainer,
    TrainerContext,
    UnsupportedError,
    Workload,
)
from bench_specs.kit import torch_modes
from bench_specs.torch_framework import TorchFramework

_MODES = (
    *("bf16", "sgd", "dp", "pp", "recompute_full", "recompute_selective", "checkpoint", "eval"),
    *("qk_norm", "sliding_window", "yarn", "latent_attention", "pack", "lora"),
    *("experts", "shared_experts", "dense_layers", "sigmoid_routing"),
    *("profile", "transformers", "fp8", "muon", "recompute_per_op", "decay_all"),
)


class DeepSpeed(TorchFramework[DeepSpeedOptions]):
    name = "deepspeed"
    title = "DeepSpeed"
    options = DeepSpeedOptions
    requires = (
        Package("deepspeed", ("deepspeed",), versions.OLDEST, versions.TESTED),
        Package("torch", ("torch",), "2.11"),
    )
    faults = FAULTS
    modes = {
        **dict.fromkeys(_MODES, Support()),
        "sharded": Support(flags="--dp 2 --set deepspeed.zero=1"),
        "sharded_gradients": Support(flags="--dp 2 --set deepspeed.zero=2"),
        "sharded_parameters": Support(flags="--dp 2 --set deepspeed.zero=3"),
        "cpu_offload": Support(flags="--dp 2 --set deepspeed.offload=true"),
        "fused_kernels": Support(),
        "compile": Support(),
    }

    def uses(self, job: DeepSpeedJob) -> set[str]:
        sharded_stage = job.options.zero if job.workload.dp > 1 else 0
        used = {
            "sharded": sharded_stage >= 1,
            "sharded_gradients": sharded_stage >= 2,
            "sharded_parameters": sharded_stage == 3,
            "cpu_offload": job.options.offload,
            "compile": compiles(job),
        }
        return {mode for mode, wanted in used.items() if wanted}

    def tuning_choices(self, workload: Workload, devices_per_node: int) -> list[dict[str, Any]]:
        return [{"zero": stage} for stage in (1, 0, 2, 3)] if workload.dp > 1 else [{}]

    def execution(self, job: DeepSpeedJob) -> Execution:
        return execution(job)

    def check(self, job: DeepSpeedJob) -> None:
        if reason := next(refusals(job), None):
            raise UnsupportedError(reason)

    def warnings(self, job: DeepSpeedJob) -> Iterable[CodedWarning]:
        return [*ConfigReview(job).warnings(), *torch_modes.warnings(job)]

    def environment(self, job: DeepSpeedJob, rank: Rank) -> Mapping[str, str]:
        """Left to itself, DeepSpeed takes any accelerator that it finds, in a CPU run too."""
        own = {"DS_ACCELERATOR": job.device.kind, "LOCAL_RANK": str(rank.local_rank)}
        return own | versions.cpu_variables(job)

    def preload(self, job: DeepSpeedJob) -> None:
        import_module("bench_deepspeed.trainer")
        if job.workload.model.implementation == "transformers":
            import_module("bench_specs.torch_model.transformers_model")
        import_module("torch._dynamo")  # torch's optimizers import it as they are made.
        if job.workload.fp8:
            import_module("torchao.float8")

    def probe(self) -> FrameworkInfo:
        return versions.describe_build(import_module("deepspeed"))

    def trainer(self, context: TrainerContext[DeepSpeedOptions]) -> Trainer[Any]:
        from bench_deepspeed.trainer import DeepSpeedTrainer

        return DeepSpeedTrainer(context)
