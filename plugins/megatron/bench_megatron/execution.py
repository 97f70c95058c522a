"""How Megatron holds and runs a job, for estimates."""

from bench_megatron.engine import uses_engine
from bench_megatron.options import FUSED_DISPATCHERS, MegatronOptions, choose
from bench_specs import Execution, Job

_MODULE_COST = 2.0
"""Its layers wrap most operators in Python functions with a backward pass of their own."""


def execution(job: Job[MegatronOptions]) -> Execution:
    """On CUDA, Transformer Engine is taken to be installed."""
    options = job.options
    choices = choose(job)
    engine = uses_engine(job, installed=True)
    fused = choices.fused_kernels
    # The measured runs' loss overwrites the bf16 logits with their gradient, as Transformer
    # Engine's does. Megatron's own keeps an fp32 softmax beside them.
    in_place = engine and fused and job.workload.arithmetic.is_mixed
    gradient_bytes = 2 if options.reduce_dtype == "bf16" else 4
    return Execution(
        gradient_bytes=gradient_bytes,
        reduce_bytes=gradient_bytes,
        sharding_stage=int(choices.distributed_optimizer),
        sequence_parallel=choices.sequence_parallel,
        overlaps_gradients=choices.overlap_grad_reduce,
        overlaps_weights=choices.overlap_param_gather,
        overlaps_stages=choices.overlap_p2p,
        overlaps_tp=options.tp_comm_overlap,
        fused_dispatch=choices.token_dispatcher in FUSED_DISPATCHERS,
        overlaps_experts=options.overlap_experts,
        graphs=options.cuda_graphs,
        keeps_fp8=True,
        fused_attention=options.attention != "unfused",
        sdpa=options.attention == "sdpa" or options.transformer_engine is False,
        recomputed_modules=frozenset(options.recompute_modules),
        fused_norms=job.device.kind != "cpu" or job.workload.model.family == "gpt2",
        fused_activation=fused,
        keeps_unrotated=not engine,
        latent_values="copied" if engine and options.attention != "sdpa" else "padded",
        router_keeps_fp32=False,
        fused_accumulation=engine and fused,
        vocab_multiple=choices.vocab_multiple,
        logit_bytes=2 if in_place else 4,
        peak_logit_bytes=2 if in_place else 6 if job.workload.arithmetic.is_mixed else 8,
        spare_logit_bytes=4 if in_place else 0,
        operator_cost=_MODULE_COST,
    )
