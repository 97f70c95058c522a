"""What tests/frameworks leaves out of the FSDP plugin: refusals, its syntax, and its options."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

from bench_fsdp.plugin import bench_format_skip
from tests.support.options import (
    COMMON,
    GPT2,
    LATE_START,
    SGD,
    Effect,
    _plain_run,
    arguments,
    check_effect,
    check_refused,
    effects,
)

EXPERTS = "--model qwen3-moe-tiny"
REFUSALS = {
    "--dp 2 strategy=none": "cannot keep dp 2 replicas in step",
    "--dp 2 strategy=ddp cpu_offload=true": "cpu_offload has no meaning for fsdp.strategy ddp",
    "--dp 2 shard_size=1": "shard_size needs fsdp.strategy=hsdp",
    "strategy=hsdp": "dp 1 is not a multiple of fsdp.shard_size 2",
    "min_params=10": "min_params needs fsdp.wrap=size",
    "--dp 2 reduce_dtype=bf16": "would round an fp32 run's gradients",
    "--dp 2 strategy=fsdp1 cpu_offload=true": "cannot run fsdp1 cpu offload on cpu",
    "--pp 2 strategy=fsdp1": "fsdp1 runs without tp and pp only",
    "strategy=fsdp1 forward_prefetch=2": "at most one unit ahead",
    "strategy=fsdp1 reshard_after_backward=false": "not a setting of fsdp1",
    "--precision bf16 strategy=fsdp1 gradient_sync=last": "adds up gradients in bf16",
    "sequence_parallel=true": "sequence_parallel needs tp above 1",
    "--tp 2 --seq-len 15 sequence_parallel=true": "seq_len 15 to be a multiple of tp 2",
    "--tp 4": "kv_heads 2 is not a multiple of tp 4",
    "--tp 2 strategy=ddp": "ddp cannot hold tp's DTensor weights",
    "--model gpt2 --dp 4 --tp 2 --checkpoint-every 2": "cannot save model.vocab 50257",
    "--cp 8": "cp 8 does not divide a rank's 4 attention heads",
    "--cp 2 strategy=none": "cannot keep dp 1 × cp 2 replicas in step",
    f"{EXPERTS} --dp 2 --ep 2 strategy=ddp": "ep needs fsdp.strategy fsdp2 or hsdp",
    f"{EXPERTS} --dp 4 --ep 4 strategy=hsdp": "shard_size 2 is not a multiple of ep 4",
    f"{EXPERTS} --tp 2 --ep 2": "over dp and cp, not over tp",
    f"{EXPERTS} --tp 2 sequence_parallel=true": "does not run with experts",
    "schedule=gpipe": "gpipe needs pp above 1",
    "--pp 2 schedule=interleaved": "interleaved needs vpp above 1",
    "--pp 2 --vpp 2 schedule=gpipe": "runs one stage a rank",
    "--pp 2 --micro-batch 8": "1F1B needs at least pp 2 micro-batches",
    "--pp 2 --vpp 2 --global-batch 5 --micro-batch 1": "cannot deal 5 micro-batches",
    "--pp 2 gradient_sync=every": "reduce once a step",
    "--pp 2 reshard_after_backward=true": "keep weights gathered",
}


@pytest.mark.slow
@pytest.mark.parametrize("flags", REFUSALS)
def test_refuses_with_the_reason(bench, flags):
    check_refused(bench, "fsdp", flags, REFUSALS[flags])


def test_layout_names_each_stages_modules(bench):
    flags = ("--pp", 3, "--costs", "1,1,1", "--format", "torch")
    printed = bench("layout", "show", "Et|ttN|L", *flags).stdout
    assert tomllib.loads(printed) == {
        "module_fqns_per_model_part": [
            ["tok_embeddings", "layers.0"],
            ["layers.1", "layers.2", "norm"],
            ["lm_head"],
        ]
    }


def test_layout_with_an_mtp_layer_is_refused(bench):
    flags = ("--pp", 2, "--model", "llama-tiny", "--set", "model.mtp_layers=1", "--format", "torch")
    outcome = bench("layout", "show", "Ett|ttmL", *flags, code=2)
    assert "stage 1 holds an MTP layer" in outcome.stderr


def test_skips_are_a_condition_on_the_step():
    condition = bench_format_skip("fsdp", ((3, 5), (9, 9)))
    assert [step for step in range(12) if eval(condition, {"step": step})] == [3, 4, 5, 9]
    assert bench_format_skip("megatron", ((3, 5),)) is None


GATHER = "FSDP::all_gather"
REDUCE = "FSDP::post_backward_reduce"
AHEAD = "FSDP::forward_prefetch"
BEHIND = "FSDP::backward_prefetch"
FLAT = "FullyShardedDataParallel"
FLAT_GATHER = "c10d::allgather_"
FLAT_REDUCE = "c10d::_reduce_scatter_base_"
FLAT_AHEAD = f"{FLAT_GATHER} in {FLAT}._pre_forward_prefetch"
FLAT_BEHIND = f"{FLAT_GATHER} in {FLAT}._pre_backward_prefetch"
ATTENTION = "aten::scaled_dot_product_attention"
SILU = "aten::silu"
BF16_REDUCE = "gloo:all_reduce c10::BFloat16"

# At dp 2 a rank has 2 micro-batches. The Llama has 7 units: the embedding, 4 layers, the head and
# the root. FSDP2 keeps the last two gathered for the backward pass, and FSDP1 the root all step.
EFFECTS = {
    "fsdp2": Effect(
        "--dp 2",
        {"data_parallel": "fsdp2", "fsdp_units": 7},
        {GATHER: 2 * (7 + 5), REDUCE: 2 * 7, AHEAD: 0, BF16_REDUCE: 0, ATTENTION: 2 * 4},
        work=LATE_START,
        resume=True,
    ),
    "kept-gathered": Effect(
        "--dp 2 --recompute selective gradient_sync=last "
        "reshard_after_forward=false reshard_after_backward=false",
        calls={GATHER: 7, REDUCE: 7, ATTENTION: 2 * 2 * 4, SILU: 2 * 4},
        mark="slow",
    ),
    "prefetch": Effect(
        "--dp 2 forward_prefetch=2 backward_prefetch=0",
        calls={AHEAD: 2 * (5 + 4), f"{GATHER} in {BEHIND}": 0, GATHER: 2 * (7 + 5)},
    ),
    # Attention has 12,288 parameters and each of the MLP's three matrices 11,264.
    "wrap-by-size": Effect(
        "--dp 2 --recompute full wrap=size min_params=11000 backward_prefetch=2",
        {"fsdp_units": 4 * (1 + 3) + 3},
        {REDUCE: 2 * 19, SILU: 2 * 2 * 4},
    ),
    "bf16-reduction": Effect(
        "--dp 2 --precision bf16 reduce_dtype=bf16", calls={BF16_REDUCE: 2 * 7}, resume=True
    ),
    "offload": Effect("--dp 2 cpu_offload=true", work=GPT2, resume=True),
    "hsdp-tp": Effect(
        "--dp 2 --tp 2 strategy=hsdp shard_size=1 sequence_parallel=true",
        {"data_parallel": "hsdp", "shard_size": 1},
        work=GPT2,
        resume=True,
    ),
    "fsdp1": Effect(
        "--dp 2 strategy=fsdp1 forward_prefetch=1",
        {"sharding_strategy": "FULL_SHARD", "fsdp_units": 7},
        {FLAT_GATHER: 1 + 2 * (6 + 6), FLAT_REDUCE: 2 * 7, FLAT_AHEAD: 2 * 6, FLAT_BEHIND: 2 * 6},
        resume=True,
    ),
    # A layer of GPT-2 has an attention of 16,640 parameters, and two matrices above 16,384.
    "fsdp1-kept-gathered": Effect(
        "--dp 2 strategy=fsdp1 wrap=size min_params=16000 reshard_after_forward=false "
        "gradient_sync=last backward_prefetch=0",
        {"sharding_strategy": "SHARD_GRAD_OP", "fsdp_units": 4 * 3 + 1},
        {FLAT_REDUCE: 13, FLAT_AHEAD: 0, FLAT_BEHIND: 0},
        work=GPT2,
    ),
    "fsdp1-bf16": Effect(
        "--dp 2 --precision bf16 strategy=fsdp1 reduce_dtype=bf16", calls={BF16_REDUCE: 2 * 7}
    ),
    "fsdp1-one-rank": Effect("strategy=fsdp1", {"sharding_strategy": "NO_SHARD"}, resume=True),
    "ddp-bf16": Effect(
        "--dp 2 --precision bf16 strategy=ddp reduce_dtype=bf16 gradient_sync=every",
        {"data_parallel": "ddp", "autocast": True},
        {BF16_REDUCE: 2},
        resume=True,
    ),
    "ddp-pipeline": Effect(
        "--dp 2 --pp 2 strategy=ddp", {"schedule": "Schedule1F1B"}, work=SGD, resume=True
    ),
    "sharded-interleaved": Effect(
        "--dp 2 --pp 2 --vpp 2 --precision bf16 reshard_after_forward=true",
        {"schedule": "ScheduleInterleaved1F1B"},
        work=GPT2,
        resume=True,
    ),
    "gpipe-own-norm": Effect(
        "--pp 2 --layout EttttN|L --micro-batch 8 schedule=gpipe", {"schedule": "ScheduleGPipe"}
    ),
    "sequence-parallel-pipeline": Effect(
        "--tp 2 --pp 2 sequence_parallel=true", work=GPT2, resume=True
    ),
    "none-bf16": Effect(
        "--pp 2 --precision bf16 strategy=none", {"data_parallel": "none", "autocast": True}
    ),
    "compile": Effect("compile=true", {"loss": "compiled"}, {"Torch-Compiled Region": 4 * 5}),
    "compile-sequence-parallel": Effect(
        "--tp 2 sequence_parallel=true compile=true", calls={"Torch-Compiled Region": 4 * 4}
    ),
    # Two positions visit experts 0 to 3, so the second rank's experts get no token at all.
    "idle-experts": Effect(
        "--dp 2 --ep 2",
        {"experts": "grouped_mm"},
        work=f"{EXPERTS} --seq-len 2 --set model.experts.routing=balanced --set optimizer.eps=1e-5",
    ),
    "compile-experts": Effect(
        "--cp 2 --ep 2 compile=true",
        {"context_parallel": "all-to-all over heads"},
        {"Torch-Compiled Region": 4 * 5},
        work=f"{EXPERTS} --set model.sliding_window=5 --set optimizer.eps=1e-5",
    ),
    # The vocabulary of 509 is cut unevenly by tp, and then again by FSDP.
    "uneven-shards": Effect("--dp 2 --tp 2", work=GPT2),
}


@pytest.mark.parametrize("effect", effects(EFFECTS))
def test_option_takes_effect_and_leaves_the_work_alone(bench, plugin_path, effect):
    result = check_effect(bench, plugin_path, "fsdp", effect)
    assert result["update_check"]["status"] == "passed"
    found = samples_of(result)
    expected = samples_of(_plain_run(bench, "fsdp", effect.work))
    assert np.array_equal(found["weights"], expected["weights"])
    limit = 0.05 if result["workload"]["precision"] == "bf16" else 1e-5
    for quantity in ("outputs", "gradient"):
        assert distance(found[quantity], expected[quantity]) < limit, quantity


@pytest.mark.slow
def test_with_no_warm_up_an_extra_pass_samples_the_outputs_and_changes_nothing(bench):
    plain = _plain_run(bench, "fsdp", GPT2)
    result = bench.run(*arguments("fsdp", f"{COMMON} {GPT2} --pp 2 --warmup-steps 0"))
    assert distance(samples_of(result)["outputs"], samples_of(plain)["outputs"]) < 1e-5
    losses = [[step["loss"] for step in bench.steps(run)] for run in (result, plain)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def samples_of(result):
    return np.load(Path(result["path"], "samples.npz"))


def distance(found, expected):
    """Relative. It is NaN, and so below no limit, if no rank recorded one of the elements."""
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
