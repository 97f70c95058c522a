"""The same architecture at a few million parameters, with a layer of each kind.

The rules go by the names of a config's keys, which transformers' models largely share.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from bench_specs.errors import UnsupportedError
from bench_specs.kit.any_model.building import build
from bench_specs.kit.any_model.configs import Keys, own_spelling, plain_keys, with_layers
from bench_specs.kit.any_model.kinds import first_of_each, layer_kinds
from bench_specs.shrunk import EXPERTS, FFN, HEAD_DIM, HEADS, HIDDEN, RANK, REACH, VISITED, VOCAB

_MOST_PARAMETERS = 50_000_000
_FEWEST_LAYERS = 2
_MOST_POSITIONS = 8192
"""Of a model that may have a table of them."""
_UNSTATED = {
    "num_key_value_heads": HEADS,
    "head_dim": HEAD_DIM,
    "default_language": "en_XX",
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": VISITED,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD_DIM,
    "indexer_budget": REACH,
    "indexer_compress_ratio": 4,
}
"""Some of transformers' default configs leave these out, though their classes need them."""


def _rules(head_dim: int, keys: Keys) -> dict[str, Callable[[Any], Any]]:
    """The first pattern that matches a key gives its new value."""
    inner = HIDDEN * int(keys.get("mamba_expand") or keys.get("expand") or 2)

    def like_a_head(value: int) -> int:
        """It keeps the sums and the ratios among the parts of a head."""
        return max(2, 2 * round(value * HEAD_DIM / head_dim / 2))

    return {
        r".*token_(id|index)": lambda value: min(value, VOCAB - 1),
        r".*vocab_size.*": lambda _: VOCAB,
        r"hidden_size|emb_dim|d_model|n_embd|(word_)?embed(ding|_proj)?_(size|dim)": lambda _: (
            HIDDEN
        ),
        r"lru_width|attention_hidden_size": lambda v: v * HIDDEN // keys["hidden_size"],
        r"mamba_d_ssm": lambda _: inner,
        r"mamba_(d_head|head_?dim)": lambda _: inner // HEADS,
        r".*(intermediate|ffn_hidden)_size.*|.*ffn_dim|n_inner|dff|moe_latent_size": lambda _: FFN,
        r".*head_(dim|size)|rotary_dim|kv_channels|d_head": like_a_head,
        r".*state_size|mamba_d_state|hidden_size_per_layer_input": lambda value: min(value, 16),
        r".*_rank": lambda value: min(value, RANK),
        r".*(key_value|key|kv)_(n_)?heads|(.*_)?(n|o|num)_groups?|num_expert_group": lambda value: (
            min(value, 2)
        ),
        r"index_num_heads": lambda value: min(value, 2),
        r".*_heads?": lambda _: HEADS,
        r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k": lambda v: min(v, VISITED),
        r"(moe_)?(num_local|n_routed|num)_experts": lambda value: min(value, EXPERTS),
        r"topk_group": lambda _: 1,
        r"sliding_window|.*window_size|(.*_)?chunk_size|index_topk": lambda v: min(v, REACH),
        r"heavily_compressed_attention|indexer_budget": lambda value: min(value, REACH),
        r"n_positions": lambda value: min(value, _MOST_POSITIONS),
    }


def _narrowed(keys: Keys, rules: dict[str, Callable[[Any], Any]]) -> Keys:
    changed = dict(keys)
    for key, value in keys.items():
        rule = next((each for pattern, each in rules.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict):
            changed[key] = _narrowed(value, rules)
        elif rule and type(value) is int and value > 0:
            changed[key] = rule(value)
        elif rule and isinstance(value, list) and all(type(each) is int for each in value):
            changed[key] = [each and rule(each) for each in value]
        elif value is None and key in _UNSTATED:
            changed[key] = _UNSTATED[key]
    if keys.get("num_key_value_heads", 0) == keys.get("num_attention_heads"):
        changed["num_key_value_heads"] = HEADS  # Latent attention needs them to stay equal.
    return changed


def shrunk_configs(keys: Keys) -> Iterator[Keys]:
    """Ever deeper ones, since a layer's kind may follow from its number in ways that no key shows.

    Each builds, and has every kind of layer.
    """
    heads, hidden = (
        keys.get(own_spelling(keys, key)) for key in ("num_attention_heads", "hidden_size")
    )
    derived = hidden // heads if hidden and isinstance(heads, int) else HEAD_DIM
    narrow = _narrowed(keys, _rules(keys.get("head_dim") or derived, keys))
    if heads is None and "num_heads" in keys and "expand" in keys:  # Mamba 2's are its only heads.
        narrow["head_dim"] = HIDDEN * keys["expand"] // HEADS
    kinds = layer_kinds(build(narrow))
    for kept in _choices_of_layers(kinds):
        try:
            model = build(with_layers(narrow, len(kinds), kept))
        except Exception:  # A config checks its layers' pattern with errors of any type.
            continue
        if layer_kinds(model) == [kinds[layer] for layer in kept]:
            if (size := model.num_parameters()) > _MOST_PARAMETERS:
                raise UnsupportedError(f"the rules for shrinking leave it {size:,} parameters")
            yield plain_keys(model.config)


def _choices_of_layers(kinds: list[Hashable]) -> list[tuple[int, ...]]:
    count = len(kinds)
    firsts = sorted({*first_of_each(kinds), *range(min(count, _FEWEST_LAYERS))})
    if len(set(kinds)) >= _FEWEST_LAYERS:
        firsts = first_of_each(kinds)
    choices = (firsts, sorted({*firsts, count - 1}), range(firsts[-1] + 1), range(count))
    return list(dict.fromkeys(map(tuple, choices)))
