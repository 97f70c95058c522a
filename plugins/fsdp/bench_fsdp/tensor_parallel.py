"""Tensor and sequence parallelism with DTensor. Between modules, activations are plain tensors."""

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from bench_specs.kit.torch_tensor_parallel import sum_gradient_over_ranks
from bench_specs.torch_model import MixtureOfExperts, StackedWeight, Transformer


def split_tensors(model: Transformer, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    """Split heads, the MLP's width and the vocabulary, which need not divide evenly.

    Routers, routed experts and latent attention's down-projections stay whole, and every rank
    computes them alike.
    """
    residual = Shard(1) if sequence_parallel else Replicate()
    embedding = RowwiseParallel(input_layouts=Replicate(), output_layouts=residual)
    # One DTensor for all of a block's projections, so that their input gradients share a reduction.
    block = PrepareModuleInput(input_layouts=residual, desired_input_layouts=Replicate())
    styles: dict[str, ParallelStyle] = {
        "tok_embeddings": embedding,
        **dict.fromkeys(("attention", "mlp", "shared"), block),
        **dict.fromkeys(("q", "k", "v", "q_b", "kv_b", "gate", "up"), ColwiseParallel()),
        # Each rank norms its own heads, so that the weight's gradient is a sum over the ranks.
        **dict.fromkeys(
            ("q_norm", "k_norm"), SequenceParallel(sequence_dim=2, use_local_output=True)
        ),
        **dict.fromkeys(("o", "down"), RowwiseParallel(output_layouts=residual)),
        "lm_head": ColwiseParallel(input_layouts=residual, use_local_output=False),
    }
    if model.workload.model.latent_attention:
        styles["attention"] = PrepareModuleInput(
            input_layouts=residual, desired_input_layouts=Replicate(), use_local_output=True
        )
    if sequence_parallel:
        norm = SequenceParallel(use_local_output=True)
        styles |= dict.fromkeys(("attention_norm", "mlp_norm", "norm"), norm)
        styles["positions"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=residual)
    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        if name == "rotary_key":
            module.register_forward_hook(lambda _m, _i, key: sum_gradient_over_ranks(mesh, key))
        elif name in styles and not isinstance(module, MixtureOfExperts | StackedWeight):
            parallelize_module(module, mesh, styles[name], src_data_rank=None)
    model.tie()


def await_embedding(model: Transformer) -> None:
    """Give a compiled first layer a plain tensor.

    The split embedding returns a wrapper around a collective that is still under way. A compiled
    graph unwraps that past autograd, and the backward pass then fails. Copying it waits properly.
    """
    if model.tok_embeddings is not None:
        model.tok_embeddings.register_forward_hook(lambda _module, _inputs, output: output.clone())
