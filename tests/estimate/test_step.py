"""What must hold of any estimate, and figures that follow from a model's published size."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corecli.estimate.checked import unchecked
from corecli.estimate.cluster import find_cluster
from corecli.estimate.step import Estimate
from corecli.layout.chain import Chain
from corecli.plugins.manager import get_plugins
from corecli.workload.request import merged
from corecli.workload.resolve import resolve

LLAMA_8B = 8_030_261_248
BASE = {"model": {"name": "llama3-8b"}, "precision": "bf16", "seq_len": 4096, "micro_batch": 1}
BASE |= {"global_batch": 64}


def estimate(keys, framework=None, device="NVIDIA H200", **cluster):
    if framework and framework not in get_plugins().frameworks:
        pytest.skip(f"the {framework} plugin is not installed")
    workload = resolve(merged(BASE, keys), framework)
    return Estimate(workload, replace(find_cluster(device), **cluster))


@pytest.mark.parametrize(
    ("framework", "keys", "each"),
    [
        ("megatron", {}, (2, 4, 12 / 8)),
        ("megatron", {"megatron.distributed_optimizer": False}, (2, 4, 12)),
        ("megatron", {"megatron.reduce_dtype": "bf16"}, (2, 2, 12 / 8)),
        ("megatron", {"optimizer.name": "sgd"}, (2, 4, 4)),
        ("megatron", {"precision": "fp32"}, (4, 4, 8 / 8)),
        ("paddle", {"paddle.sharding_stage": 0}, (2, 4, 12)),
        ("paddle", {"paddle.sharding_stage": 1}, (2, 4, 12 / 8)),
        ("paddle", {"paddle.sharding_stage": 2}, (2, 4 / 8, 12 / 8)),
        ("paddle", {"paddle.sharding_stage": 3}, (2 / 8, 4 / 8, 12 / 8)),
        ("fsdp", {"fsdp.strategy": "ddp"}, (4, 4, 8)),
        ("fsdp", {"fsdp.strategy": "hsdp", "fsdp.shard_size": 4}, (4 / 4, 4 / 4, 8 / 4)),
        ("fsdp", {"fsdp.strategy": "fsdp1"}, (4 / 8, 4 / 8, 8 / 8)),
        ("fsdp", {}, (4 / 8, 4 / 8, 8 / 8)),
        ("fsdp", {"fsdp.gradient_sync": "last"}, (4 / 8, 4, 8 / 8)),
        ("fsdp", {"fsdp.cpu_offload": True}, (0, 0, 0)),
    ],
)
def test_bytes_a_parameter(framework, keys, each):
    memory = estimate({"dp": 8} | keys, framework).memory
    found = [memory.get(kind, 0) / LLAMA_8B for kind in ("weights", "gradients", "optimizer")]
    assert found == pytest.approx(each, rel=1e-6)


def test_muon_keeps_one_moment_of_the_projections_and_multiplies_them():
    projections = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    adam = estimate({"dp": 8}, "fsdp")
    muon = estimate({"dp": 8, "optimizer.name": "muon"}, "fsdp")
    assert adam.memory["optimizer"] - muon.memory["optimizer"] == 4 * projections / 8
    # Five iterations take over 20 × 1024 FLOPs a weight, on every rank, even at the H200's peak.
    assert muon.causes["optimizer"] > 20 * 1024 * projections / 989e12


def test_fp8_speeds_up_the_layers_products_by_less_than_two():
    steps = [
        estimate({"dp": 8, "precision": "fp8", "fp8.recipe": recipe}, "megatron").step_seconds
        for recipe in ("delayed", "tensorwise", "rowwise")
    ]
    bf16 = estimate({"dp": 8}, "megatron").step_seconds
    assert bf16 / 2 < steps[0] < steps[1] < steps[2] < bf16


def test_per_op_lies_between_no_recomputation_and_full():
    found = [estimate({"recompute": level}, "fsdp") for level in ("none", "per_op", "full")]
    assert found[0].step_seconds < found[1].step_seconds < found[2].step_seconds
    # The input, q, attention's output and down's, then v and gate.
    kept = 32 * 4096 * 2 * (4 * 4096 + 1024 + 14336)
    saved = found[1].memory["activations"] - found[2].memory["activations"]
    assert saved == kept - 32 * 4096 * 2 * 4096
    # No gradient needs down's output, so a compiled layer does not keep it.
    compiled = estimate({"recompute": "per_op", "fsdp.compile": True}, "fsdp")
    assert found[1].memory["activations"] - compiled.memory["activations"] == 32 * 4096 * 2 * 4096


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"megatron.token_dispatcher": "deepep"}, "ep"),
        ({"megatron.overlap_experts": True}, "ep"),
        ({"megatron.cuda_graphs": True}, "host"),
    ],
)
def test_each_option_for_experts_shortens_its_own_cause(option, cause):
    keys = {"model.name": "qwen3-30b-a3b", "dp": 32, "ep": 32}
    plain, faster = estimate(keys, "megatron"), estimate(keys | option, "megatron")
    assert faster.causes[cause] < 0.8 * plain.causes[cause]
    assert faster.causes["matmul"] == plain.causes["matmul"]


@pytest.mark.parametrize(("node", "helps"), [(8, True), (4, False)])
def test_tp_is_overlapped_only_within_a_node(node, helps):
    keys = {"dp": 1, "tp": 8, "megatron.sequence_parallel": True}
    plain, overlapped = (
        estimate(keys | {"megatron.tp_comm_overlap": on}, "megatron", devices_per_node=node)
        for on in (False, True)
    )
    assert (overlapped.step_seconds < plain.step_seconds) == helps


def test_a_rack_of_nvlink_spans_hosts():
    keys = {"model.name": "qwen3-30b-a3b", "dp": 32, "ep": 32}
    rack = estimate(keys, device="GB200")
    assert estimate(keys | {"nodes": 8}, device="GB200").step_seconds == rack.step_seconds
    assert estimate(keys, device="GB200", devices_per_node=4).causes["ep"] > 3 * rack.causes["ep"]


def test_lora_holds_frozen_weights_once_and_trains_only_adapters():
    # PEFT counts 41,943,040 trainable parameters for rank 16 on every projection.
    adapters = 41_943_040
    tuned = estimate({"lora.rank": 16})
    assert tuned.memory["weights"] == 2 * (LLAMA_8B + adapters)
    assert (tuned.memory["gradients"], tuned.memory["optimizer"]) == (4 * adapters, 12 * adapters)
    assert 0.6 < tuned.step_seconds / estimate({}).step_seconds < 0.85


def test_a_compiled_loss_keeps_only_the_logits():
    plain = estimate({"dp": 8, "fsdp.compile": False}, "fsdp")
    compiled = estimate({"dp": 8}, "fsdp")
    assert (plain.memory["logits"], compiled.memory["logits"]) == (
        4 * 4096 * 128_256,
        2 * 4096 * 128_256,
    )
    assert compiled.causes["loss"] < plain.causes["loss"] / 2
    split = estimate({"tp": 2, "fsdp.compile": True}, "fsdp")
    assert split.memory["logits"] == plain.memory["logits"] / 2


def test_an_expert_is_not_split_by_tp():
    keys = {"model.name": "mixtral-8x7b", "tp": 2, "dp": 4, "ep": 2}
    experts = 32 * 8 * 3 * 4096 * 14336
    expected = 2 * (experts / 2 + (46_702_792_704 - experts) / 2)
    assert estimate(keys).memory["weights"] == pytest.approx(expected, rel=1e-3)


def test_only_the_heads_rank_needs_room_for_a_copy_of_the_logits():
    copy = 4096 * 128_256 * 4
    whole = estimate({}, "megatron")
    assert whole.room - whole.memory_limit == pytest.approx(copy)
    pipelined = estimate({"dp": 2, "pp": 4, "global_batch": 16}, "megatron")
    assert pipelined.rank_memory_bytes[0] > pipelined.rank_memory_bytes[-1] + copy
    assert pipelined.memory_limit == pipelined.room


def test_fitting_leaves_room_beside_the_allocated_peak():
    peak = estimate({"dp": 8}).peak_memory_bytes
    assert not estimate({"dp": 8}, memory_bytes=peak + 2**30).fits
    assert estimate({"dp": 8}, memory_bytes=peak * 1.1).fits
    tight = [estimate({"dp": 8}, memory_bytes=peak * more).tight for more in (1, 1.1, 1.3)]
    assert tight == [False, True, False]


@pytest.mark.parametrize(
    ("keys", "cluster"),
    [
        ({"dp": 8}, {"overlap": False}),
        ({"dp": 8}, {"devices_per_node": 1}),
        ({"tp": 8}, {"devices_per_node": 4}),
        ({"pp": 4}, {"devices_per_node": 1}),
        ({"cp": 4}, {"devices_per_node": 1}),
        ({"model.name": "mixtral-8x7b", "dp": 8, "ep": 8}, {"devices_per_node": 4}),
    ],
)
def test_a_worse_cluster_is_slower(keys, cluster):
    assert estimate(keys, **cluster).step_seconds > estimate(keys).step_seconds


def test_full_recomputation_costs_about_one_more_forward_pass():
    plain = estimate({})
    again = estimate({"recompute": "full"})
    assert 1.2 < again.step_seconds / plain.step_seconds < 4 / 3
    assert again.memory["activations"] < plain.memory["activations"] / 10


@pytest.mark.parametrize(
    ("keys", "beyond"),
    [
        ({}, []),
        ({"dp": 16}, ["several nodes"]),
        ({"recompute": "full"}, ["recomputation"]),
        ({"megatron.distributed_optimizer": False}, ["the sharding"]),
        ({"dp": 4, "tp": 2}, ["tp without sequence parallelism"]),
        ({"dp": 1, "pp": 8}, ["more than 2 pipeline stages"]),
        ({"dp": 2, "pp": 2, "cp": 2, "seq_len": 8192}, ["a pipeline with tp or cp"]),
        ({"seq_len": 512, "micro_batch": 8}, ["short sequences"]),
        ({"model.sliding_window": 1024}, ["the architecture"]),
        ({"model.name": "mixtral-8x7b"}, ["the architecture", "experts without ep"]),
    ],
)
def test_what_is_extrapolated(keys, beyond):
    assert unchecked(estimate({"dp": 8} | keys, "megatron", "B200", overlap=False)) == beyond


def test_a_larger_node_than_was_measured_is_extrapolated():
    found = estimate({"dp": 64}, "megatron", "B200", overlap=False, devices_per_node=72)
    assert unchecked(found) == ["more than 8 devices"]


@settings(max_examples=25)
@given(
    pp=st.sampled_from([1, 2, 4]),
    vpp=st.sampled_from([1, 2]),
    tp=st.sampled_from([1, 4]),
    rounds=st.integers(1, 40),
    recompute=st.sampled_from(["none", "full"]),
)
def test_parts_add_up_and_a_shortened_simulation_is_the_whole(pp, vpp, tp, rounds, recompute):
    keys = {"pp": pp, "vpp": vpp if pp > 1 else 1, "tp": tp, "dp": 2, "recompute": recompute}
    found = estimate(keys | {"global_batch": 2 * pp * rounds})
    whole = replace(found.pipeline, micro_batches=pp * rounds)
    chain = Chain(found.costs, whole, found.footprint)
    cuts = chain.cuts(found.layout)
    assert found.step_seconds == pytest.approx(chain.step_times(cuts)[0], rel=2e-3)
    assert found.rank_memory_bytes == list(chain.rank_memory(cuts)[0])
    assert found.least_seconds <= found.step_seconds
    assert sum(found.breakdown.seconds().values()) == pytest.approx(found.step_seconds)
    assert sum(found.causes.values()) == pytest.approx(found.step_seconds)
    assert sum(found.memory.values()) == pytest.approx(found.peak_memory_bytes, abs=200)
