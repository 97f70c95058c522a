"""What tensor parallelism with DTensor needs, whichever model it splits."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import loss_parallel


def sum_gradient_over_ranks(mesh: DeviceMesh, tensor: Tensor) -> Tensor:
    """For a tensor that all ranks have, and that each uses for only its own heads."""
    replicated = DTensor.from_local(tensor, mesh, [Replicate()], run_check=False)
    return replicated.to_local(grad_placements=[Partial()])


@contextmanager
def tensor_parallel_step(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Surrounds a step's passes: keeps the logits split, then shards each gradient as its weight.

    An embedding's gradient comes whole, and a sequence-parallel norm's as one rank's term of a sum.
    FSDP2, where it is on, redistributes both by itself.
    """
    with loss_parallel():
        yield
    for parameter in parameters:
        weight: Any = parameter
        if isinstance(weight.grad, DTensor) and weight.grad.placements != weight.placements:
            weight.grad = weight.grad.redistribute(placements=weight.placements)
