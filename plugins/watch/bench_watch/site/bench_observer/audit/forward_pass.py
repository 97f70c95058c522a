"""One forward pass of an audited step, and what its backward pass shows of it."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn

from ..batches import Batch, tensors_in
from ..models import Model, vocabulary_of
from . import losses
from .activations import Layout, has_only_torchs_nodes, layout_of, on_gradient, sizes_by_token
from .sampling import draws, dtype_name, is_plain

_OUTPUTS_PER_BLOCK = 1024
_FEWEST_OUTPUTS_PER_SAMPLE = 8
_MOST_LOGITS = 4
"""Only the last few tensors that are as wide as the vocabulary can be the logits."""


class KeptRows:
    """Some rows of an activation, until its gradient comes or a later activation replaces it."""

    def __init__(self, tensor: torch.Tensor, layout: Layout, places: Any) -> None:
        self.layout = layout
        self.places = places
        self.rows: torch.Tensor | None = layout.take(tensor, places)


class ForwardPass:
    def __init__(self, batch: Batch, sequence_first: bool, is_first_step: bool) -> None:
        self.batch = batch
        self._sequence_first = sequence_first
        self._is_first_step = is_first_step
        self.read_batch()
        self._fields: dict[str, Any] = {"losses": [], "reached": False}
        self._logits: deque[KeptRows] = deque()
        self._last_logits = 0
        self._hidden: KeptRows | None = None
        self._compute_dtype = torch.float32
        self._has_source = False
        self._outputs: dict[int, torch.Tensor] = {}
        self._output_places: tuple[Any, Any] | None = None
        self.may_probe = False
        """Whether an extra backward pass would leave no trace, as far as has been seen."""
        self._probed: dict[str, tuple[torch.Tensor, Layout]] = {}
        self._probing = False

    def read_batch(self) -> None:
        self._real = self.batch.real()
        self._samples = self.batch.samples() if self._is_first_step else []

    @property
    def was_reached(self) -> bool:
        return bool(self._fields["reached"])

    def see(self, module: nn.Module, model: Model, args: tuple[Any, ...], output: Any) -> None:
        outputs = tensors_in(output)
        if not outputs:
            return
        has_weight = isinstance(module, nn.Linear) or "weight" in module._parameters
        if has_weight and outputs[0].dtype in (torch.bfloat16, torch.float16):
            self._compute_dtype = outputs[0].dtype
        if vocabulary_of(module) and args and self._is_the_batch(args[0]):
            self._see_source(outputs[0], sequence_first=False)
        elif module in model.blocks:
            for tensor in (*args[:1], outputs[0]):  # Under LoRA, earlier ones take no gradient.
                self._see_source(tensor, self._sequence_first)
            self._sample_output(model.blocks[module], outputs[0])
        elif module not in model.block_of:
            if "Norm" in type(module).__name__:
                self._see_hidden(outputs[0], model)
            for tensor in outputs:
                if tensor.dim() and model.gives_logits(module, tensor.shape[-1]):
                    self._see_logits(tensor, model.gives_some_logits(module, tensor.shape[-1]))

    def end_call(self, output: Any) -> None:
        for tensor in tensors_in(output):
            on_gradient(tensor, "loss", self._note_reached)
        if "hidden" in self._probed:
            probed, self._probed = self._probed, {}
            if self.may_probe and "source" in probed:
                self.may_probe = False
                self._probe(*probed["source"], *probed["hidden"])

    def end(self) -> None:
        """Let go of the graph, which the script may already have dropped."""
        self._probed = {}

    def record(self) -> dict[str, Any]:
        record = {
            "real": self._real,
            "starts": self.batch.starts(),
            "has_mask": self.batch.has_mask,
            "compute_dtype": dtype_name(self._compute_dtype),
            **self._fields,
        }
        if self._outputs and self.was_reached:
            record["sample_digests"] = [sample.digest for sample in self._samples]
            record["block_outputs"] = {str(block): each for block, each in self._outputs.items()}
        return record

    def _is_the_batch(self, ids: Any) -> bool:
        same_shape = getattr(ids, "shape", None) == self.batch.shape
        return same_shape and np.array_equal(ids.cpu().numpy(), self.batch.ids)

    def _layout(self, tensor: Any) -> Layout | None:
        return layout_of(tensor, self.batch.shape, self._sequence_first)

    def _note_reached(self, _gradient: torch.Tensor) -> None:
        self._fields["reached"] |= not self._probing

    def _note_sizes(self, field: str, layout: Layout, gradient: torch.Tensor) -> None:
        if not self._probing:
            self._fields[field] = sizes_by_token(gradient, layout) + self._fields.get(field, 0)

    # Attention

    def _see_source(self, tensor: Any, sequence_first: bool) -> None:
        """The earliest activation that takes a gradient shows which tokens the loss depends on."""
        layout = layout_of(tensor, self.batch.shape, sequence_first)
        if layout and tensor.requires_grad and not self._has_source:
            self._has_source = True
            note = functools.partial(self._note_sizes, "input_gradient", layout)
            on_gradient(tensor, "attention", note)
            if self.may_probe:
                self._probed["source"] = (tensor, layout)

    def _probe(
        self, source: torch.Tensor, source_layout: Layout, hidden: torch.Tensor, layout: Layout
    ) -> None:
        """Finds the inputs that one output of each row depends on, which the loss may not show."""
        if not has_only_torchs_nodes(hidden):
            return
        chosen = {each.row: each.columns[len(each.columns) * 3 // 4] for each in self._samples}
        direction = torch.from_numpy(draws("probe", hidden.shape[-1]) % 201 / 100 - 1).to(hidden)
        seed = torch.zeros_like(hidden)
        for row, column in chosen.items():
            layout.by_row(seed)[row, column] = direction
        self._probing = True
        try:
            (gradient,) = torch.autograd.grad(
                hidden, source, seed, retain_graph=True, allow_unused=True
            )
        finally:
            self._probing = False
        if gradient is not None:
            self._fields["probed_positions"] = [[r, int(c)] for r, c in chosen.items()]
            self._fields["probe_gradient"] = sizes_by_token(gradient, source_layout)

    # The loss

    def _see_logits(self, logits: torch.Tensor, is_shard: bool) -> None:
        layout = self._layout(logits)
        # A wrapper returns the same logits again, or a view of them.
        if not layout or not logits.requires_grad or logits.data_ptr() == self._last_logits:
            return
        self._last_logits = logits.data_ptr()
        if self.may_probe:  # They stand in for the last norm's output, where there is no such norm.
            self._probed.setdefault("hidden", (logits, layout))
        # A copy, since Megatron's loss overwrites the logits.
        kept = KeptRows(logits, layout, losses.choose_rows(self._real, logits.shape[-1]))
        self._logits.append(kept)
        if len(self._logits) > _MOST_LOGITS:
            self._logits.popleft().rows = None
        on_gradient(logits, "loss", functools.partial(self._read_logits_gradient, kept, is_shard))

    def _read_logits_gradient(self, kept: KeptRows, is_shard: bool, gradient: torch.Tensor) -> None:
        if self._probing or kept not in self._logits:
            return
        logits, kept.rows = kept.rows, None
        if logits is None:
            self._fields["several_losses"] = True
            return
        bearing, labels, largest = losses.read_labels(kept.layout.by_row(gradient))
        known = labels.cpu().numpy()
        rows = np.flatnonzero(known.reshape(-1)[kept.places] >= 0)
        fits = [torch.zeros((0, 4), device=logits.device)]
        size = losses.rows_per_chunk(logits.shape[-1])
        for first in range(0, len(rows), size):
            chunk = rows[first : first + size]
            places = kept.places[chunk]
            fits.append(
                losses.fit_logit_rows(
                    logits[torch.from_numpy(chunk).to(logits.device)],
                    kept.layout.take(gradient, places),
                    torch.from_numpy(known.reshape(-1)[places]).to(logits.device),
                    is_shard,
                )
            )
        record = losses.loss_record(
            self.batch.ids, bearing.cpu().numpy(), known, torch.cat(fits), logits.dtype
        )
        self._fields["losses"].append({**record, "largest_entry": largest})

    def _see_hidden(self, hidden: torch.Tensor, model: Model) -> None:
        """The last norm's output is the head's input."""
        layout = self._layout(hidden)
        if not layout or not hidden.requires_grad:
            return
        places = losses.choose_rows(self._real, max(model.vocabularies, default=1))
        kept = self._hidden = KeptRows(hidden, layout, places)
        on_gradient(hidden, "loss", functools.partial(self._read_hidden_gradient, kept, model))
        if self.may_probe:
            self._probed["hidden"] = (hidden, layout)

    def _read_hidden_gradient(self, kept: KeptRows, model: Model, gradient: torch.Tensor) -> None:
        if self._probing or kept is not self._hidden:
            return
        self._note_sizes("output_gradient", kept.layout, gradient)
        for unused in self._logits:
            unused.rows = None
        hidden, kept.rows = kept.rows, None
        if hidden is None:
            self._fields["several_losses"] = True
        if hidden is None or any(each["bearing"].any() for each in self._fields["losses"]):
            return
        head = model.head()
        if head is None or not is_plain(head.weight):
            return
        if head.weight.shape != (head.out_features, hidden.shape[-1]):
            return
        bearing = self._fields["output_gradient"].cpu().numpy() != 0
        rows = np.flatnonzero(bearing.reshape(-1)[kept.places])
        places = kept.places[rows]
        candidates = losses.shifted_ids(self.batch.ids).reshape(len(losses.SHIFTS), -1)[:, places]
        fits, best = losses.fit_hidden_rows(
            hidden[torch.from_numpy(rows).to(hidden.device)],
            kept.layout.take(gradient, places),
            head,
            torch.from_numpy(candidates).to(hidden.device),
            self._compute_dtype,
        )
        clear = fits[:, 2] < losses.ROUGH_FIT
        labels = np.full(self.batch.shape, -1)
        labels.reshape(-1)[places] = best.where(clear, -1).cpu().numpy()
        record = losses.loss_record(self.batch.ids, bearing, labels, fits, hidden.dtype)
        self._fields["losses"] = [{**record, "fused": True}]

    # What two runs are compared by

    def _sample_output(self, block: int, output: torch.Tensor) -> None:
        """A sample's own tokens choose its places, so they are the same however it is batched."""
        layout = self._layout(output)
        if not layout or not self._samples or block in self._outputs:
            return
        if self._output_places is None:
            count = max(_FEWEST_OUTPUTS_PER_SAMPLE, -(-_OUTPUTS_PER_BLOCK // len(self._samples)))
            chosen = np.stack([draws(sample.digest, count) for sample in self._samples])
            places = [
                sample.row * layout.length + sample.columns[numbers % len(sample.columns)]
                for sample, numbers in zip(self._samples, chosen)
            ]
            self._output_places = (np.stack(places), chosen >> 32)
        flat, channels = (torch.from_numpy(each).to(output.device) for each in self._output_places)
        by_row = layout.by_row(output.detach())
        values = by_row[flat // layout.length, flat % layout.length, channels % output.shape[-1]]
        self._outputs[block] = values.float()
