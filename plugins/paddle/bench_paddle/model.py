"""One rank's part of the model, and its loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

from bench_paddle.grid import Grid
from bench_paddle.kit import Kit
from bench_paddle.layers import Block, Embedding, Head, Norm
from bench_paddle.options import PaddleJob
from bench_specs import NO_LOSS, Stage


class Loss:
    """A micro-batch's summed token losses times `scale`. The sums are kept for the report."""

    def __init__(self, tp: int) -> None:
        self.scale = 1.0
        self.sums: list[Tensor] = []
        self._token_losses = (
            meta_parallel.ParallelCrossEntropy(ignore_index=NO_LOSS)
            if tp > 1
            else nn.CrossEntropyLoss(ignore_index=NO_LOSS, reduction="none")
        )

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        total = self._token_losses(logits, labels).sum()
        self.sums.append(total.detach())
        return total * self.scale


def build_model(job: PaddleJob, kit: Kit, grid: Grid, loss: Loss) -> Any:
    with _unset_parameters(kit.dtype):
        return _whole(kit) if job.workload.pp == 1 else _pipelined(job, kit, grid, loss)


def _whole(kit: Kit) -> Any:
    embedding = Embedding(kit)
    blocks = [Block(kit, index) for index in range(kit.model.layers)]
    head = Head(kit, embedding.weight if kit.model.tied else None)
    return nn.Sequential(embedding, *blocks, Norm(kit), head)


def _pipelined(job: PaddleJob, kit: Kit, grid: Grid, loss: Loss) -> Any:
    """fleet builds only the layers of this rank's stages."""
    stages, vpp = [_descs(stage, kit) for stage in job.layout.stages], job.workload.vpp
    cuts: list[int] | str = [0, *accumulate(map(len, stages))]
    if vpp > 1:
        # With virtual stages fleet takes no boundaries, only the name of a layer to count.
        stages, cuts = [[*descs, stage_end] for descs in stages], f"layer:{stage_end.__name__}"
    return PipelineLayer(
        [desc for descs in stages for desc in descs],
        topology=grid.groups.topology(),
        loss_fn=loss,
        seg_method=cuts,
        num_virtual_pipeline_stages=vpp,
    )


def stage_end(x: Tensor) -> Tensor:
    return x


def _descs(stage: Stage, kit: Kit) -> list[Any]:
    def table(kind: type) -> Any:
        if kit.model.tied:
            return SharedLayerDesc("tied", kind, None, "weight", kit)
        return LayerDesc(kind, kit)

    return [
        *[table(Embedding)] * stage.embedding,
        *(LayerDesc(Block, kit, index) for index in stage.layers),
        *[LayerDesc(Norm, kit)] * stage.norm,
        *[table(Head)] * stage.head,
    ]


@contextmanager
def _unset_parameters(dtype: str) -> Iterator[None]:
    """New parameters have this dtype, and draw no random values only to be overwritten."""
    zeros = nn.initializer.Constant(0.0)
    nn.initializer.set_global_initializer(zeros, zeros)
    paddle.set_default_dtype(dtype)
    yield
    paddle.set_default_dtype("float32")  # The optimizer keeps its rate in the default dtype.
    nn.initializer.set_global_initializer(None)
