"""One pipeline stage of the model; without a pipeline, all of it."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench_fsdp.layers import Layer, Rotary, make_norm
from bench_fsdp.tensors import DTYPES, local
from bench_specs import NO_LOSS, Stage, Workload


class Transformer(nn.Module):
    """Built on the meta device, so that a rank never holds more than its shards."""

    def __init__(self, workload: Workload, stage: Stage, device: torch.device) -> None:
        super().__init__()
        model = workload.model
        rotary = Rotary(workload, device, DTYPES[workload.precision]) if model.rope_theta else None
        learned = stage.embedding and rotary is None
        with torch.device("meta"):
            self.tok_embeddings = _table(model.vocab, model.hidden) if stage.embedding else None
            self.positions = _table(model.max_positions, model.hidden) if learned else None
            self.layers = nn.ModuleDict({str(i): Layer(workload, rotary) for i in stage.layers})
            self.norm = make_norm(model) if stage.norm else None
            self.lm_head = nn.Linear(model.hidden, model.vocab, bias=False) if stage.head else None
        self.stage = stage
        self.tied = model.tied and stage.embedding and stage.head
        self.autocast: torch.dtype | None = None
        """Set where no FSDP wrapper casts the weights."""
        self.tie()

    def tie(self) -> None:
        """Share the embedding's weight with the head. Whatever replaces parameters undoes this."""
        if self.tied and self.lm_head is not None and self.tok_embeddings is not None:
            self.lm_head.weight = self.tok_embeddings.weight

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Hidden states, or from the head's stage the sum of the token losses.

        With the loss taken here, a pipeline need not keep logits until their backward pass.
        """
        with torch.autocast(x.device.type, self.autocast) if self.autocast else nullcontext():
            if self.tok_embeddings is not None:
                tokens, x = x, self.tok_embeddings(x)
                if self.positions is not None:
                    x = x + self.positions(torch.arange(tokens.shape[1], device=x.device)[None])
            for layer in self.layers.values():
                x = layer(x)
            if self.norm is not None:
                x = self.norm(x)
            if self.lm_head is None:
                return x
            logits = self.lm_head(x).flatten(0, 1).float()
        targets = labels.flatten()
        return local(
            functional.cross_entropy(logits, targets, ignore_index=NO_LOSS, reduction="sum")
        )


def _table(rows: int, width: int) -> nn.Embedding:
    # Given a weight, the module skips its random fill, which is slow even on the meta device.
    return nn.Embedding(rows, width, _weight=torch.empty(rows, width))
