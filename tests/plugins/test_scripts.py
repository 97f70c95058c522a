"""Frameworks' own scripts and programs. Those that really run are named by variables."""

import os
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import ROOT

INFINITRAIN = "--model gpt2-tiny --set model.hidden=48 --set model.heads=12 --set model.layers=2 "
INFINITRAIN += "--set model.kv_heads=12 --set model.head_dim=4 --set model.ffn=192 --seq-len 16 "
INFINITRAIN += "--set optimizer.name=sgd --set optimizer.clip=0 --set optimizer.lr=0.1 --steps 8"


def named(variable, what):
    return os.environ.get(variable) or pytest.skip(f"set {variable} to {what}")


def checkout(folder, minor):
    (folder / "megatron/core").mkdir(parents=True)
    (folder / "megatron/core/package_info.py").write_text(
        f"MAJOR = 0\nMINOR = {minor}\nPATCH = 1\n"
    )
    (folder / "pretrain_gpt.py").touch()
    return ("-f", "megatron", "--set", f"megatron.script={folder}/pretrain_gpt.py")


def flags_of(bench, *arguments):
    words, flags = bench.run(*arguments, "--dry-run")["command"], {}
    for word in words[next(i for i, word in enumerate(words) if word.startswith("--")) :]:
        if word.startswith("--"):
            values = flags[word[2:]] = []
        else:
            values.append(word)
    return {name: " ".join(values) for name, values in flags.items()}


@pytest.mark.parametrize(("minor", "skipped"), [(16, "2 3 8"), (17, "3 4 9")])
def test_megatrons_flags_follow_its_version(bench, minor, skipped):
    work = ("--model", "llama3-8b", "--pp", 2, "--layout", "17,15", "--tp", 2, "--skip", "3-4,9")
    own = ("--set", "megatron.args=--train-iters 7 --spec a b")
    flags = flags_of(bench, *checkout(bench.folder / "lm", minor), *work, *own)
    expected = {
        "iterations-to-skip": skipped,
        "pipeline-model-parallel-layout": "Et*17|t*15L",
        "tensor-model-parallel-size": "2",
        "num-query-groups": "8",
        "swiglu": "",
        "rotary-base": "500000",
        "train-iters": "7",
        "spec": "a b",
    }
    assert {name: flags.get(name) for name in expected} == expected


def test_paddlenlps_flags(bench):
    script = ("-f", "paddle", "--set", f"paddle.script={__file__}", "--set", "paddle.args=--seed 5")
    flags = flags_of(bench, *script, "--dp", 2, "--micro-batch", 2, "--skip", "4,3-5")
    expected = {"skip_data_intervals": "3 5", "gradient_accumulation_steps": "2"}
    expected |= {"sharding": "stage1", "sharding_parallel_degree": "2", "seed": "5"}
    assert {name: flags.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("OLD --skip 3", "cannot skip steps before core 0.12"),
        ("OLD --checkpoint-every 2", "by its own flags"),
        (f"-f paddle --set paddle.script={__file__} --pp 2 --layout 3,1", "an uneven layout"),
        ("-f infinitrain --set optimizer.name=sgd", "--set infinitrain.binary="),
        ("-f infinitrain --set infinitrain.binary=sh --model gpt2", "optimizer.name=sgd"),
        (f"-f infinitrain --set infinitrain.binary=sh {INFINITRAIN} --skip 2", "cannot skip"),
        (f"-f infinitrain --set infinitrain.binary=sh {INFINITRAIN} --dp 2", "need NCCL"),
    ],
)
def test_refusals(bench, flags, message):
    old = " ".join(checkout(bench.folder / "lm", 11))
    assert message in bench("run", *flags.replace("OLD", old).split(), code=2).stderr


@pytest.mark.ranks
def test_infinitrain_is_given_our_tokens_and_its_failure_is_reported(bench):
    program = bench.folder / "gpt2"
    program.write_text(f'#!/bin/sh\ncp "${{2#*=}}" {bench.folder}\necho Check failed: x; exit 3\n')
    program.chmod(0o755)
    flags = ("-f", "infinitrain", "--set", "infinitrain.binary=gpt2", *INFINITRAIN.split())
    assert "exited with code 3: Check failed: x" in bench.run(*flags, code=1)["error"]
    written = (bench.folder / "tokens.bin").read_bytes()
    tokens = np.frombuffer(written, "<u4", offset=1024)
    assert struct.unpack_from("<3i", written) == (20240801, 7, len(tokens))
    shown = bench("data", "show", *INFINITRAIN.split()[:-2], "--steps", 8, "--json").json
    assert tokens[63 * 16 :][:17].tolist() == shown["steps"][0]["samples"][-1]["ids"]


def test_infinitrains_layout_syntax(bench):
    printed = bench("layout", "show", "4,8,6,6", "--format", "infinitrain").stdout
    assert "--pipeline_layer_partition=4,8,6,6" in printed


@pytest.mark.slow
def test_infinitrain_does_the_work_of_fsdp(bench):
    binary = named("BENCH_TEST_INFINITRAIN", "InfiniTrain's gpt2 program")
    flags = ("-f", "fsdp", "-f", "infinitrain", "--set", f"infinitrain.binary={binary}")
    results = bench("run", *flags, *INFINITRAIN.split(), "--json").documents
    (found,) = bench("compare", *(result["path"] for result in results), "--json").json[
        "candidates"
    ]
    assert (found["same_work"], found["signals"], found["checked_steps"]) == (
        "verified",
        ["loss"],
        8,
    )


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [(), ("--pp", 2, "--layout", "3,1")], ids=["one", "two"])
@pytest.mark.parametrize("framework", ["megatron", "paddle"])
def test_a_real_script_skips_the_steps_that_were_asked(bench, framework, ranks):
    if framework == "megatron":
        folder = named("BENCH_TEST_MEGATRON_LM", "a Megatron-LM checkout")
        options = {"script": Path(folder, "pretrain_gpt.py"), "python": sys.executable}
    else:
        python = named("BENCH_TEST_PADDLENLP", "the Python of an environment with paddlenlp")
        options = {"script": ROOT / "tests/support/nlp_pretrain.py", "python": python}
        ranks = ranks and ("--dp", 2, "--set", "paddle.sharding_stage=0")
    sets = [f"--set={framework}.{name}={value}" for name, value in options.items()]
    result = bench.run(
        "-f", framework, *sets, *ranks, "--steps", 10, "--seq-len", 16, "--skip", "3-4,7"
    )
    steps = bench.steps(result)
    assert [step["step"] for step in steps] == list(range(1, 11))
    assert [step["step"] for step in steps if step.get("skipped")] == [3, 4, 7]
    assert (result["summary"]["trained_tokens"], "work_id" in result) == (7 * 8 * 16, False)
    assert result["summary"]["parameters"] == 250_432
