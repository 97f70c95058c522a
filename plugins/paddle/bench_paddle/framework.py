"""What the plugin declares of Paddle. Imports it only in the probe and the workers."""

from importlib import import_module
from pathlib import Path
from typing import Any

from bench_paddle.checks import refusals
from bench_paddle.environment import variables
from bench_paddle.execution import execution
from bench_paddle.faults import FAULTS
from bench_paddle.options import PaddleJob, PaddleOptions, choose
from bench_paddle.script.arguments import make_script, write_inputs
from bench_specs import (
    MODES,
    Execution,
    Feed,
    Framework,
    FrameworkInfo,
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

_NO_OFFLOAD = "the plugin does not drive fleet's offload"
_NO_COMPILE = "the plugin runs Paddle's dynamic graph, without paddle.jit.to_static"


class Paddle(Framework[PaddleOptions]):
    name = "paddle"
    title = "Paddle"
    options = PaddleOptions
    requires = (Package("paddle", ("paddlepaddle", "paddlepaddle-gpu"), "3.3", tested=("3.3",)),)
    extra = "cpu"
    faults = FAULTS
    modes = {
        **dict.fromkeys((*MODES, "profile", "decay_all"), Support()),
        **dict.fromkeys(("qk_norm", "sliding_window", "yarn", "experts", "ep", "lora"), Support()),
        "pack": Support(),
        "sharded": Support(flags="--dp 2"),
        "sharded_gradients": Support(flags="--dp 2 --set paddle.sharding_stage=2"),
        "sharded_parameters": Support(flags="--dp 2 --set paddle.sharding_stage=3"),
        "sequence_parallel": Support(flags="--tp 2 --set paddle.sequence_parallel=true"),
        "overlap": Support(flags="--dp 2 --set paddle.sharding_stage=2 --set paddle.overlap=true"),
        "bf16": Support(no_cpu="Paddle has no bf16 kernels for a CPU; use --precision fp32"),
        "fused_kernels": Support(no_cpu="Paddle's fused kernels are written for CUDA"),
        "cpu_offload": Support(no_cpu=_NO_OFFLOAD, no_gpu=_NO_OFFLOAD),
        "compile": Support(no_cpu=_NO_COMPILE, no_gpu=_NO_COMPILE),
    }

    def is_script(self, options: PaddleOptions) -> bool:
        return options.script is not None

    def script(self, job: PaddleJob, folder: Path) -> Script:
        return make_script(job, folder)

    def write_inputs(self, feed: Feed[PaddleOptions]) -> None:
        write_inputs(feed.job, feed.folder)

    def uses(self, job: PaddleJob) -> set[str]:
        choices = choose(job)
        asked = {
            "sharded": choices.sharding_stage >= 1,
            "sharded_gradients": choices.sharding_stage >= 2,
            "sharded_parameters": choices.sharding_stage == 3,
            "sequence_parallel": job.options.sequence_parallel,
            "overlap": choices.overlap,
            "fused_kernels": choices.fused_kernels,
        }
        return {mode for mode, on in asked.items() if on}

    def tuning_choices(self, workload: Workload, devices_per_node: int) -> list[dict[str, Any]]:
        stages = [{"sharding_stage": stage} for stage in (1, 0, 2, 3)] if workload.dp > 1 else [{}]
        if workload.tp == 1:
            return stages
        return [stage | {"sequence_parallel": on} for stage in stages for on in (True, False)]

    def execution(self, job: PaddleJob) -> Execution:
        return execution(job)

    def check(self, job: PaddleJob) -> None:
        if reason := next(refusals(job), None):
            raise UnsupportedError(reason)

    def environment(self, job: PaddleJob, rank: Rank) -> dict[str, str]:
        return variables(job, rank)

    def preload(self, job: PaddleJob) -> None:
        import_module("bench_paddle.trainer")

    def probe(self) -> FrameworkInfo:
        paddle = import_module("paddle")
        return FrameworkInfo(version=paddle.__version__, commit=paddle.version.commit)

    def runtime(self, kind: str) -> Runtime:
        from bench_paddle.runtime import PaddleRuntime

        return PaddleRuntime(kind)

    def trainer(self, context: TrainerContext[PaddleOptions]) -> Trainer[Any]:
        notes: list[str] = []
        if context.job.device.kind == "cpu" and context.rank.world_size > 1:
            from bench_paddle import cpu

            cpu.install(context, notes)
        from bench_paddle.trainer import PaddleTrainer

        return PaddleTrainer(context, notes)
