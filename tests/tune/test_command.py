"""`bench tune`, and the warning of `bench run`, through the real command."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.plugins.test_megatron_script import VALIDATE

pytestmark = pytest.mark.slow

ON_GPUS = "--device-name H800 --precision bf16 --seq-len 4096"
LLAMA = f"--model llama3-8b {ON_GPUS} --global-batch 16 --vpp 1 --cp 1"


def tune(bench, flags, **options):
    return bench("tune", *shlex.split(flags), **options)


def test_the_winner_keeps_what_was_given_and_its_file_estimates_the_same(bench):
    flags = f"{LLAMA} --devices 8 -f megatron -f fsdp --pp 2 --set fsdp.micro_batch=2 --top 9"
    found = tune(bench, f"{flags} --output best.toml --json").documents
    steps = [made["step_seconds"] for made in found]
    assert len(steps) == 9
    assert steps == sorted(steps)
    for made in found:
        settings = made["settings"]
        assert made["fits"]
        assert (settings["pp"], settings["dp"] * settings["tp"]) == (2, 4)
        assert settings["framework"] == "megatron" or settings["micro_batch"] == 2
    lost = sum(
        row["candidate_seconds"] - row["baseline_seconds"] for row in found[-1]["explanation"]
    )
    assert lost == pytest.approx(steps[-1] - steps[0])
    again = bench("estimate", "best.toml", "--json").json
    assert again["step_seconds"] == pytest.approx(steps[0])
    assert again["peak_memory_bytes"] == found[0]["peak_memory_bytes"]
    written = (bench.folder / "best.toml").read_text()
    assert 'device = "cuda"' in written
    assert "cuda_graphs" not in written  # `bench run` would refuse them.


def test_several_sizes_give_the_best_of_each(bench):
    flags = f"{LLAMA} -f megatron --pp 1 --tp 1 --tokens 1T --price 2"
    done = tune(bench, f"{flags} --devices 16,1,8 --json")
    small, large = done.documents
    assert "nothing fits on 1 ×" in done.stderr
    assert (small["devices"], large["devices"], small["scaling_efficiency"]) == (8, 16, 1)
    assert large["scaling_efficiency"] == pytest.approx(small["cost"] / large["cost"])
    alone = tune(bench, f"{flags} --devices 16 --top 1 --json").json
    assert alone["settings"] == large["settings"]
    assert tune(bench, f"{flags} --devices 8,16").stdout.count("scaling") == 1


def test_gradients_in_bf16_are_taken_only_if_nothing_else_fits(bench):
    flags = f"{LLAMA} -f megatron --devices 8 --dp 8 --top 1 --json"
    assert "megatron.reduce_dtype" not in tune(bench, flags).json["settings"]
    # 8.03e9 parameters take 56 GiB with gradients in fp32, and 41 GiB in bf16.
    done = tune(bench, f"{flags} --memory 56GiB")
    assert done.json["settings"]["megatron.reduce_dtype"] == "bf16"
    assert "nothing fits without megatron.reduce_dtype=bf16" in done.stderr
    tune(bench, f"{flags} --memory 56GiB --set megatron.reduce_dtype=fp32", code=2)


def test_printed_arguments_say_how_long_they_train_and_that_nothing_balances(bench):
    flags = f"--model qwen3-30b-a3b {ON_GPUS} --global-batch 64 --devices 32 --dp 32 --ep 32"
    flags += " --micro-batch 1 --format megatron"
    done = tune(bench, flags)
    assert "They train 20 steps, bench's default" in done.stderr
    assert "Load balancing is off" in done.stderr
    assert "--moe-flex-dispatcher-backend deepep" in done.stdout
    done = tune(bench, f"{flags} --tokens 1B --set model.experts.aux_loss=0.001")
    assert "--train-iters 3815 " in done.stdout  # 1e9 / (64 × 4096), rounded up.
    assert "Load balancing" not in done.stderr


def test_it_says_what_work_it_assumes_and_what_bench_cannot_train(bench):
    flags = "--model deepseek-tiny --set model.mtp_layers=1 -f megatron --device-name H800"
    done = tune(bench, f"{flags} --devices 1 --global-batch 2")
    assert "in fp32, at 2 × 128 tokens a step" in done.stdout
    assert "defaults for a small test: --seq-len 128 --precision fp32." in done.stderr
    assert "`bench run` would refuse the winner" in done.stderr


def test_lora_goes_beyond_our_trainers_only_if_nothing_else_fits(bench):
    flags = f"{ON_GPUS} -f megatron --devices 4 --global-batch 8 --vpp 1 --set lora.rank=16 --json"
    for model, beyond in (("llama3-8b", False), ("llama3-70b", True)):
        winner = bench("tune", "--model", model, *flags.split()).documents[0]
        assert winner["fits"]
        assert ("Only another trainer" in str(winner.get("warnings"))) == beyond


def test_tp_between_nodes_loses_for_its_traffic(bench):
    flags = f"{LLAMA} --devices 2 --devices-per-node 1 --memory 500GiB -f megatron --pp 1"
    said = tune(bench, f"{flags} --micro-batch 1 --top 2").stdout
    assert re.search(r"2 is [\d.]+% slower: it spends [\d.]+ m?s more on tp's traffic", said)
    assert "The winner: --framework megatron --dp 2 " in said


@pytest.mark.full
def test_when_nothing_fits_each_remedy_works(bench):
    flags = f"{LLAMA} --devices 2 -f fsdp --recompute none --micro-batch 8 --pp 1"
    said = tune(bench, flags, code=2).stderr
    assert "micro_batch left for tune to choose" in said or "recompute left" in said
    remedies = re.findall(r"--devices \d+|--memory \d+GiB", said)
    assert len(remedies) == 2
    for remedy in remedies:
        tune(bench, f"{flags} {remedy}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 0", "should be from 1"),
        ("--devices 4 --tp 3", "tp 3 cannot make up 4 devices"),
        ("--devices 7", "must divide global_batch 8"),
        ("--devices 2 --sweep dp=1,2", "tune takes no sweep"),
        ("--devices 2 --output none/best.toml", "there is no folder none"),
        ("--devices 2 -f fsdp --format megatron", "give -f megatron"),
        ("--devices 2 --format fsdp", "no training script of its own"),
        ("--devices 8 --format deepspeed", "no training script of its own"),
        ("--devices 1,024", "should be a number such as 1024"),
        ("--devices 2,4 --output best.toml", "--output is for one size"),
        ("--devices 1 --format megatron --set lora.rank=8", "cannot be given LoRA"),
        ("--devices 1 --format paddle --pack", "cannot be given --pack"),
        ("--devices 2 -f paddle --cp 2", "paddle does not support context parallel"),
    ],
)
def test_refusals(bench, flags, message):
    assert message in tune(bench, f"--device-name H800 {flags}", code=2).stderr


def test_paddles_arguments_name_a_folder_that_describes_the_model(bench):
    words = shlex.split(tune(bench, f"{LLAMA} --devices 8 --pp 4 --tp 1 --format paddle").stdout)
    flags = dict(zip(words[::2], words[1::2], strict=True))
    config = json.loads(Path(flags["--model_name_or_path"], "config.json").read_text())
    assert (config["hidden_size"], config["num_key_value_heads"]) == (4096, 8)
    assert flags["--pipeline_parallel_degree"] == "4"
    each = int(flags["--per_device_train_batch_size"]) * int(flags["--gradient_accumulation_steps"])
    assert 2 * each == 16
    assert "--input_dir" not in flags


def test_megatrons_arguments_are_script_modes_but_for_the_data(bench):
    (bench.folder / "lm/megatron/core").mkdir(parents=True)
    (bench.folder / "lm/megatron/core/package_info.py").write_text("MAJOR=0\nMINOR=16\nPATCH=1\n")
    (bench.folder / "lm/pretrain_gpt.py").touch()
    printed = tune(bench, "--device cpu --devices 2 --pp 2 --format megatron --output w.toml")
    run = bench.run("w.toml", "--set", "megatron.script=lm/pretrain_gpt.py", "--dry-run")
    assert shlex.split(printed.stdout) == [w for w in run["command"][4:] if w != "--mock-data"]


# Megatron-LM also asks whether this machine has a recent GPU and a recent Transformer Engine.
VALIDATE_FOR_A_GPU = VALIDATE.replace(
    "for world_size",
    """import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core import utils
from packaging.version import Version
utils.get_te_version = lambda: Version("2.10.0")
torch.cuda.get_device_capability = lambda: (9, 0)
rope_utils.fused_apply_rotary_pos_emb = object()
for world_size""",
)


@pytest.mark.full
def test_megatron_lm_accepts_the_printed_arguments(bench):
    checkout = os.environ.get("BENCH_TEST_MEGATRON_LM") or pytest.skip(
        "set BENCH_TEST_MEGATRON_LM to a Megatron-LM checkout"
    )
    commands = []
    for devices, flags in (
        (8, "--model llama3-8b --vpp 1 --micro-batch 1"),
        (64, "--model llama3-70b --tp 4 --pp 4 --vpp 3 --cp 2"),
        (16, "--model qwen3-30b-a3b --pp 1 --micro-batch 1"),
        (
            16,
            "--model qwen3-30b-a3b --tp 2 --pp 2 --vpp 2 --set model.experts.aux_loss=0.001",
        ),
        (8, "--model llama3-8b --dp 8 --precision fp8 --set megatron.reduce_dtype=bf16"),
        (16, "--model qwen3-30b-a3b --dp 16 --ep 16 --micro-batch 1 --device-name GB200"),
        (
            64,
            "--model deepseek-v3 --set model.layers=8 --pp 2 --vpp 2 --dp 32 --ep 32 "
            "--device-name B300 --precision fp8 --set fp8.recipe=blockwise "
            "--set megatron.recompute_modules=mla_up_proj,mlp",
        ),
        (1024, "--model deepseek-v3 --pp 16 --tp 2 --dp 32 --ep 32 --global-batch 512"),
    ):
        printed = tune(
            bench, f"{ON_GPUS} --global-batch 64 {flags} --devices {devices} --format megatron"
        )
        commands.append((devices, [*shlex.split(printed.stdout), "--data-path", "tokens"]))
    paths = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))
    validation = subprocess.run(
        [sys.executable, "-c", VALIDATE_FOR_A_GPU],
        input=json.dumps(commands),
        env=bench.env | {"PYTHONPATH": paths, "CUDA_DEVICE_MAX_CONNECTIONS": "1"},
        capture_output=True,
        text=True,
    )
    assert validation.returncode == 0, validation.stderr[-3000:]
    assert validation.stdout.count("end of arguments") == len(commands)


MEASURE = "--device cpu --devices 2 -f bigram -f twin --pp 1 --seq-len 16 --steps 6 --micro-batch 4"


def test_measurement_overrules_the_estimate(toy, plugin_path):
    toy.use(plugin_path("paced", "tests.support.paced"))
    flags = MEASURE.replace("bigram", "paced")
    flags += " --measure 2 --set env.PACE=200 --output best.yaml --json"
    found = tune(toy, flags).documents
    assert [made["framework"] for made in found] == ["twin", "paced"]
    assert {(made["same_work"], made["paired"]) for made in found} == {("verified", True)}
    stored = toy("show", found[0]["run_id"], "--json").json
    assert stored["summary"]["step_seconds"]["mean"] == found[0]["measured"]["step_seconds"]
    assert toy.run("best.yaml", "--dry-run")["work_id"] == stored["work_id"]


def test_a_fast_run_that_does_other_work_does_not_win(toy):
    wrong = "--set bigram.gradient_scale=2 --set twin.delay=0.05 --set triplet.delay=0.05"
    found = tune(toy, f"{MEASURE} -f triplet --measure 3 {wrong} --json", code=3).documents
    assert [made["same_work"] for made in found] == ["verified", "verified", "mismatch"]
    assert found[-1]["framework"] == "bigram"
    assert "measured" not in found[-1]


def test_a_dry_run_that_does_not_fit_names_a_setting_that_does(bench):
    flags = shlex.split("run -f fsdp --device cpu --model gpt2 --seq-len 1024 --dry-run")
    flags += ["--global-batch", 4096, "--micro-batch", 4096]
    said = bench(*flags).stderr
    nearest = re.search(r"may not fit. The nearest setting that fits, at .*, has (.*)\.", said)[1]
    assert re.fullmatch(r"--micro-batch \d+", nearest)
    assert "fit" not in bench(*flags, *shlex.split(nearest)).stderr


def test_a_dry_run_of_llama_405b_says_what_would_fit(bench):
    said = bench(
        "run", "-f", "fsdp", "--device", "cpu", "--model", "llama3-405b", "--dry-run"
    ).stderr
    assert re.search(r"may not fit. No setting.* (on \d+ × NVIDIA|--set model.layers=)", said)
