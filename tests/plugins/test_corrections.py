"""Each correction is named and needed: without it, the framework's fault is found and placed."""

import json
from dataclasses import dataclass
from importlib import import_module

import pytest

from corecli.workload.job import make_job
from corecli.workload.resolve import resolve
from tests.support.options import arguments

COMMON = (
    "--steps 5 --seq-len 16 --micro-batch 2 --device cpu --threads 1 "
    "--set optimizer.eps=1e-5 --set optimizer.lr=3e-3"
)
GPT2 = "--model gpt2-tiny"
EMBEDDING = "transformer.wte.weight"
LATENT = "--model deepseek-tiny --set model.layers=1"
"""Its one layer is dense."""
SIGMOID = "--model qwen3-moe-tiny --set model.layers=2 --set model.experts.scoring=sigmoid"


@dataclass(frozen=True)
class Case:
    work: str
    flags: str
    stage: str
    """The first stage of a step that differs without the correction."""
    tensor: str = ""
    """A part of the name of the tensor that is blamed."""
    cause: str | None = None
    """The update check's likely cause."""
    reason: str = ""


CASES = {
    "megatron-expert_gradients": Case(
        "--model qwen3-moe-tiny --set model.layers=2", "--tp 2", "gradient", "experts"
    ),
    "megatron-rotary_key_gradient": Case(LATENT, "--tp 2", "gradient", "kv_a_proj"),
    "megatron-latent_norm_epsilon": Case(f"{LATENT} --set model.norm_eps=1e-3", "", "forward"),
    "megatron-group_scores": Case(
        f"{SIGMOID} --set model.experts.groups=4 --set model.experts.active_groups=2", "", "forward"
    ),
    "megatron-sigmoid_normalization": Case(
        f"{SIGMOID} --set model.experts.normalize=false", "", "forward"
    ),
    "megatron-balancing_choices": Case(
        f"{SIGMOID} --set model.experts.aux_loss=0.01 --set model.experts.groups=4", "", "gradient"
    ),
    "megatron-padded_vocabulary": Case(GPT2, "vocab_multiple=100", "forward", reason="padded"),
    "paddle-tied_weight_in_norm": Case(GPT2, "--pp 2", "gradient", EMBEDDING, reason="twice"),
    "paddle-decay_of_slices": Case(
        GPT2, "--dp 2 sharding_stage=3", "update", EMBEDDING, "weight_decay"
    ),
    "paddle-decay_under_overlap": Case(
        GPT2, "--dp 2 overlap=true", "update", EMBEDDING, "weight_decay"
    ),
    "deepspeed-pipeline_clipping": Case(GPT2, "--pp 2 zero=0", "update", cause="clip"),
    "deepspeed-bf16_at_zero_0": Case(GPT2, "--precision bf16 zero=0", "update"),
}
TESTED_ELSEWHERE = {
    "deepspeed-muon_clipping",  # In tests/frameworks/test_muon.py.
    "fsdp-offloaded_accumulation",  # It needs an accelerator, so only its choice is tested, below.
    "deepspeed-last_micro_batch",  # It needs DeepSpeed 0.18: test_versions.py.
    "megatron-latent_projections_in_norm",  # It needs Transformer Engine: test_gpu_kernels.py.
}


def run(bench, framework, flags):
    return bench.run(*arguments(framework, f"{COMMON} {flags}"), code=None)


def verdict_on(bench, result, work):
    """Against FSDP on one rank, in fp32."""
    stored = bench.folder.parent / f"uncorrected{work.replace(' ', '')}.json"
    if not stored.exists():
        stored.write_text(json.dumps(run(bench, "fsdp", work)))
    baseline = json.loads(stored.read_text())
    compared = bench("compare", baseline["path"], result["path"], "--json", code=None)
    return compared.json["candidates"][0]


@pytest.mark.parametrize("framework", ["megatron", "paddle", "deepspeed", "fsdp"])
def test_every_correction_has_a_case(framework):
    pytest.importorskip(f"bench_{framework}")
    faults = import_module(f"bench_{framework}.faults").FAULTS
    tested = {name for name in {*CASES, *TESTED_ELSEWHERE} if name.startswith(framework)}
    assert {f"{framework}-{fault.name}" for fault in faults} == tested


@pytest.mark.slow
@pytest.mark.full(but=["megatron-expert_gradients", "paddle-tied_*"])
@pytest.mark.parametrize("name", CASES)
def test_without_its_correction_a_fault_is_found(bench, name):
    case = CASES[name]
    framework, correction = name.split("-")
    pytest.importorskip(f"bench_{framework}")
    corrected = run(bench, framework, f"{case.work} {case.flags}")
    assert correction in [each["name"] for each in corrected["framework"]["corrections"]]
    verdict = verdict_on(bench, corrected, case.work)
    assert verdict["same_work"] == "verified", verdict["reason"]

    shipped = run(bench, framework, f"{case.work} {case.flags} corrections=false")
    assert shipped["framework"]["corrections"] == []
    assert "uncorrected_fault" in shipped["warning_codes"]
    verdict = verdict_on(bench, shipped, case.work)
    assert verdict["same_work"] == "mismatch"
    assert verdict["mismatch_stage"] == case.stage, verdict["reason"]
    assert case.tensor in verdict.get("mismatch_tensor", "")
    assert case.reason in verdict["reason"]
    if case.cause:
        check = shipped["update_check"]
        assert (check["status"], check["step"], check["likely_cause"]) == ("failed", 1, case.cause)


@pytest.mark.parametrize("corrections", [True, False])
def test_an_offloading_fsdp1_reduces_only_after_the_last_micro_batch(corrections):
    """By torch's documentation, a gradient that it reduces earlier is overwritten."""
    pytest.importorskip("bench_fsdp")
    from bench_fsdp.faults import OFFLOADED_ACCUMULATION
    from bench_fsdp.options import syncs_every_micro_batch

    options = {"strategy": "fsdp1", "cpu_offload": True, "corrections": corrections}
    keys = {"device": "cuda", "dp": 2, "micro_batch": 1, "plugins": {"fsdp": options}}
    job = make_job(resolve(keys, "fsdp"))
    assert OFFLOADED_ACCUMULATION.is_corrected(job) == corrections
    assert syncs_every_micro_batch(job) != corrections
