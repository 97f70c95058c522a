"""Taking each token to its experts and back: the sorting on a device, and the traffic of ep."""

from typing import NamedTuple

from corecli.estimate.collectives import Group
from corecli.estimate.parts import Setting


class Dispatch(NamedTuple):
    """Of one pass through one layer, there and back."""

    sorted_bytes: float
    exchange_seconds: float


def dispatch(setting: Setting, ranks: Group) -> Dispatch:
    """If the routing is even. `ranks` are those of ep."""
    token_bytes = setting.model.hidden * setting.width
    rows = setting.routed_rows * token_bytes
    fused = setting.execution.fused_dispatch
    # Rows are sorted by expert and back. A plain all-to-all needs that on both of its sides.
    sortings = 2 if ranks.size == 1 or fused else 4
    weighting = 0 if setting.execution.fused_activation else 3
    one_way = _fused_exchange(setting, ranks) if fused else ranks.all_to_all(rows)
    return Dispatch(rows * (2 * sortings + weighting), 2 * one_way)


def _fused_exchange(setting: Setting, ranks: Group) -> float:
    """A token crosses the network once for each node, and the links once for each device."""
    model = setting.model
    experts = model.experts
    if experts is None or ranks.size == 1:
        return 0.0

    def visited(places: float) -> float:
        """How many of so many equal shares of the experts a token goes to, on average."""
        open_to_it = max(1.0, places * experts.active_groups / experts.groups)
        return float(open_to_it * (1 - (1 - 1 / open_to_it) ** experts.active))

    stream = setting.stream_tokens * model.hidden * setting.width
    nodes = ranks.size / ranks.local
    within = visited(ranks.size) * (1 - 1 / ranks.local) / ranks.rates.dispatch_link
    between = visited(nodes) * (1 - 1 / nodes) / ranks.rates.network
    return stream * max(within, between) + ranks.wait
