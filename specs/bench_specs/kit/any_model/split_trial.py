"""A model's tp plan, tried on its shrunk twin with two ranks.

A plan is only a table that someone wrote. Gemma 3n's, for one, splits features that the MLP then
takes the mean of, and no check of a single run could see that.
"""

import os
import tempfile
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from bench_specs.errors import UnsupportedError
from bench_specs.kit.any_model.describing import first_line
from bench_specs.kit.any_model.splitting import split_by_plan
from bench_specs.kit.any_model.trial import backward, random_tokens, seeded_model
from bench_specs.kit.torch_tensor_parallel import tensor_parallel_step

_RANKS = 2
_LIMIT = 0.02
"""How far a gradient may move, relative to it. Rounding stays below 0.002; faults are near 1."""
_NEGLIGIBLE = 1e-4
"""A gradient below this share of the largest, such as a key bias's, may be all rounding."""


def try_plan(keys: dict[str, Any]) -> None:
    """Raises if the split twin fails, or gets other gradients than the whole one."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        other = os.fork()
        try:
            store = dist.FileStore(f"{folder}/store", _RANKS)  # type: ignore[attr-defined]
            dist.init_process_group("gloo", store=store, rank=int(not other), world_size=_RANKS)
            changed = _changed_gradients(keys)
        except Exception as error:
            raise UnsupportedError(f"transformers' tp plan fails ({first_line(error)})") from None
        finally:
            if not other:
                os._exit(0)
    if changed:
        raise UnsupportedError(f"transformers' tp plan changes the gradient of {changed[-1]}")


def _changed_gradients(keys: dict[str, Any]) -> list[str]:
    model = seeded_model(keys)
    tokens = random_tokens(model)
    _, expected = backward(model, tokens)
    split_by_plan(model, init_device_mesh("cpu", (_RANKS,)))
    with tensor_parallel_step(model.parameters()):
        backward(model, tokens)
    floor = _NEGLIGIBLE * max(each.norm().item() for each in expected.values())
    changed = []
    for name, whole in expected.items():
        found = model.get_parameter(name).grad
        found = found.full_tensor() if isinstance(found, DTensor) else found
        if (found - whole).norm() > _LIMIT * (whole.norm() + floor):
            changed.append(name)
    return changed
