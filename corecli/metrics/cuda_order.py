"""Which cards a run trains on. NVML lists them all in its own order, whatever CUDA is shown."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bench_specs import UnsupportedError

_MIG = "the run is on a MIG slice, and the card's figures are not the slice's."


class Card(NamedTuple):
    handle: Any
    uuid: str
    name: str
    pci: tuple[int, int, int]
    partitioned: bool = False


def cards_of_run(cards: Sequence[Card], ranks: int, environment: Mapping[str, str]) -> list[Card]:
    """CUDA's devices 0 to `ranks` − 1. Raises rather than guess."""
    ordered = sorted(cards, key=lambda card: card.pci)
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    entries = list(map(str, range(len(cards)))) if listed is None else listed.split(",")
    entries = [entry.strip() for entry in entries[:ranks]]
    if any(entry.startswith("MIG-") for entry in entries):
        raise UnsupportedError(_MIG)
    chosen = [card for entry in entries if (card := _card(entry, ordered))]
    if len({card.uuid for card in chosen}) < ranks:
        shown = "NVML lists" if listed is None else f"CUDA_VISIBLE_DEVICES={listed} names"
        raise UnsupportedError(f"{shown} fewer cards than the run's {ranks}.")
    if any(card.partitioned for card in chosen):
        raise UnsupportedError(_MIG)
    # By default CUDA puts the card that it thinks fastest first, and does not say how it decides.
    by_speed = environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    numbered = not all(entry.startswith("GPU-") for entry in entries)
    if by_speed and numbered and ranks < len(cards) and len({card.name for card in cards}) > 1:
        raise UnsupportedError(
            "this machine has cards of several kinds, so CUDA's numbers for them are not known; "
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID, or give UUIDs in CUDA_VISIBLE_DEVICES."
        )
    return chosen


def _card(entry: str, cards: Sequence[Card]) -> Card | None:
    """An entry is a number, after which CUDA ignores any text, or a unique prefix of a UUID."""
    if entry.startswith("GPU-"):
        matches = [card for card in cards if card.uuid.startswith(entry)]
        return matches[0] if len(matches) == 1 else None
    number = re.match(r"\+?\d+", entry)
    return cards[int(number[0])] if number and int(number[0]) < len(cards) else None
