"""The samples that the observers kept, as a workload's data."""

import json
import math
from itertools import chain
from pathlib import Path
from typing import Any

from bench_specs import UnsupportedError
from bench_specs.trainer import NO_LOSS
from corecli.audit.ranks import AuditedStep

Sample = dict[str, list[int]]
_FILLER: Sample = {"inputs": [0], "targets": [NO_LOSS]}
"""A workload's steps all have as many samples, so these fill a short one, as an epoch's last."""


def read_steps(kept: Path, ranks: int) -> list[list[Sample]]:
    """Each step's samples, over all ranks."""
    by_rank = [
        map(json.loads, (kept / f"rank{rank}.jsonl").read_bytes().splitlines())
        for rank in range(ranks)
    ]
    steps = list(zip(*by_rank, strict=False))
    if any(samples is None for step in steps for samples in step):
        raise UnsupportedError(
            "the script's labels could not be seen; pass them to the model as `labels`, or to "
            "torch's cross_entropy."
        )
    return [list(chain(*step)) for step in steps]


def check_labels(samples: list[Sample], first: AuditedStep) -> None:
    """The labels that were kept must be those that the first step's gradient shows to bear loss."""
    passes = [each for audit in first.ranks for each in audit.passes if each.losses]
    if any((each.losses[-1].bearing & ~each.real).any() for each in passes):
        raise UnsupportedError(
            "no workload can express the script's loss on padding, as where the last pad on the "
            "left predicts a sample's first token; pad on the right, or set those labels to -100."
        )
    bearing = sum(int(each.losses[-1].bearing.sum()) for each in passes)
    labelled = sum(target != NO_LOSS for sample in samples for target in sample["targets"])
    if bearing != labelled:
        raise UnsupportedError(
            f"no workload can express the script's loss, which {bearing:,} tokens of its first "
            f"step bear, where {labelled:,} have labels."
        )


def write_samples(steps: list[list[Sample]], ranks: int, file: Path) -> dict[str, Any]:
    """Returns the workload's keys for them. A sample's last token is only a label."""
    batch = math.ceil(max(map(len, steps)) / ranks) * ranks
    with file.open("w", encoding="utf-8") as output:
        for samples in steps:
            for sample in samples + [_FILLER] * (batch - len(samples)):
                inputs, targets = sample["inputs"], sample["targets"]
                row = {"input_ids": [*inputs, max(targets[-1], 0)], "labels": [NO_LOSS, *targets]}
                output.write(json.dumps(row) + "\n")
    longest = max(len(sample["inputs"]) for sample in chain(*steps))
    return {"data": str(file), "steps": len(steps), "global_batch": batch, "seq_len": longest}
