"""What the `bench` process asks of `transformers_process`, and what it is told."""

from typing import Any

from bench_specs.base import Document

ANSWER_FILE = "answer.json"
VALUES_FILE = "values.safetensors"
"""Beside the answer: the tensors that no other file holds as the model needs them."""


class Question(Document):
    config: str
    """The text of a `config.json`."""
    shrink: bool = False
    changes: dict[str, int] = {}
    """New values for any of the model's `layers`, `vocab` and `max_positions`."""
    checkpoint: list[str] = []
    """If its safetensors files are given, the question is only where they hold each tensor."""
    tp: bool = False
    """Whether the question is only how far the model's own plan can split it."""


class Answer(Document):
    error: str | None = None
    fields: dict[str, Any] = {}
    """Those of a `ModelSpec`, but for its name."""
    noise: dict[str, tuple[float, float]] = {}
    """The mean and the standard deviation of each seeded parameter that is not among `places`."""
    largest_tp: int | None = None
    """Any tp that divides it can split the layers by the model's own plan."""
    why_no_tp: str | None = None
    """It has no plan, or one that changes its training."""
    places: dict[str, tuple[str, str]] = {}
    """The file and the key of each stored tensor. The file may be `VALUES_FILE`."""
