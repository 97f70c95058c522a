"""InfiniTrain's plugin. The real programs run where BENCH_TEST_INFINITRAIN names their folder."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import ROOT

EXAMPLES = {
    "gpt2": ROOT / "examples/infinitrain.toml",
    "llama3": ROOT / "examples/infinitrain-llama.toml",
}
WIDE = "--set model.hidden=2048"
GPT2_VOCAB = "--set model.vocab=50257"
# Eight GPUs, as far as bench can tell without a tensor library. No test here trains on them.
GPUS = """
from bench_specs import Device, DeviceInfo, hookimpl
BENCH_API = 1

class Gpus(Device):
    name, kind, backend = "gpus", "cuda", "nccl"

    def look(self):
        return DeviceInfo(count=8, precisions=["fp32", "bf16"])

@hookimpl
def bench_devices():
    return [Gpus()]
"""


@pytest.fixture
def run(bench, plugin_path):
    """Run an example on InfiniTrain alone. Its program is `sh`, unless the flags name another."""
    folder = plugin_path("gpus", "bench_listed_gpus")
    (folder / "bench_listed_gpus.py").write_text(GPUS)
    bench.use(folder)

    def run_example(program, flags, code=0):
        binary = [] if "infinitrain.binary" in flags else ["--set", "infinitrain.binary=sh"]
        words = ["run", EXAMPLES[program], "-f", "infinitrain", *binary, *flags.split()]
        return bench(*words, code=code)

    return run_example


def copying_program(folder, name, ending):
    """A program that keeps its two input files, and counts how often it was started."""
    program = folder / name
    copy = f'cp "${{1#*=}}" "${{2#*=}}" {folder}'
    program.write_text(f"#!/bin/sh\n{copy}\necho started >> {folder}/starts\n{ending}\n")
    program.chmod(0o755)
    return f"--set infinitrain.binary={program}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "flags", "reason"),
    [
        ("gpt2", "--set infinitrain.binary=build/llama3", "needs its gpt2"),
        ("llama3", "--set infinitrain.binary=.", "llama3 is not a program"),
        ("gpt2", "--skip 2", "cannot skip"),
        ("gpt2", "--dp 2", "need NCCL"),
        ("gpt2", "--device gpus --pp 2", "unties the head"),
        ("gpt2", "--device gpus --tp 2", "model.vocab=50257 under tp"),
        ("gpt2", "--set model.heads=6 --set optimizer.clip=1", "model.heads=12; optimizer.clip=0"),
        ("llama3", "--set optimizer.betas=[0.9,0.95]", "optimizer.betas=[0.9,0.999]"),
        ("llama3", "--set optimizer.weight_decay=0.1", "optimizer.weight_decay=0"),
        ("llama3", "--set model.vocab=32000", "model.vocab=128256 or more"),
        ("llama3", "--set model.rope_scaling.factor=8", "without rope_scaling"),
        (
            "llama3",
            "--set model.tied=true --set model.qkv_bias=true",
            "tied=false; a model without",
        ),
        ("llama3", "--set infinitrain.zero_stage=1", "dp above 1"),
        ("llama3", "--set infinitrain.sequence_parallel=true", "tp above 1"),
        ("llama3", "--device gpus --tp 4", "kv_heads 2 is not a multiple of tp 4"),
        ("llama3", "--device gpus --tp 2 --set model.vocab=128257", "a multiple of tp 2"),
        ("llama3", "--device gpus --pp 2", "model.hidden=2048 in a pipeline"),
        ("llama3", f"--device gpus --pp 2 --layout 3,1 {WIDE}", "the even split, --layout 2,2"),
    ],
)
def test_refuses_what_the_program_would_get_wrong(run, program, flags, reason):
    assert reason in " ".join(run(program, flags, code=2).stderr.split())


def test_a_missing_program_is_asked_for(bench):
    assert (
        "--set infinitrain.binary=PATH/llama3" in bench("run", "-f", "infinitrain", code=2).stderr
    )


def test_the_parallel_flags(run):
    axes = "--device gpus --dp 2 --tp 2 --pp 2 --vpp 2 --global-batch 8 --precision bf16"
    options = "--set infinitrain.zero_stage=2 --set infinitrain.sequence_parallel=true"
    command = run("llama3", f"{axes} {options} {WIDE} --dry-run --json").json["command"]
    assert {
        "--device=cuda",
        "--dtype=bfloat16",
        "--batch_size=1",
        "--total_batch_size=64",
        "--nthread_per_process=8",
        "--tensor_parallel=2",
        "--pipeline_parallel=2",
        "--virtual_pipeline_parallel=2",
        "--sequence_parallel=true",
        "--zero_stage=2",
    } <= set(command)


@pytest.mark.ranks
def test_one_process_drives_all_devices_with_a_padded_vocabulary(bench, run):
    line = "step $i/8 | train loss 5.0 | lr 1.00e-01 | (250.00 ms | 512 tok/s | DP=1, TP=2, PP=1)"
    binary = copying_program(
        bench.folder, "gpt2", f'sleep 1; for i in $(seq 8); do echo "{line}"; done'
    )
    result = run("gpt2", f"{binary} --device gpus --tp 2 {GPT2_VOCAB} --json").json
    assert (result["status"], len(bench.steps(result))) == ("ok", 8)
    assert (bench.folder / "starts").read_text() == "started\n"
    written = (bench.folder / "weights.bin").read_bytes()
    assert struct.unpack_from("<8i", written) == (20240326, 3, 64, 50257, 2, 12, 48, 50258)
    assert len(written) == 1024 + 4 * (result["summary"]["parameters"] + 48)


@pytest.mark.ranks
def test_it_is_given_our_tokens_and_its_failure_is_reported(bench, run):
    binary = copying_program(bench.folder, "gpt2", "echo Check failed: x; exit 3")
    result = run("gpt2", f"{binary} --json", code=1).json
    assert "exited with code 3: Check failed: x" in result["error"]
    written = (bench.folder / "tokens.bin").read_bytes()
    tokens = np.frombuffer(written, "<u4", offset=1024)
    assert struct.unpack_from("<3i", written) == (20240801, 7, len(tokens))
    shown = bench("data", "show", EXAMPLES["gpt2"], "--steps", 8, "--json").json
    assert tokens[63 * 16 :][:17].tolist() == shown["steps"][0]["samples"][-1]["ids"]


def test_the_layout_syntax(bench):
    printed = bench("layout", "show", "4,8,6,6", "--format", "infinitrain").stdout
    assert "--pipeline_layer_partition=4,8,6,6" in printed


@pytest.mark.slow
@pytest.mark.parametrize("program", EXAMPLES)
def test_the_real_program_does_the_work_of_fsdp(bench, program):
    if not (build := os.environ.get("BENCH_TEST_INFINITRAIN")):
        pytest.skip("set BENCH_TEST_INFINITRAIN to InfiniTrain's build folder")
    folder = build if Path(build).is_dir() else Path(build).parent
    flags = ("--set", f"infinitrain.binary={folder}", "--device", "cpu", "--json")
    results = bench("run", EXAMPLES[program], *flags).documents
    compared = bench("compare", *(result["path"] for result in results), "--json").json
    (found,) = compared["candidates"]
    assert (found["same_work"], found["signals"]) == ("verified", ["loss"])
    assert found["checked_steps"] == 8
    assert results[1]["framework"]["settings"]["attention"] == "unfused"
