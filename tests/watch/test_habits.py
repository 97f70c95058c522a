"""What public trainers do, in small: none of it is accused, or left unchecked without need."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
LOSS = "loss_weights loss_scale"

# The variant, the checks that fail, and those that are left unchecked.
HABITS = {
    "positions": ("", ""),
    "positions fused_loss": ("", ""),
    "head_bias fused_loss": ("", ""),
    "chunked_head": ("", ""),
    "like_gpt2 bf16": ("", ""),
    "like_gpt2 bf16 fused_loss": ("", ""),
    "like_gpt2 bf16 fused_loss loss_factor=2": ("loss_scale", ""),
    "small_head bf16 temperature=2": ("", LOSS),
    "small_head bf16 fused_loss temperature=8": ("", "loss_scale"),
    "small_head bf16 fused_loss loss_factor=0.125": ("loss_scale", ""),
    "two_ranks averaging_optimizer": ("", "gradient loss_scale update"),
    "two_ranks averaging_optimizer never_syncs": ("replicas", "gradient loss_scale update"),
    "two_ranks own_experts": ("", ""),
    "muon": ("", ""),
    "updates_in_backward": ("", ""),
    "additive_mask": ("", ""),
    "fsdp fused_loss": ("", ""),
    "fsdp1 fused_loss": ("", ""),
    "average empty_batch prompts logs_norms": ("", ""),
    "clips_blocks": ("", "gradient loss_scale"),
}


@pytest.mark.full(but=["positions fused_loss", "like_gpt2 bf16 fused_loss"])
@pytest.mark.parametrize("words", HABITS)
def test_the_checks(watch, words):
    checks = watch(words, script="habits.py")["audit"]["checks"]
    for status, expected in zip(("failed", "unchecked"), HABITS[words], strict=True):
        found = {name for name in checks if checks[name]["status"] == status}
        assert found == set(expected.split()), checks


@pytest.mark.full
@pytest.mark.parametrize("words", ["additive_mask", "like_gpt2 bf16 fused_loss", "average muon"])
def test_the_tokens_and_the_losses_are_the_bare_scripts(bench, watch, script_command, words):
    command = list(map(str, script_command(words, "habits.py")))
    bare = subprocess.run(command, cwd=bench.folder, env=bench.env, capture_output=True, text=True)
    ((tokens, digest),) = re.findall(r"tokens (\d+) digest (\w+)", bare.stdout)
    result = watch(words, script="habits.py")
    assert digest in (Path(result["path"]) / "output.log").read_text()
    assert sum(step["tokens"] for step in bench.steps(result)) == int(tokens)
    assert result["workload"]["precision"] == ("bf16" if "bf16" in words else "fp32")


@pytest.mark.full
def test_autocast_is_seen_through_a_compiled_graph(bench):
    script = Path(__file__).with_name("scripts") / "habits.py"
    command = (sys.executable, script, "compiled", "bf16", "steps=1")
    assert bench("watch", "--json", "--", *command).json["workload"]["precision"] == "bf16"


@pytest.mark.full
def test_one_ranks_experts_do_not_stand_for_the_whole_model(watch):
    result = watch("two_ranks own_experts", script="habits.py")
    assert "parameters" not in result["watch"]
    assert "work_id" not in result


@pytest.mark.full
def test_only_a_cross_entropy_has_a_perplexity(watch):
    assert "final_perplexity" in watch("")["summary"]
    summary = watch("preference")["summary"]
    assert "final_loss" in summary
    assert "final_perplexity" not in summary


@pytest.mark.full
def test_an_error_that_the_script_got_over_is_not_the_cause_of_its_crash(bench, script_command):
    result = bench("watch", "--json", "--", *script_command("crashes", "habits.py"), code=1).json
    assert "OSError: the disk is full" in result["error"]


# The variant of a model of torch's own layers, and the check that fails.
MASKS = {
    "mask=src_key_padding_mask": None,
    "mask=src_key_padding_mask loss_on_padding": "labels",
    "mask=mask loss_on_padding": "labels",
    "mask=pad_mask loss_on_padding": "labels",
    "mask=mask unpadded": None,
    "embeds": None,
    "embeds unpadded square causal_mask": None,
    "unpadded square causal_mask": None,
    "square loss_on_padding": "labels",
    "unpadded loss_mask": None,
    "embeds loss_on_padding": "labels",
    "unpadded sees_ahead": "attention",
}


@pytest.mark.full(but=["embeds loss_on_padding"])
@pytest.mark.parametrize("words", MASKS)
def test_padding_is_found_however_its_mask_is_passed(bench, watch, words):
    result = watch(words, script="encoder.py")
    checks = result["audit"]["checks"]
    assert {name for name in checks if checks[name]["status"] != "passed"} == {
        *filter(None, [MASKS[words]])
    }, checks
    (tokens,) = re.findall(r"tokens (\d+)", (Path(result["path"]) / "output.log").read_text())
    assert sum(step["tokens"] for step in bench.steps(result)) == int(tokens)
