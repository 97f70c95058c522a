"""Muon trains as `torch.optim.Muon` does in a plain loop, however the weights are sharded."""

import json
from dataclasses import replace
from functools import cache

import pytest

from tests.device import DEVICE
from tests.frameworks import checks, table
from tests.support.options import arguments
from tests.support.oracle import expect

pytestmark = pytest.mark.slow

MUON = table.ADAMW | {"name": "muon", "muon_lr": 0.01, "muon_scale": "original"}
WORKS = {
    "llama": replace(table.TIED_SGD, optimizer=MUON),
    "gpt2": replace(
        table.TIED_SGD,
        model=table.GPT2.model | {"n_layer": 2},
        optimizer=MUON | {"muon_scale": "match_rms_adamw"},
    ),
}
LIMITS = {"loss": 2e-3, "grad_norm": 1e-2, "param_norm": 2e-5}
"""Muon iterates in bf16, so the last digit of a gradient can move an update by a percent."""
CASES = {
    "one-rank-fsdp": ("llama", ""),
    "dp2-fsdp": ("gpt2", "--dp 2"),
    "fsdp1-fsdp": ("llama", "--dp 2 strategy=fsdp1"),
    "ddp-fsdp": ("llama", "--dp 2 strategy=ddp"),
    "tp2-fsdp": ("llama", "--tp 2"),
    "dp2-tp2-fsdp": ("llama", "--dp 2 --tp 2"),
    "pp2-fsdp": ("llama", "--pp 2"),
    "one-rank-deepspeed": ("gpt2", "zero=0"),
    "zero1-deepspeed": ("llama", "--dp 2 zero=1"),
    "zero2-offload-deepspeed": ("llama", "--dp 2 zero=2 offload=true"),
    "zero3-deepspeed": ("gpt2", "--dp 2 zero=3"),
    "pp2-deepspeed": ("llama", "--pp 2 --layout 2,0"),
}
SMALL = f"--steps 5 --seq-len 16 --device {DEVICE} --threads 1 --set optimizer.name=muon"


@cache
def plain_loop(name):
    from tests.support import plain_loops

    files = expect(replace(WORKS[name], optimizer=table.ADAMW))
    return files, plain_loops.train(WORKS[name], files.model, files.data)


def check_replayed(result):
    check = result["update_check"]
    assert (check["status"], check.get("unchecked")) == ("passed", None), check


@pytest.mark.full(but=["dp2-fsdp", "zero1-deepspeed"])
@pytest.mark.parametrize(("row", "framework"), [name.rsplit("-", 1) for name in CASES])
def test_trains_and_resumes_as_torch_does(bench, row, framework):
    model, flags = CASES[f"{row}-{framework}"]
    work = WORKS[model]
    files, wanted = plain_loop(model)
    keys = {"steps": work.steps, "seq_len": work.seq_len, "optimizer": work.optimizer}
    keys |= {"model": files.model, "weights": "pretrained", "data": files.data, "micro_batch": 2}
    keys |= {"device": DEVICE, "threads": 1, "checkpoint_every": 4}
    (bench.folder / "work.json").write_text(json.dumps(keys))
    whole = bench.run("work.json", *arguments(framework, flags))
    print("worst loss difference", checks.check_curve(bench.steps(whole), wanted, LIMITS))
    check_replayed(whole)
    if f"{row}-{framework}" == "zero1-deepspeed":
        assert "muon_clipping" in [each["name"] for each in whole["framework"]["corrections"]]

    resumed = bench.run("--resume", whole["path"], "--from-step", 4)
    exact = {key: checks.FP32[key] for key in LIMITS}
    checks.check_curve(bench.steps(resumed), bench.steps(whole), exact)
    assert resumed["update_check"]["steps"] == [5, 6]


@pytest.mark.full
def test_each_expert_is_a_matrix_of_its_own_at_any_sharding_and_precision(bench):
    work = f"{SMALL} --model deepseek-tiny --set model.layers=2"
    baseline = bench.run(*arguments("fsdp", work))
    check_replayed(baseline)
    for framework, flags in [
        ("fsdp", "--dp 2 --ep 2"),
        ("deepspeed", "--dp 2 --precision bf16"),
    ]:
        other = bench.run(*arguments(framework, f"{work} {flags}"))
        check_replayed(other)
        (verdict,) = bench("compare", baseline["path"], other["path"], "--json").json["candidates"]
        assert verdict["same_work"] == "verified", verdict["reason"]


@pytest.mark.full
@pytest.mark.parametrize("zero", [0, 2, 3])
def test_deepspeeds_own_muon_is_right_only_without_zero(bench, zero):
    flags = f"{SMALL} --dp 2 zero={zero} corrections=false --set env.TORCHDYNAMO_DISABLE=1"
    check = bench.run(*arguments("deepspeed", flags), code=3 if zero else 0)["update_check"]
    if zero:
        assert (check["step"], check["likely_cause"]) == (1, "clip"), check
        assert "is the orthogonalised update clipped" in check["reason"]
    else:
        assert check["status"] == "passed"


@pytest.mark.parametrize(
    ("framework", "flags", "reason"),
    [
        ("megatron", "", "megatron does not support Muon"),
        ("paddle", "", "paddle does not support Muon"),
        ("fsdp", "--set lora.rank=2", "LoRA freezes them"),
        ("fsdp", "--set optimizer.lr=0", "so lr cannot be 0"),
        ("deepspeed", "fused_kernels=true", "no kernel for Muon"),
    ],
)
def test_is_refused_with_the_reason(bench, framework, flags, reason):
    outcome = bench("run", "--dry-run", *arguments(framework, f"{SMALL} {flags}"), code=2)
    assert reason in outcome.stderr
