"""torch as a bench framework: what it needs, and which modes it has."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from bench_fsdp.checks import refusals
from bench_fsdp.execution import execution
from bench_fsdp.faults import FAULTS
from bench_fsdp.options import (
    FsdpJob,
    FsdpOptions,
    compiles,
    reshards_after_forward,
    shard_size,
    strategy,
    syncs_every_micro_batch,
)
from bench_fsdp.tuning import tuning_choices
from bench_specs import (
    MODES,
    CodedWarning,
    Execution,
    FrameworkInfo,
    Support,
    Trainer,
    TrainerContext,
    UnsupportedError,
    Workload,
)
from bench_specs.kit import torch_modes
from bench_specs.torch_framework import TorchFramework

_FEATURES = (
    *("profile", "transformers", "fp8", "muon", "recompute_per_op", "decay_all"),
    *("qk_norm", "sliding_window", "yarn", "latent_attention", "cp", "lora", "pack"),
    *("experts", "shared_experts", "dense_layers", "sigmoid_routing", "ep"),
)
_SHARDING_MODES = ("sharded", "sharded_gradients", "sharded_parameters")


class Fsdp(TorchFramework[FsdpOptions]):
    name = "fsdp"
    title = "FSDP"
    options = FsdpOptions
    faults = FAULTS
    modes = {
        **dict.fromkeys((*MODES, *_FEATURES, "compile"), Support()),
        **dict.fromkeys(_SHARDING_MODES, Support(flags="--dp 2")),
        "sequence_parallel": Support(flags="--tp 2 --set fsdp.sequence_parallel=true"),
        "cpu_offload": Support(flags="--dp 2 --set fsdp.cpu_offload=true"),
        "fsdp1_cpu_offload": Support(
            no_cpu="FSDP1's offload needs an accelerator's pinned memory; use fsdp.strategy=fsdp2"
        ),
    }

    def uses(self, job: FsdpJob) -> set[str]:
        options = job.options
        sharded = shard_size(job) > 1
        used = {
            "sharded": sharded,
            "sharded_gradients": sharded and syncs_every_micro_batch(job),
            "sharded_parameters": sharded and reshards_after_forward(job),
            "sequence_parallel": options.sequence_parallel,
            "cpu_offload": options.cpu_offload,
            "fsdp1_cpu_offload": options.cpu_offload and options.strategy == "fsdp1",
            "compile": compiles(job),
        }
        return {mode for mode, wanted in used.items() if wanted}

    def tuning_choices(self, workload: Workload, devices_per_node: int) -> list[dict[str, Any]]:
        return tuning_choices(workload, devices_per_node)

    def execution(self, job: FsdpJob) -> Execution:
        return execution(job)

    def check(self, job: FsdpJob) -> None:
        if reason := next(refusals(job), None):
            raise UnsupportedError(reason)

    def warnings(self, job: FsdpJob) -> Iterable[CodedWarning]:
        return torch_modes.warnings(job)

    def preload(self, job: FsdpJob) -> None:
        workload = job.workload
        strategy_module = {"hsdp": "fsdp2", "none": "base"}.get(strategy(job), strategy(job))
        modules = {
            "trainer": True,
            f"strategies.{strategy_module}": True,
            "tensor_parallel": workload.tp > 1,
            "expert_parallel": workload.ep > 1,
            "pipeline": workload.pp > 1,
            "checkpoint": workload.checkpoint_every or workload.from_step,
        }
        for name in filter(modules.get, modules):
            import_module(f"bench_fsdp.{name}")
        if workload.model.implementation == "transformers":
            import_module("bench_specs.torch_model.transformers_model")
        import_module("torch._dynamo")  # torch's optimizers import it as they are made.
        if workload.fp8:
            import_module("torchao.float8")

    def probe(self) -> FrameworkInfo:
        import torch

        return FrameworkInfo(version=str(torch.__version__), commit=torch.version.git_version)

    def trainer(self, context: TrainerContext[FsdpOptions]) -> Trainer[Any]:
        from bench_fsdp.trainer import FsdpTrainer

        return FsdpTrainer(context)
