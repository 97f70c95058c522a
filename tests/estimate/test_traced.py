"""Estimates of models that only transformers has. The formulas for our own are the oracle."""

import json

import pytest

from corecli.models.source import presets
from tests.models.traced_presets import traced_copy

pytestmark = pytest.mark.slow

CLUSTER = ("--device-name", "H100", "--precision", "bf16", "--global-batch", 64)
LENGTH = ("--seq-len", 4096)
SETTINGS = {
    "fsdp": "-f fsdp --dp 8 --set model.implementation=transformers",
    "split-by-plan": "-f fsdp --dp 4 --tp 2 --set model.implementation=transformers",
    "megatron": "-f megatron --dp 2 --tp 2 --pp 2",
    "mostly-activations": "-f fsdp --dp 8 --micro-batch 8 --set model.implementation=transformers",
    "mostly-fused-activations": "-f megatron --dp 8 --micro-batch 8",
}


def default_config(bench, model_type):
    (bench.folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return "config.json"


@pytest.mark.full(but=["gpt2", "deepseek-tiny"])
@pytest.mark.parametrize("name", presets())
def test_a_traced_preset_is_estimated_as_its_formulas_are(bench, name):
    preset = (name, "--set", "model.mtp_layers=0")
    fields = bench("model", *preset, "--json").json["model"]
    models = (preset, [traced_copy(bench, fields)])
    for setting, own_flags in SETTINGS.items():
        length = min(4096, fields["max_positions"])
        flags = [*CLUSTER, *own_flags.split(), "--seq-len", length, "--json"]
        if setting == "split-by-plan" and fields["family"] == "gpt2":
            continue  # transformers has no plan for GPT-2.
        if "--tp" in flags and fields["heads"] % 2:
            flags[flags.index("--tp") + 1] = 5  # GPT-2 XL has 25 heads.
        own, found = (bench("estimate", "--model", *each, *flags).json for each in models)
        for key in ("step_seconds", "peak_memory_bytes"):
            assert found[key] == pytest.approx(own[key], rel=0.05), (setting, key)


def test_a_framework_that_lacks_the_architecture_is_estimated_tuned_and_laid_out(bench):
    model = ("--model", default_config(bench, "qwen3_next"), "-f", "megatron")
    made = bench("estimate", *model, *CLUSTER, *LENGTH, "--dp", 32, "--ep", 32, "--json").json
    assert 0 < made["mfu"] < 1
    assert "the architecture" in made["extrapolated_in"]
    assert "lacks the architecture qwen3_next" in made["warnings"][-1]

    tuned = bench("tune", *model, *CLUSTER, *LENGTH, "--devices", 32)
    assert "lacks this architecture" in " ".join((tuned.stdout + tuned.stderr).split())
    plan = bench("layout", "plan", "--model", "config.json", "--pp", 4, "--json").json
    assert plan["layout"].count("|") == 3


def test_tune_says_that_a_class_has_no_tp_plan(bench):
    model = ("--model", default_config(bench, "gpt_oss"), "-f", "fsdp", "--devices", 8)
    said = bench("tune", *model, *CLUSTER, *LENGTH, "--global-batch", 2, code=2).stderr
    assert "no tp plan" in " ".join(said.split())


def test_attention_that_a_plan_leaves_whole_is_no_faster_under_tp(bench):
    """Phi-3's plan gathers its heads on every rank, and Granite's does not."""
    for model_type, share in (("phi3", 1), ("granite", 1 / 4)):
        flags = ("--model", default_config(bench, model_type), "-f", "fsdp", "--micro-batch", 1)
        whole, split = (
            bench("estimate", *flags, *CLUSTER, "--seq-len", 2048, "--tp", tp, "--json").json
            for tp in (1, 4)
        )
        assert split["causes"]["attention"] == pytest.approx(share * whole["causes"]["attention"])


def test_sparse_attention_is_estimated_without_flops(bench):
    model = ("--model", default_config(bench, "deepseek_v32"), "-f", "fsdp", "--dp", 64)
    made = bench("estimate", *model, *CLUSTER, *LENGTH, "--json").json
    assert made["step_seconds"] > 0
    assert not made.keys() & {"mfu", "tflops_per_device"}
    assert "sparse or compressed" in made["warnings"][0]
