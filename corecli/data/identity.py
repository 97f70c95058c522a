"""What stands for the data in `work_id`. Stored baselines depend on every value here."""

import hashlib
from typing import Any

from corecli.data import synthetic
from corecli.data.source import Padded, StoredArray, Synthetic

SMALL = 1 << 22
"""Arrays up to this length are hashed whole."""

_BLOCKS = 64
_BLOCK = 1 << 14


def identify(content: Synthetic | StoredArray | Padded) -> dict[str, Any]:
    if isinstance(content, Synthetic):
        held_out = {"held_out": True} if content.held_out else {}
        return {"synthetic": synthetic.VERSION, "seed": content.seed} | held_out
    if isinstance(content, StoredArray):
        return {"tokens": content.length, "digest": _digest(content)}
    return {
        "samples": content.bounds.length - 1,
        "tokens": content.tokens.length,
        "digest": _digest(content.tokens, content.labels, content.bounds),
    }


def _digest(*arrays: StoredArray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if array.length <= SMALL:
            starts = list(range(0, array.length, _BLOCK))
        else:
            starts = [(array.length - _BLOCK) * i // (_BLOCKS - 1) for i in range(_BLOCKS)]
        for start in starts:
            digest.update(array.read(start, min(start + _BLOCK, array.length)).astype("<i4").data)
    return digest.hexdigest()[:16]
