"""Makes DeepSpeed's accelerator allocate on the meta device. It lasts as `stand_ins` does."""

import os

import deepspeed
import torch.distributed as dist
from deepspeed.runtime.zero import linear, partitioned_param_coordinator

from bench_deepspeed import cpu, model, trainer
from tests.meta import stand_ins


def install(audit):
    load = model._load_and_partition_any_class
    # The model was cast to bf16 before it had weights, which in a real run takes no memory.
    model._load_and_partition_any_class = lambda unloaded, *others: load(
        stand_ins.ignore_weights(audit, unloaded), *others
    )
    os.environ["LOCAL_RANK"] = "0"
    cpu.use_gloo_alone()
    trainer.join_ranks = stand_ins.join_ranks
    dist.barrier = stand_ins.nothing
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = stand_ins.nothing
    linear._get_autocast_device_type = lambda tensor: "cpu"  # Autocast knows no meta device.
    accelerator = type(deepspeed.get_accelerator())
    accelerator.device_name = accelerator.current_device_name = lambda *arguments: "meta"
    accelerator.on_accelerator = lambda self, tensor: tensor.is_meta
