"""A tp rank's share of the initial weights, laid out as Paddle's layers hold it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bench_specs import Weights

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Share:
    weights: Weights
    tp: int
    rank: int

    def whole(self, name: str, layer: int | None) -> Array:
        return self.weights.part(name, layer)

    def columns(self, names: list[str], layer: int) -> Array:
        """This rank's outputs of several projections, side by side. A matrix is [in, out]."""
        own = [np.split(self.whole(name, layer), self.tp)[self.rank].T for name in names]
        return np.concatenate(own, axis=-1)

    def rows(self, name: str, layer: int) -> Array:
        """This rank's inputs of a projection, as [in, out]."""
        return np.split(self.whole(name, layer).T, self.tp)[self.rank]

    def vocabulary(self, name: str, rows: int) -> Array:
        """This rank's rows of a table, with zeros for those past the vocabulary's end."""
        own = self.whole(name, None)[self.rank * rows : (self.rank + 1) * rows]
        return own if len(own) == rows else np.pad(own, [(0, rows - len(own)), (0, 0)])
