"""`bench model` on types that only transformers has. Its counts and torch's are the oracle."""

import json
from pathlib import Path

import pytest

from corecli.models.source import presets
from tests.conftest import ROOT
from tests.models.traced_presets import traced_copy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CONFIGS = Path(__file__).with_name("other_configs")
PARAMETERS = {
    **dict.fromkeys(("ernie4_5", "granite", "phi3", "smollm3"), 325_184),
    "gemma2": 325_696,
    "gemma3_text": 325_824,
    "olmo2": 325_568,
    "gpt_neox": 295_040,
    "glm4_moe": 382_016,
    "gpt_oss": 776_544,
    "kimi_k2": 379_104,
    "qwen3_next": 321_448,
}
"""As transformers counted them on the meta device."""
UNVISITED = {
    "glm4_moe": 3 * 6 * (3 * 64 * 32),
    "kimi_k2": 3 * 6 * (3 * 64 * 32),
    "gpt_oss": 4 * 2 * (3 * 64 * 192 + 2 * 192 + 64),
    "qwen3_next": 4 * 2 * (3 * 64 * 32),
}
"""Sparse layers × the experts that a token does not visit × an expert's parameters."""
BIASES = {"attention_bias": True, "mlp_bias": True, "use_bias": True, "use_qk_norm": True}


def keys_of(name):
    return json.loads((CONFIGS / f"{name}.json").read_text())


def counted(bench, keys, *arguments):
    (bench.folder / "config.json").write_text(json.dumps(keys))
    return bench("model", "config.json", *arguments, "--json").json


def build(keys, device):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), **eager)


@pytest.mark.full(but=["gpt_oss", "qwen3_next", "kimi_k2"])
@pytest.mark.parametrize("name", PARAMETERS)
def test_each_type_is_counted(bench, name):
    figures = counted(bench, keys_of(name))
    assert "note" not in figures
    assert figures["parameters"] == PARAMETERS[name]
    assert figures["active_parameters"] == PARAMETERS[name] - UNVISITED.get(name, 0)
    assert figures["flops_per_token"] > 6 * figures["matmul_weights"] > 0
    assert figures["untrainable"] == []


def test_a_second_count_imports_no_framework(bench):
    first = counted(bench, keys_of("gpt_oss"))
    again = bench("model", "config.json", "--json", env={"PYTHONVERBOSE": "1"})
    assert again.json == first
    assert "import 'torch'" not in again.stderr


def test_only_the_layers_with_a_window_attend_fewer_keys(bench):
    figures = counted(bench, keys_of("gpt_oss"), "--seq-len", 256, "--flops", "full")
    assert figures["attention_flops_per_token"] == 12 * 64 * (32 + 256 + 32 + 256)


def test_llama_4_attends_within_chunks_and_counts_only_the_chosen_expert(bench):
    """Shrunk, it has a layer with chunks of 16 and one without, and visits 1 of 8 experts."""
    figures = counted(
        bench, {"model_type": "llama4"}, "--shrink", "--seq-len", 40, "--flops", "full"
    )
    chunked = (16 * 16 + 16 * 16 + 8 * 8) / 40
    assert figures["attention_flops_per_token"] == pytest.approx(12 * 128 * (chunked + 40))
    attention, expert = 128 * (128 + 64 + 64 + 128), 3 * 128 * 96
    assert figures["matmul_weights"] == 2 * (attention + 2 * expert) + 512 * 128


@pytest.mark.parametrize(("seq_len", "known"), [(16, True), (17, False)])
def test_sparse_attention_has_flops_only_while_it_chooses_every_key(bench, seq_len, known):
    figures = counted(bench, {"model_type": "deepseek_v32"}, "--shrink", "--seq-len", seq_len)
    assert ("flops_per_token" in figures) == known
    assert ("sparse or compressed" in figures.get("note", "")) != known


def test_compressed_attention_has_no_flops(bench):
    figures = counted(bench, {"model_type": "deepseek_v4"}, "--shrink", "--seq-len", 64)
    assert "flops_per_token" not in figures
    assert "sparse or compressed" in figures["note"]


def test_a_depthwise_convolution_costs_its_own_weights(bench):
    """A layer of LFM2 has one of 3 weights for each channel. torch's counter ignores the groups."""
    keys = {"model_type": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "conv"]}
    assert counted(bench, keys, "--shrink")["attention_flops_per_token"] == 2 * 6 * 3 * 128


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "model.heads=2"], "edit a copy of its config"),
        (["--set", "model.layers=99"], "can only cut"),
        (["--seq-len", 0], "seq_len"),
    ],
)
def test_what_a_trace_cannot_follow_is_refused(bench, arguments, message):
    assert message in bench("model", CONFIGS / "phi3.json", *arguments, code=2).stderr


def test_fewer_layers_are_the_first_ones(bench):
    keys = keys_of("glm4_moe")
    expected = build(keys | {"num_hidden_layers": 2}, "meta").num_parameters()
    assert counted(bench, keys, "--set", "model.layers=2")["parameters"] == expected


@pytest.mark.full(but=["gpt_oss"])
@pytest.mark.parametrize("name", sorted(PARAMETERS.keys() - {"kimi_k2"}))
def test_defaults_biases_and_flops_agree_with_transformers(bench, name):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    for keys in ({"model_type": name}, keys_of(name) | BIASES):
        assert counted(bench, keys)["parameters"] == build(keys, "meta").num_parameters()

    # So short a sequence would be padded to one of linear attention's chunks.
    keys = keys_of(name) | {"full_attention_interval": 1}
    with FlopCounterMode(display=False) as counter:
        build(keys, "cpu")(torch.arange(3, 14)[None], use_cache=False).logits.sum().backward()
    uncounted = sum(
        sum(operations.values())
        for module, operations in counter.get_flop_counts().items()
        if module.endswith("rotary_emb")
    )
    router_rows = {"glm4_moe": 3 * 8, "gpt_oss": 4 * 4, "qwen3_next": 4 * (4 + 1)}.get(name, 0)
    ours = counted(bench, keys, "--seq-len", 11, "--flops", "full")["flops_per_token"]
    assert counter.get_total_flops() - uncounted == 11 * (ours + 6 * 64 * router_rows)


@pytest.mark.full(but=["deepseek-tiny", "gpt2"])
@pytest.mark.parametrize("name", presets())
def test_a_trace_of_a_preset_gives_the_counts_of_its_formulas(bench, name):
    own = bench("model", name, "--seq-len", 8192, "--set", "model.mtp_layers=0", "--json").json
    figures = bench("model", "--json", "--seq-len", 8192, traced_copy(bench, own["model"])).json
    assert figures["model"]["family"] == "other"
    for key in ("parameters", "active_parameters", "matmul_weights", "flops_per_token"):
        assert figures[key] == own[key]


def test_the_text_model_of_a_multimodal_config_is_counted_and_no_code_runs(bench):
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "model_type": "gemma3",
        "text_config": keys_of("gemma3_text"),
        "vision_config": vision,
    }
    config |= {"tie_word_embeddings": False, "auto_map": {"AutoConfig": "own.Config"}}
    (bench.folder / "own.py").write_text("open('ran', 'w')")
    figures = counted(bench, config)
    assert figures["parameters"] == figures["active_parameters"] == PARAMETERS["gemma3_text"]
    assert figures["model"]["trace"]["model_type"] == "gemma3_text"
    assert "without the repository's own code" in figures["note"]
    assert not (bench.folder / "ran").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "home-made"}, "knows model_type home-made"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "not a causal language model"),
    ],
)
def test_what_is_no_causal_language_model_is_refused(bench, keys, message):
    (bench.folder / "config.json").write_text(json.dumps(keys))
    assert message in " ".join(bench("model", "config.json", code=2).stderr.split())


def test_a_traced_model_follows_the_workloads_schema(bench):
    import jsonschema

    schema = json.loads((ROOT / "specs/schemas/workload.schema.json").read_text())
    jsonschema.validate({"model": counted(bench, keys_of("gpt_oss"))["model"]}, schema)
