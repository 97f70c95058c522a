"""The estimate's memory against the peak of the real trainers' live tensors.

Nothing is compiled here, and Megatron runs without Transformer Engine.
"""

import json

import pytest

from corecli.estimate.cluster import find_cluster
from corecli.estimate.step import Estimate
from corecli.workload.file import read_workload_file
from corecli.workload.request import merged
from corecli.workload.resolve import resolve
from tests.conftest import ROOT

pytestmark = pytest.mark.slow

BASE = {
    "model": {"name": "llama3-8b", "layers": 4},
    "device": "cuda",
    "precision": "bf16",
    "seq_len": 8192,
    "micro_batch": 1,
}
EXPERTS = {"model.name": "qwen3-30b-a3b", "model.experts.count": 16, "dp": 4, "ep": 4}
LATENT = {"model.name": "deepseek-v3", "model.experts.count": 16, "model.mtp_layers": 0}
LATENT |= {"model.experts.dense_layers": 1, "dp": 8, "ep": 8}
GATHERED = {"fsdp.gradient_sync": "last", "fsdp.reshard_after_forward": False}
CASES = {
    "megatron-one-rank": {},
    "megatron-tp": {"dp": 2, "tp": 2, "megatron.sequence_parallel": True},
    "megatron-tp-whole-stream": {"tp": 2},
    "megatron-first-stage": {"dp": 2, "pp": 2},
    "megatron-recomputed": {"dp": 8, "recompute": "full", "seq_len": 2048},
    "megatron-unfused": {"dp": 8, "megatron.attention": "unfused", "seq_len": 4096},
    "megatron-experts": EXPERTS,
    "megatron-latent": LATENT,
    "megatron-lora": {"lora.rank": 16},
    "fsdp-one-rank": {},
    "fsdp-sharded": {"dp": 8},
    "fsdp-tied": {"dp": 8, "model.name": "llama3.2-1b", "seq_len": 2048},
    "fsdp-short": {"dp": 8, "seq_len": 1024},
    "fsdp-recomputed": {"dp": 8, "recompute": "full"},
    "fsdp-gathered": {"dp": 8, **GATHERED},
    "fsdp-tp": {"dp": 2, "tp": 2, "fsdp.sequence_parallel": True},
    "fsdp-first-stage": {"dp": 2, "pp": 2},
    "fsdp-cp": {"cp": 2},
    "fsdp-experts": EXPERTS,
    "fsdp-latent": LATENT,
    "fsdp-lora": {"dp": 8, "lora.rank": 16},
}


def error(on_meta, framework, request, **how):
    """On the first rank."""
    peak = on_meta(framework, request, **how)["peak_bytes"]
    plain = {"megatron.transformer_engine": False, "fsdp.compile": False}
    workload = resolve(merged(request, plain), framework)
    estimated = Estimate(workload, find_cluster("H200")).rank_memory_bytes[0]
    print(f"{estimated / 2**30:.1f} GiB against {peak / 2**30:.1f}: {estimated / peak - 1:+.1%}")
    return estimated / peak - 1


@pytest.mark.full(but=["megatron-tp", "fsdp-sharded"])
@pytest.mark.parametrize("name", CASES)
def test_four_layers(on_meta, name):
    keys = CASES[name]
    request = merged(BASE, keys | {"global_batch": 2 * keys.get("dp", 1) * keys.get("pp", 1)})
    assert abs(error(on_meta, name.partition("-")[0], request)) < 0.05


@pytest.mark.full
@pytest.mark.parametrize("tp", [1, 4])
@pytest.mark.parametrize("model_type", ["granite", "phi3", "olmo2", "gemma2"])
def test_a_class_of_transformers(on_meta, bench, model_type, tp):
    """The plans of Phi-3 and OLMo 2 leave attention whole, and Gemma 2 caps its logits."""
    config = bench.folder / "config.json"
    config.write_text(json.dumps({"model_type": model_type, "num_hidden_layers": 8}))
    request = BASE | {"model": bench("model", config, "--json").json["model"], "seq_len": 2048}
    request |= {"dp": 2, "tp": tp, "micro_batch": 4, "global_batch": 16}
    assert abs(error(on_meta, "fsdp", request)) < 0.05


@pytest.mark.full
@pytest.mark.parametrize("framework", ["megatron", "fsdp"])
def test_the_8b_example(on_meta, framework):
    request = read_workload_file(ROOT / "examples/llama3-8b.toml")
    assert abs(error(on_meta, framework, request, micro_batches=2)) < 0.03
