"""The data-parallel strategies. Each is imported only when it is asked for."""

from bench_fsdp.grid import Grid
from bench_fsdp.options import FsdpJob, FsdpOptions, compiles, compiles_loss, replicas, strategy
from bench_fsdp.strategies.base import StageModule
from bench_specs import Stage, TrainerContext
from bench_specs.torch_model import Layer, Transformer, make_model
from bench_specs.torch_model.fusions import Compiled, compile_fusions, compile_loss


def build_stage_module(
    stage: Stage, context: TrainerContext[FsdpOptions], grid: Grid
) -> StageModule:
    """Split a stage over tp and ep, compile it, wrap it for dp and load it, in that order."""
    job = context.job
    model = make_model(job.workload, stage, grid.device, grid.context_group)
    model.balancing.averaged_over = replicas(job.workload)
    if job.workload.tp > 1 and job.workload.model.implementation == "transformers":
        from bench_specs.kit.any_model.splitting import split_by_plan

        split_by_plan(model.library, grid.mesh["tp"])
    elif job.workload.tp > 1:
        from bench_fsdp.tensor_parallel import await_embedding, split_tensors

        split_tensors(model, grid.mesh["tp"], job.options.sequence_parallel)
        if compiles(job) is True:
            await_embedding(model)
    if grid.expert_mesh is not None:
        from bench_fsdp.expert_parallel import deal_out_experts

        deal_out_experts(model, grid.expert_mesh["ep"])
    compiled = _compile(model, job)
    stage_module = _wrap(model, context, grid)
    stage_module.compiled = compiled.parts
    stage_module.notes += compiled.notes
    return stage_module


def _compile(model: Transformer, job: FsdpJob) -> Compiled:
    if not compiles(job):
        return Compiled([], [])
    if compiles(job) == "fusions":
        return compile_fusions(model, job.options.compile is not None, compiles_loss(job))
    for layer in model.layers.values():
        assert isinstance(layer, Layer)
        # The experts' shapes depend on the routing, and would break the graph.
        (layer.attention if layer.has_experts else layer).compile()
    if not compiles_loss(job):
        return Compiled(["layers"], [])
    compile_loss(model)
    return Compiled(["layers", "loss"], [])


def _wrap(model: Transformer, context: TrainerContext[FsdpOptions], grid: Grid) -> StageModule:
    match strategy(context.job):
        case "fsdp2" | "hsdp":
            from bench_fsdp.strategies.fsdp2 import Fsdp2Stage

            return Fsdp2Stage(model, context, grid)
        case "fsdp1":
            from bench_fsdp.strategies.fsdp1 import Fsdp1Stage

            return Fsdp1Stage(model, context, grid)
        case "ddp":
            from bench_fsdp.strategies.ddp import DdpStage

            return DdpStage(model, context, grid)
        case "none":
            return StageModule(model, context, grid)
