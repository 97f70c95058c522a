"""The search against brute force, which tries every number for every key and every layout."""

import itertools
import random
from dataclasses import replace

import pytest

from bench_specs import InputError, PipelineLayout
from benchmarks.published_runs import published_rows
from corecli.estimate.cluster import find_cluster
from corecli.estimate.step import Estimate
from corecli.plugins.manager import get_plugins
from corecli.run.planning.checks import check_framework, check_trainable
from corecli.tune.fit_warning import ample_bytes
from corecli.tune.question import make_question
from corecli.tune.refusals import Rules
from corecli.tune.search import Effort
from corecli.workload.job import make_job
from corecli.workload.request import merged
from corecli.workload.resolve import resolve

KEYS = ("dp", "cp", "tp", "pp", "vpp", "ep", "micro_batch")
RECOMPUTE = ("none", "selective", "per_op", "full")


def layouts(layers, stages):
    letters = f"E{'t' * layers}L"
    for inner in itertools.combinations(range(1, len(letters)), stages - 1):
        cuts = itertools.pairwise((0, *inner, len(letters)))
        yield str(PipelineLayout.from_parts([letters[a:b] for a, b in cuts]))


def brute_force(request, devices, cluster):
    """Every estimate that `bench run`'s own checks accept, with its axes and micro-batch."""
    name = request["frameworks"]
    framework = get_plugins().framework(name)
    stages = request["model"]["layers"] + 2
    limits = dict.fromkeys(KEYS, devices) | {"vpp": stages, "micro_batch": request["global_batch"]}
    ranges = [[request[key]] if key in request else range(1, limits[key] + 1) for key in KEYS]
    for sizes in itertools.product(*ranges):
        dp, cp, tp, pp, vpp, *_ = sizes
        if dp * cp * tp * pp != devices or pp * vpp > stages:
            continue
        try:
            keys = dict(zip(KEYS, sizes, strict=True))
            plain = resolve(request | keys | {"device": cluster.device}, name)
            check_trainable(plain)
        except InputError:
            continue
        for options, more, recompute, layout in itertools.product(
            framework.tuning_choices(plain, cluster.devices_per_node),
            framework.script_tuning_choices(plain, cluster.devices_per_node),
            [request["recompute"]] if "recompute" in request else RECOMPUTE,
            layouts(plain.model.layers, pp * vpp),
        ):
            changes = {"plugins": {name: options | more}, "recompute": recompute, "layout": layout}
            workload = plain.model_copy(update=changes)
            try:
                check_trainable(workload)
                check_framework(framework, replace(make_job(workload), planned_only=True))
            except InputError:
                continue
            yield sizes, Estimate(workload, cluster)


def random_case(rng):
    keys = {
        "framework": rng.choice(["megatron", "paddle", "fsdp"]),
        "model": rng.choice(["llama-tiny", "gpt2-tiny", "qwen3-moe-tiny"]),
        "model.layers": rng.randint(2, 4),
        "model.hidden": rng.choice([256, 2048]),
        "model.ffn": rng.choice([1024, 16384]),
        "model.vocab": rng.choice([512, 50_000, 200_000]),
        "model.max_positions": 8192,
        "seq_len": rng.choice([256, 8192]),
        "global_batch": rng.choice([2, 4, 6, 12]),
        "precision": rng.choice(["fp32", "bf16"]),
    }
    keys |= rng.choice([{}, {"tp": 1}, {"pp": 2}, {"micro_batch": 1}, {"recompute": "full"}])
    cluster = replace(find_cluster("H800"), devices_per_node=rng.choice([1, 2, 8]))
    return merged({}, keys), rng.choice([2, 4, 4, 6]), cluster


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, marks=pytest.mark.slow if n in (3, 4, 6, 7) else pytest.mark.full)
        for n in range(24)
    ],
)
def test_the_search_equals_brute_force(seed):
    rng = random.Random(seed)
    request, devices, cluster = random_case(rng)
    if request["frameworks"] not in get_plugins().frameworks:
        pytest.skip("that framework's plugin is not installed")
    everything = list(brute_force(request, devices, cluster))
    if everything:  # A device that some setting only just fits, and others do not.
        tight = rng.choice(everything)[1]
        spare = cluster.capacity(tight.workload) - tight.memory_limit * 1.04
        cluster = replace(cluster, memory_bytes=tight.peak_memory_bytes * 1.05 + spare)
    fastest = {}
    for sizes, estimate in everything:
        # Below this bound, `bench run` does not estimate at all.
        assert estimate.peak_memory_bytes * 1.1 < ample_bytes(estimate.workload)
        if replace(estimate, cluster=cluster).fits:
            fastest[sizes] = min(estimate.step_seconds, fastest.get(sizes, float("inf")))
    expected = sorted(fastest.values())[:3]

    outcome = make_question(request, devices, cluster, None, False).answer(len(expected) or 1)
    assert outcome.exhaustive
    assert [each.estimate.step_seconds for each in outcome.best] == pytest.approx(expected, 1e-8)
    assert all(each.estimate.fits for each in outcome.best)


@pytest.mark.full
@pytest.mark.parametrize(
    ("keys", "devices"),
    [
        ({"model": "llama3-8b", "framework": "fsdp", "global_batch": 16}, 8),
        ({"model": "llama3-70b", "framework": "megatron", "global_batch": 32, "cp": 1}, 32),
        ({"model": "qwen3-30b-a3b", "framework": "megatron", "global_batch": 16, "cp": 1}, 16),
    ],
)
def test_going_from_neighbour_to_neighbour_finds_what_looking_at_all_does(keys, devices):
    request = merged({}, keys | {"precision": "bf16", "seq_len": 8192})
    question = make_question(request, devices, find_cluster("H800"), None, False)
    whole = question.answer(1, Effort(whole=10**6, stages=10**6))
    part = question.answer(1, Effort(whole=0, settings=len(whole.survey.seen) // 5))
    assert (whole.exhaustive, part.exhaustive) == (True, False)
    assert part.best[0].estimate.step_seconds == pytest.approx(whole.best[0].estimate.step_seconds)


def one_change(winner):
    """The winner's request with each other value of each option, and of each recomputation."""
    changes = [{"recompute": level} for level in RECOMPUTE]
    for option in ("sequence_parallel", "tp_comm_overlap", "distributed_optimizer", "cuda_graphs"):
        changes += [{f"megatron.{option}": on} for on in (True, False)]
    changes += [{"micro_batch": size} for size in (1, 2, 4)]
    changes += [{"vpp": vpp, "layout": None} for vpp in range(1, 21)]
    rules = Rules(any_lora=bool(winner.refusal))
    for change in changes:
        try:
            workload = resolve(merged(winner.request, change | {"device": "cuda"}), "megatron")
            other = replace(winner.estimate, workload=workload)
            if other.fits and not rules.refusal(workload, other.layout):
                yield other
        except InputError:
            continue


@pytest.mark.slow
def test_no_change_of_one_option_beats_the_winner_of_a_short_search():
    pytest.importorskip("bench_megatron")
    keys = {"model": "llama3-70b", "framework": "megatron", "precision": "bf16"}
    request = merged({}, keys | {"seq_len": 8192, "global_batch": 512})
    question = make_question(request, 256, find_cluster("H100 SXM"), None, False)
    winner = question.answer(1, Effort(whole=0, settings=100, stages=10)).best[0]
    fastest = min(other.step_seconds for other in one_change(winner))
    assert fastest == pytest.approx(winner.estimate.step_seconds, 1e-8)


@pytest.mark.full
def test_the_winner_is_as_fast_as_nvidias_own_setting_for_each_llama(samples):
    """One row for each model, device and precision, with and without LoRA."""
    pytest.importorskip("bench_megatron")
    rows = {
        (row.group, row.cluster.name, row.workload.precision, bool(row.workload.lora)): row
        for row in published_rows(samples / "measured")[0]
        if row.group.startswith("llama") and row.cluster.name.startswith("NVIDIA")
        if row.workload.frameworks == ("megatron",)
    }
    assert len(rows) > 10
    for name, row in rows.items():
        work = {"model", "seq_len", "global_batch", "precision", "fp8", "lora"}
        keys = row.workload.model_dump(include=work, exclude_none=True)
        request = merged(keys, {"framework": "megatron", "megatron.reduce_dtype": "bf16"})
        question = make_question(request, row.workload.devices, row.cluster, None, False)
        winner = question.answer(1).best[0]
        seconds = winner.estimate.step_seconds
        assert seconds <= Estimate(row.workload, row.cluster).step_seconds * (1 + 1e-8), name
        fastest = min(other.step_seconds for other in one_change(winner))
        assert fastest == pytest.approx(seconds, 1e-8), name
