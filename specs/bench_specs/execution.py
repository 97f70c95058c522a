"""How a framework holds a model and runs it, as far as its memory and its time depend on that."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Execution:
    """What `Framework.execution` tells the estimate. It describes a job, and changes nothing.

    The defaults are mixed-precision training with fused kernels and a sharded optimizer.
    """

    sharding_stage: int = 1
    """What the replicas divide: 0 nothing, 1 the optimizer's state and the master weights, 2 the
    gradients too, 3 the weights too. Sharded gradients are reduced after every micro-batch."""
    shard_size: int | None = None
    """Replicas that share one copy of what is sharded. Default: all of dp × cp."""
    master_weights: bool = True
    """Whether a bf16 run stores bf16 weights beside fp32 masters. If not, it stores only the fp32
    weights, and casts them as they are used or gathered."""
    fp32_master_weights: bool = False
    """Whether an fp32 run also keeps master weights, beside those that the model reads."""
    update_bytes: float = 0
    """For each element of a rank's shard, what reducing and applying the gradients takes for a
    moment, once the activations are freed."""
    gradient_bytes: int = 4
    """Of one element of a stored gradient."""
    reduce_bytes: int = 4
    """Of one element of a gradient, as it is sent."""
    keeps_gathered: Literal["layer", "micro_batch", "step"] = "layer"
    """At stage 3, for how long gathered weights are kept."""
    gathered_layers: int = 2
    """At stage 3, the layers that are gathered at once: the one in use, and those fetched ahead."""
    reduces_every_micro_batch: bool | None = None
    """Default: from stage 2 on. Gradients that wait for the last micro-batch are held whole."""
    offloads_optimizer: bool = False
    """Whether the optimizer's state and the master weights are in the host's memory."""
    offloads_weights: bool = False
    """Whether the shards of the weights and the gradients are there too."""

    sequence_parallel: bool = False
    """Whether tp also splits the norms and the residual stream."""
    regathers_inputs: bool = True
    """Under sequence parallelism, whether the backward pass gathers a product's input again. If
    not, the whole input is kept."""
    schedule: str | None = None
    """`1f1b`, `gpipe` or `interleaved`. None is `interleaved` if vpp is above 1, else `1f1b`."""
    context_exchange: Literal["ring", "all_to_all"] = "ring"
    """Whether cp's ranks pass keys and values round, or trade their positions for heads."""
    overlaps_gradients: bool = True
    """Whether gradients are reduced during the backward pass. Nothing overlaps on a CPU."""
    overlaps_weights: bool = True
    """Whether sharded weights are gathered during the forward pass."""
    overlaps_stages: bool = False
    """Whether a pipeline's transfers go on while its stages compute."""
    overlaps_tp: bool = False
    """Whether tp's collectives run beside the products that they feed or follow."""
    fused_dispatch: bool = False
    """Whether a token is sent once to each node and device that has experts of its, as DeepEP does.
    If not, an all-to-all carries a copy for each expert."""
    overlaps_experts: bool = False
    """Whether ep's traffic runs beside another micro-batch's pass."""
    graphs: bool = False
    """Whether operators of a fixed shape are replayed from a graph, at no cost to the host."""
    fp8_experts: bool = True
    """In fp8, whether the routed experts' products are in fp8 too."""
    keeps_fp8: bool = False
    """In fp8, whether a product keeps its cast input for the backward pass, and its cast weight for
    the whole step. If not, it casts both again in each pass."""

    fused_attention: bool = True
    """Whether attention keeps no scores."""
    sdpa: bool = False
    """Whether that is torch's SDPA, which runs slower than the vendor's kernel on recent GPUs."""
    fused_norms: bool = True
    """Whether a norm keeps only its input. An unfused one keeps two fp32 tensors."""
    fused_rotation: bool = True
    """Whether RoPE is one kernel. It is taken not to be wherever the norms are not."""
    unfused_norm_bytes: int = 8
    """What an unfused norm keeps for each element."""
    fused_activation: bool = True
    """Whether a gated MLP's activation keeps only its inputs."""
    follows_tp_plan: bool = False
    """Whether tp splits a layer as transformers plans it, with a collective for each product."""
    composed_gelu: bool = False
    """Whether GELU's tanh approximation is written out in plain operators."""
    keeps_sorted_answers: bool = False
    """Whether the experts' answers are kept in the experts' order as well as in the tokens'."""
    keeps_unrotated: bool = False
    """Whether the values are a view of one projection, which keeps its queries and keys alive."""
    latent_values: Literal["view", "copied", "padded"] = "view"
    """What latent attention's kernel is given: a view, which keeps the plain keys alive, a copy,
    or a copy that is padded to the keys' size, as SDPA's flash kernel needs."""
    router_keeps_fp32: bool = True
    """Whether a router keeps an fp32 copy of its input. If not, it casts the input in each pass."""
    fused_accumulation: bool = False
    """Whether a product adds its weight's gradient straight into the stored one."""
    recomputation_stops_early: bool = False
    """Whether recomputing a layer leaves out its last product, whose output no gradient needs."""
    keeps_last_product: bool = True
    """Whether `per_op` keeps that output all the same. A compiler sees that nothing reads it."""
    recomputed_modules: frozenset[str] = frozenset()
    """What is recomputed though the workload's `recompute` is not `full`, by Megatron's names:
    `layernorm`, `mla_up_proj`, `moe_act`, `moe` and `mlp`."""
    dropout: bool = False
    """Whether dropout's masks are kept. bench's own trainers have no dropout."""
    vocab_multiple: int = 1
    """Each tp rank's vocabulary is padded to a multiple of this."""
    logit_bytes: int = 4
    """Kept for each logit until the backward pass."""
    peak_logit_bytes: int = 12
    """Held for each logit while the loss or its gradient is computed, those above included."""
    spare_logit_bytes: int = 0
    """What another loss kernel that the job may get would add. Only `fits` allows for it."""
    temporaries: bool = True
    """Whether to count what a backward pass holds only for a moment."""
    elementwise_cost: float = 1.0
    """The time of the memory-bound operators, as a multiple of what their traffic takes."""
    operator_cost: float = 1.0
    """The host's time to start a layer's operators, as a multiple of plain torch's."""
