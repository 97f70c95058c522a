"""The Megatron framework. megatron-core itself is imported only in the probe and the workers."""

import os
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

from bench_megatron import versions
from bench_megatron.checks import refusals
from bench_megatron.execution import execution
from bench_megatron.faults import FAULTS
from bench_megatron.options import MegatronOptions, choose, compiles
from bench_megatron.script.speedups import speedup_choices
from bench_specs import (
    MODES,
    Execution,
    Framework,
    FrameworkInfo,
    Job,
    Package,
    Rank,
    Runtime,
    Script,
    Support,
    Trainer,
    TrainerContext,
    UnsupportedError,
    Workload,
)

_FEATURES = (
    *("profile", "decay_all"),
    *("qk_norm", "sliding_window", "yarn", "latent_attention", "pack", "lora"),
    *("experts", "shared_experts", "dense_layers", "sigmoid_routing", "ep"),
)


class Megatron(Framework[MegatronOptions]):
    name = "megatron"
    title = "Megatron"
    options = MegatronOptions
    requires = (
        Package("megatron", ("megatron-core",), versions.OLDEST, versions.TESTED),
        Package("torch", ("torch",), "2.11"),
    )
    extra = "framework"
    faults = FAULTS
    modes = {
        **dict.fromkeys(MODES, Support()),
        "sharded": Support(flags="--dp 2"),
        **dict.fromkeys(_FEATURES, Support()),
        "cp": Support(no_cpu="Megatron's context parallelism is in Transformer Engine's kernels"),
        "fp8": Support(no_cpu="Transformer Engine has only CUDA kernels"),
        "sequence_parallel": Support(flags="--tp 2 --set megatron.sequence_parallel=true"),
        "overlap": Support(flags="--dp 2 --set megatron.overlap_param_gather=true"),
        "transformer_engine": Support(no_cpu="Transformer Engine has only CUDA kernels"),
        "fused_kernels": Support(),
    }

    def is_script(self, options: MegatronOptions) -> bool:
        return options.script is not None

    def script(self, job: Job[MegatronOptions], folder: Path) -> Script:
        from bench_megatron.script.arguments import make_script

        return make_script(job)

    def uses(self, job: Job[MegatronOptions]) -> set[str]:
        choices = choose(job)
        asked = {
            "sharded": choices.distributed_optimizer,
            "sequence_parallel": choices.sequence_parallel,
            "overlap": choices.overlap_grad_reduce or choices.overlap_p2p,
            "transformer_engine": job.options.transformer_engine or job.options.tp_comm_overlap,
            "fused_kernels": choices.fused_kernels,
        }
        return {mode for mode, on in asked.items() if on}

    def tuning_choices(self, workload: Workload, devices_per_node: int) -> list[dict[str, Any]]:
        sharding: list[dict[str, Any]] = [{}]
        if workload.dp * workload.cp > 1:
            sharding = [{"distributed_optimizer": on} for on in (True, False)]
        splitting: list[dict[str, Any]] = [{}]
        if workload.tp > 1:
            splitting = [{"sequence_parallel": on} for on in (True, False)]
            within_node = workload.tp <= devices_per_node
            if within_node and workload.device == "cuda" and workload.arithmetic.is_mixed:
                splitting.insert(0, {"sequence_parallel": True, "tp_comm_overlap": True})
        return [first | second for first, second in product(sharding, splitting)]

    def script_tuning_choices(
        self, workload: Workload, devices_per_node: int
    ) -> list[dict[str, Any]]:
        return speedup_choices(workload, devices_per_node)

    def last_resort(self, workload: Workload) -> dict[str, Any]:
        return {"reduce_dtype": "bf16"} if workload.arithmetic.is_mixed else {}

    def execution(self, job: Job[MegatronOptions]) -> Execution:
        return execution(job)

    def check(self, job: Job[MegatronOptions]) -> None:
        if reason := next(refusals(job), None):
            raise UnsupportedError(reason)

    def environment(self, job: Job[MegatronOptions], rank: Rank) -> dict[str, str]:
        if job.device.kind == "cpu":
            # Importing Megatron sets up torch.compile, which takes seconds.
            return {} if compiles(job) else {"TORCHDYNAMO_DISABLE": "1"}
        variables = {}
        if not job.workload.arithmetic.is_mixed:
            # Transformer Engine and Apex call cuBLAS themselves, past torch's TF32 switch.
            variables["NVIDIA_TF32_OVERRIDE"] = "0"
        if job.workload.tp > 1 and "CUDA_DEVICE_MAX_CONNECTIONS" not in os.environ:
            # With one queue, a tp collective starts before the matmul that is to overlap it.
            variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        return variables

    def preload(self, job: Job[MegatronOptions]) -> None:
        from bench_megatron import cpu

        cpu.install()
        import_module("bench_megatron.trainer")

    def probe(self) -> FrameworkInfo:
        return FrameworkInfo(version=import_module("megatron.core").__version__)

    def runtime(self, kind: str) -> Runtime:
        from bench_specs.torch_support import TorchRuntime

        return TorchRuntime(kind)

    def trainer(self, context: TrainerContext[MegatronOptions]) -> Trainer[Any]:
        notes = []
        if context.job.device.kind == "cpu":
            from bench_megatron import cpu

            cpu.install()
            notes.append(cpu.NOTE)
        from bench_megatron.trainer import MegatronTrainer

        return MegatronTrainer(context, notes)
