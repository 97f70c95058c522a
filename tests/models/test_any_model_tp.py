"""Tensor parallelism by a transformers class's own plan. The run on one rank is the oracle."""

import pytest

from tests.models.test_any_model import (
    SMALL,
    assert_trains_evaluates_and_resumes,
    losses,
    shrunk,
    verdict,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TYPES = {
    "qwen3_5_moe": "gathers its linear attention, and has norms on split heads",
    "gemma3": "ties its head, and scales its embedding",
    "gemma2": "caps its logits",
    "phi3": "has fused projections",
    "llama4": "adds to its shared expert's output in place",
    "deepseek_v32": "has latent attention and frozen indexers",
    "mimo_v2_flash": "has a sink for each head",
    "nemotron_h": "has a plan for only some kinds of layer",
    "apertus": "has a trained activation, which its plan leaves out",
    "param2moe": "has norms on split heads, which its plan leaves out",
}


@pytest.mark.full(but=["qwen3_5_moe"])
@pytest.mark.parametrize("model_type", TYPES)
def test_a_split_model_does_the_work_of_a_whole_one(bench, model_type):
    common = ("-f", "fsdp", *shrunk(bench, model_type, "--micro-batch", 2))
    whole, split = bench.run(*common), bench.run(*common, "--tp", 2)
    found = verdict(bench, whole, split)
    assert found["same_work"] == "verified", found
    assert losses(bench, split) == pytest.approx(losses(bench, whole), abs=1e-5, rel=0)
    for rank in split["ranks"]:
        assert rank["parameters"] < whole["summary"]["parameters"]


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [
        "--dp 2",
        "--dp 2 --recompute full --precision bf16",
        "--dp 2 --set fsdp.strategy=hsdp --set fsdp.shard_size=1",
        "--precision bf16",
    ],
)
def test_tp_runs_with_the_other_modes_and_resumes(bench, flags):
    keys = {"tie_word_embeddings": True}
    common = shrunk(bench, "qwen3_5_moe", "--eval-every", 5, "--micro-batch", 1, **keys)
    baseline = bench.run("-f", "fsdp", *common)
    run = bench.run("-f", "fsdp", *common, "--tp", 2, *flags.split(), "--checkpoint-every", 3)
    assert_trains_evaluates_and_resumes(bench, baseline, run)


@pytest.mark.full
@pytest.mark.parametrize("model", ["llama-tiny", "qwen3-moe-tiny", "deepseek-tiny"])
def test_the_class_of_one_of_our_architectures_is_split_too(bench, model):
    common = ("-f", "fsdp", "--model", model, *SMALL)
    theirs = bench.run(*common, "--tp", 2, "--set", "model.implementation=transformers")
    found = verdict(bench, bench.run(*common), theirs)
    assert found["same_work"] == "verified", found


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "flags", "message"),
    [
        ("gemma3n", "-f fsdp --tp 2", "transformers' tp plan changes the gradient of"),
        ("doge", "-f fsdp --tp 2", "transformers' tp plan fails"),
        ("gemma3", "-f fsdp --tp 4", "use a tp that divides 2"),
        ("gemma3", "-f fsdp --tp 2 --set fsdp.sequence_parallel=true", "leave the sequence whole"),
        ("gemma3", "-f fsdp --tp 2 --set lora.rank=4", "LoRA does not run with tp 2"),
        ("gemma3", "-f deepspeed --tp 2", "deepspeed does not support"),
    ],
)
def test_a_split_that_would_be_wrong_is_refused(bench, model_type, flags, message):
    outcome = bench("run", *shrunk(bench, model_type), *flags.split(), code=2)
    assert message in " ".join(outcome.stderr.split())
