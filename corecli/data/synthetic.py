"""Seeded, learnable tokens.

A walk round a ring of a few ids, which are scattered over the vocabulary. Each id has four
successors of unequal odds, and a few positions show a uniform id instead, so that any can occur.
Stored baselines depend on every value here: a change needs a new VERSION.
"""

import numpy as np

from corecli.data.source import Synthetic, Tokens

VERSION = 1

_RING = 32
_MOVES = np.repeat([1, 5, 12, 22], [10, 3, 2, 1])
_NOISE = 8  # in 256
_WALK = 128  # The walk starts afresh this often, so any position is reached at once.


class SyntheticStream:
    """Draws on raw bits alone, which NumPy keeps stable across versions, unlike distributions."""

    def __init__(self, spec: Synthetic, vocab: int) -> None:
        self._vocab = vocab
        self._seed = np.random.SeedSequence([spec.seed, 2 if spec.held_out else 1])
        # Held-out data shares the ring, so that training lowers its loss too.
        size = min(_RING, vocab)
        order, jitter = np.random.PCG64([spec.seed, 0]).random_raw((2, size)) >> np.uint64(1)
        ids = np.arange(size) * vocab // size + jitter.astype(np.int64) % (vocab // size)
        self._ring = ids[np.argsort(order, kind="stable")]

    def read(self, start: int, stop: int) -> Tokens:
        skipped = start % _WALK
        walks = -(-(stop - start + skipped) // _WALK)
        generator = np.random.PCG64(self._seed)
        generator.advance(start - skipped)
        bits = (generator.random_raw((walks, _WALK)) >> np.uint64(1)).astype(np.int64)
        moves = _MOVES[bits & 15]
        moves[:, 0] = bits[:, 0] >> 12 & 255
        walk = self._ring[moves.cumsum(axis=1) % len(self._ring)]
        tokens = np.where(bits >> 4 & 255 < _NOISE, (bits >> 20) % self._vocab, walk)
        return tokens.ravel()[skipped : skipped + stop - start]
