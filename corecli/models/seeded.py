"""Weights made from a seed, each tensor on its own, so that a rank makes only what it owns."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from bench_specs import ModelSpec, Weights

_BLOCK = 1 << 16  # Even, since a draw gives two values; small enough to stay in the CPU's cache.


class SeededWeights(Weights):
    """Uniform noise with standard deviation `init_std`, around 1 for a norm's gain and 0 otherwise.

    Gains and biases are noisy too, so that a trainer that mixes them up differs at step 1.
    Stored baselines depend on these values: they must never change.
    """

    def __init__(self, model: ModelSpec, seed: int) -> None:
        super().__init__(model)
        self.seed = seed

    def tensor(self, name: str) -> NDArray[np.float32]:
        tensor = np.empty(self.shapes[name], dtype=np.float32)
        digest = hashlib.sha256(f"{self.seed}:{name}".encode()).digest()
        # NumPy promises the same raw bits in every version, which its distributions do not.
        stream = np.random.PCG64(int.from_bytes(digest, "little"))
        scale = np.float32(self.model.init_std * math.sqrt(3) / 2**22)
        values = tensor.reshape(-1)
        for start in range(0, values.size, _BLOCK):
            block = values[start : start + _BLOCK]
            words = stream.random_raw((block.size + 1) // 2).astype("<u8", copy=False).view("<i4")
            block[:] = words[: block.size] >> 9  # 23 bits and a half fit a float32 exactly.
            block += np.float32(0.5)
            block *= scale
        if tensor.ndim == 1 and name.endswith(".weight"):
            tensor += np.float32(1)
        return tensor
