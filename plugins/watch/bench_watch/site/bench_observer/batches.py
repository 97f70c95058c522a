"""The tokens among a forward pass's arguments. Only counts and hashes of them are ever written."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .device import copy_to_host

_NOT_TOKENS = ("label", "target", "mask", "position", "type", "len", "decoder", "grid", "size")
_MASKS = ("attention_mask", "attn_mask")
_POSITIONS = ("position_ids", "positions", "input_pos")


class Sample(NamedTuple):
    row: int
    columns: NDArray[np.int64]
    """Where its tokens lie in the row."""
    digest: int


class Batch:
    """A micro-batch, copied to the host. Read it only once the device has done the copies."""

    def __init__(self, ids: torch.Tensor, named: Mapping[str, Any]) -> None:
        self.shape = tuple(ids.shape)
        self._ids: torch.Tensor = copy_to_host(ids)
        self._mask: torch.Tensor | None = None
        self._unsure_masks: list[torch.Tensor] = []
        """Those that are taken for a mask of padding only if the tokens bear that out."""
        self._positions: torch.Tensor | None = None
        self.add_arguments(named, beside_tokens=True)

    def add_arguments(self, named: Mapping[str, Any], beside_tokens: bool = False) -> bool:
        """Take any mask or position ids that go with the tokens. Returns whether there are any."""
        fitting = {
            str(name): value
            for name, value in named.items()
            if isinstance(value, torch.Tensor) and value.shape == self.shape
        }
        masks = [fitting[name] for name in _MASKS if name in fitting]
        unnamed = [value for name, value in fitting.items() if "pad" in name or name == "mask"]
        positions = [fitting[name] for name in _POSITIONS if name in fitting]
        # A square mask may be the causal one, and a later module's may be of anything.
        if masks and beside_tokens and self.shape[0] != self.shape[1]:
            self._mask = copy_to_host(masks[0])
        elif self._mask is None:
            self._unsure_masks += map(copy_to_host, [*masks, *unnamed])
        if positions and self._positions is None:
            self._positions = copy_to_host(positions[0])
        return bool(masks or unnamed or positions)

    @property
    def ids(self) -> NDArray[np.int64]:
        return self._ids.numpy().astype(np.int64, copy=False)

    @property
    def has_mask(self) -> bool:
        return self._mask is not None or bool(self._unsure_masks)

    def real(self) -> NDArray[np.bool_]:
        """False where the script's mask says padding."""
        if self._mask is None:
            sides = (side for mask in self._unsure_masks for side in (mask == 0, mask != 0))
            paddings = (side.numpy() for side in sides if self._is_padding(side.numpy()))
            return ~next(paddings, np.zeros(self.shape, bool))
        # A mask that is added to the scores has 0 for a token, and a negative number for padding.
        is_added = self._mask.is_floating_point() and not (self._mask > 0).any()
        return (self._mask == 0 if is_added else self._mask != 0).numpy()

    def _is_padding(self, marked: NDArray[np.bool_]) -> bool:
        """Padding is one token, which fills rows from their ends or up to their starts.

        A mask of the loss may mark such a token too, but then at the same place in every row.
        """
        changes = np.diff(marked.astype(int), axis=1)
        is_at_one_end = (changes >= 0).all() or (changes <= 0).all()
        is_one_column = marked.any(axis=0).sum() == 1 and marked.any(axis=1).all()
        if not is_at_one_end or is_one_column or marked.all():
            return False
        return len(np.unique(self.ids[marked])) == 1

    def starts(self) -> NDArray[np.bool_]:
        """True where the script's position ids begin a document."""
        if self._positions is None:
            return np.zeros(self.shape, bool)
        starts: NDArray[np.bool_] = (self._positions.numpy() == 0) & self.real()
        return starts

    def samples(self) -> list[Sample]:
        """Without their padding, and apart where they were packed."""
        samples = []
        for row, (ids, real, starts) in enumerate(zip(self.ids, self.real(), self.starts())):
            columns = real.nonzero()[0]
            parts = np.split(columns, starts[columns].nonzero()[0]) if starts.any() else [columns]
            for part in filter(len, parts):
                digest = hashlib.blake2b(ids[part].tobytes(), digest_size=8).digest()
                samples.append(Sample(row, part, int.from_bytes(digest, "little")))
        return samples


def count_tokens(batches: list[Batch]) -> dict[str, int]:
    """The digest is a sum, so that it is the same however the samples are ordered and split."""
    samples = [sample for batch in batches for sample in batch.samples()]
    return {
        "samples": len(samples),
        "tokens": sum(len(sample.columns) for sample in samples),
        "squared_lengths": sum(len(sample.columns) ** 2 for sample in samples),
        "positions": sum(batch.shape[0] * batch.shape[1] for batch in batches),
        "rows": max(batch.shape[0] for batch in batches),
        "length": max(batch.shape[1] for batch in batches),
        "digest": sum(sample.digest for sample in samples) % 2**64,
    }


def argument_names(module: torch.nn.Module) -> list[str]:
    """Of the first `forward` under the wrappers that names its arguments."""
    inner = getattr(module, "_orig_mod", module)
    if isinstance(inner, torch.jit.ScriptModule):
        return []
    parameters = inspect.signature(type(inner).forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]
    children = list(inner.children())
    return argument_names(children[0]) if not names and len(children) == 1 else names


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, and those that are within a mapping among them."""
    named = {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)}
    named.update(kwargs)
    for name, value in list(named.items()):
        if isinstance(value, Mapping):
            named.update(value)
        elif isinstance(value, (list, tuple)) and value:
            named[name] = value[0]
    return named


def find_tokens(named: Mapping[str, Any]) -> torch.Tensor | None:
    names = (name for name in ("input_ids", *named) if _could_be_tokens(str(name), named.get(name)))
    return next((named[name] for name in names), None)


def _could_be_tokens(name: str, value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in (torch.int64, torch.int32)
        and value.dim() == 2
        and value.numel() > 0
        and not any(word in name for word in _NOT_TOKENS)
    )


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
