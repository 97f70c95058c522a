"""Makes the meta device answer to CUDA's name, in a world of ranks that do not exist.

The patches last for the rest of the process, so each case runs in a fork of its own.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import token_dispatcher
from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group, _fully_shard
from torch.nn import functional
from torch.optim import adam
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from bench_fsdp import grid as fsdp_grid
from bench_megatron import trainer as megatron_trainer
from bench_specs.torch_shards import local_tensor

META = torch.device("meta")


def nothing(*args, **kwargs):
    pass


def install(audit):
    for module in (fsdp_grid, megatron_trainer):
        module.join_ranks = join_ranks
    _patch_tensors(audit)
    _patch_for_megatron(audit)
    _patch_for_fsdp(audit)
    functional.scaled_dot_product_attention = _sdpa_as_on_cuda
    functional.rms_norm = _rms_norm_as_on_cuda


def ignore_weights(audit, model):
    for tensor in (*model.parameters(), *model.buffers()):
        audit.ignore(local_tensor(tensor.detach()).untyped_storage())
    audit.peak_bytes = 0
    return model


def ignore_unloaded_weights(audit):
    """A real run, too, builds and splits transformers' class on the meta device, at no cost."""
    from bench_specs.kit.any_model import building, splitting

    build, split = building.build, splitting.split_by_plan

    def split_without_memory(model, mesh):
        split(model, mesh)
        ignore_weights(audit, model)

    building.build = lambda keys: ignore_weights(audit, build(keys))
    splitting.split_by_plan = split_without_memory


def join_ranks(context):
    rank = context.rank
    dist.init_process_group(
        "cpu:fake,meta:fake", rank=rank.rank, world_size=rank.world_size, store=FakeStore()
    )
    return META


def _patch_tensors(audit):
    tolist = torch.Tensor.tolist
    resize = torch.UntypedStorage.resize_

    def resize_and_track(storage, size):
        """FSDP frees and allocates gathered weights in this way, which is no operator."""
        resize(storage, size)
        audit.track(storage)
        return storage

    torch.Tensor.tolist = lambda tensor: tolist(tensor.cpu())
    torch.UntypedStorage.resize_ = resize_and_track


def _patch_for_megatron(audit):
    def synchronize(*args):
        audit.host_syncs += 1

    def all_gather_object(gathered, own, group=None):
        gathered[:] = [own] * len(gathered)

    def copy_counts_to_host(counts, as_numpy=False, **more):
        """The dispatcher's copy, for which it waits later, at an event."""
        if not torch.is_tensor(counts):
            return counts
        even = torch.full(counts.shape, audit.routed_rows // counts.numel())
        return even.numpy() if as_numpy else even

    event = SimpleNamespace(synchronize=synchronize)
    stream = SimpleNamespace(wait_stream=nothing, record_event=lambda: event)
    token_dispatcher.maybe_move_tensor_to_cpu = copy_counts_to_host
    torch.cuda.Stream = lambda: stream
    torch.cuda.stream = nullcontext
    torch.cuda.current_device = lambda: META
    torch.cuda.synchronize = synchronize
    torch.cuda.current_stream = lambda *args: stream
    torch.cuda.is_current_stream_capturing = lambda: False
    dist.all_gather_object = all_gather_object
    megatron_random._get_cuda_rng_state = nothing
    megatron_random._set_cuda_rng_state = nothing
    megatron_random.initialize_rng_tracker(inference_rng_tracker=True)


def _patch_for_fsdp(audit):
    shard = _fsdp_param.FSDPParam._init_sharded_param

    def shard_without_memory(self, *args, **kwargs):
        """The model is sharded before it has weights, so these first shards take no memory."""
        shard(self, *args, **kwargs)
        audit.ignore(self._sharded_param_data.untyped_storage())

    _fsdp_param.FSDPParam._init_sharded_param = shard_without_memory
    torch.meta = torch.cpu  # Its streams and events do nothing.
    torch.cpu.is_initialized = lambda: True
    _fully_shard._get_device_from_mesh = lambda mesh: META
    _fsdp_param_group.FSDPParamGroup._validate_no_meta_params = nothing
    adam._device_dtype_check_for_fused = nothing


_sdpa = functional.scaled_dot_product_attention


def _sdpa_as_on_cuda(query, key, value, attn_mask=None, *, is_causal=False, scale=None, **more):
    """On the meta device SDPA stores every score. CUDA does so only where flash cannot run."""
    dense = all(tensor.stride(-1) == 1 for tensor in (query, key, value))
    if query.dtype == torch.bfloat16 and attn_mask is None and dense and query.shape[-1] <= 256:
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        return flash(query, key, value, 0.0, is_causal, scale=scale)[0]
    return _sdpa(query, key, value, attn_mask, is_causal=is_causal, scale=scale, **more)


_rms_norm = functional.rms_norm


def _rms_norm_as_on_cuda(x, shape, weight=None, eps=None):
    """On the meta device RMSNorm keeps two fp32 tensors. From torch 2.9, CUDA's keeps its input."""
    if weight is None or weight.dtype != x.dtype:
        return _rms_norm(x, shape, weight, eps)
    return _FusedNorm.apply(x, weight)


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(tuple(range(x.dim() - 1)))


class CudaNames(TorchFunctionMode):
    """Redirects the calls in which Megatron spells out `cuda`."""

    def __init__(self, audit):
        super().__init__()
        self._audit = audit

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = META
        if function is torch.Tensor.cuda:
            return args[0].to(META, **kwargs)
        if function is torch.tensor:
            # torch reads the elements one by one, and then copies them, past the dispatcher.
            if isinstance(args[0], list) and any(map(torch.is_tensor, tree_leaves(args[0]))):
                args = ([float(element) for element in tree_leaves(args[0])],)
            self._audit.host_syncs += kwargs.get("device") == META
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.meta.", "torch.cuda.")
        return result
