"""Rotary frequencies, computed once so that every trainer rotates alike."""

import numpy as np
from numpy.typing import NDArray

from bench_specs.model import ModelSpec


def rope_frequencies(model: ModelSpec) -> NDArray[np.float32]:
    """Radians per position for each of the `head_dim / 2` pairs.

    Pair i is elements i and i + head_dim / 2 of a head, as in Hugging Face's weights.
    """
    if model.rope_theta is None:
        raise ValueError(f"model {model.name} has no rotary positions")
    frequencies = model.rope_theta ** (-np.arange(0, model.head_dim, 2) / model.head_dim)
    if scaling := model.rope_scaling:
        # Pairs that turn often within the original context keep their frequency, those that turn
        # rarely are slowed by `factor`, and those between are blended linearly.
        turns = scaling.original_max_positions * frequencies / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return np.asarray(frequencies, dtype=np.float32)
