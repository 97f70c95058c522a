"""Training transformers' own classes. A plain loop on the same class is the oracle."""

import json

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TYPES = (
    *("gemma2", "gemma3", "gemma3n", "gemma4", "gpt_oss", "qwen3_5", "qwen3_5_moe", "qwen3_next"),
    *("llama4", "glm4", "glm4_moe", "glm_moe_dsa", "nemotron", "nemotron_h", "deepseek_v32"),
    *("minimax_m2", "mimo_v2_flash", "ernie4_5_moe", "granite", "olmo3", "phi3", "smollm3"),
    *("gpt_neox", "falcon_h1", "bloom"),
)
SENSITIVE = ("gemma3n", "gemma4")
SMALL = ("--steps", 5, "--warmup-steps", 1, "--seq-len", 32, "--global-batch", 4, "--threads", 1)


def config_of(bench, model_type, **keys):
    path = bench.folder / f"{model_type}.json"
    path.write_text(json.dumps({"model_type": model_type, **keys}))
    return path


def shrunk(bench, model_type, *arguments, **keys):
    return ("--model", config_of(bench, model_type, **keys), "--shrink", *SMALL, *arguments)


def verdict(bench, baseline, candidate):
    paths = baseline["path"], candidate["path"]
    return bench("compare", *paths, "--json", code=None).json["candidates"][0]


def losses(bench, result):
    return [step["loss"] for step in bench.steps(result)]


def assert_trains_evaluates_and_resumes(bench, baseline, run):
    found = verdict(bench, baseline, run)
    assert found["same_work"] == "verified", found
    assert bench.steps(run)[-1]["eval_loss"] == pytest.approx(
        bench.steps(baseline)[-1]["eval_loss"], abs=0.02
    )
    assert losses(bench, bench.run("--resume", run["path"])) == losses(bench, run)


@pytest.mark.full(but=["qwen3_5_moe", "gemma4", "deepseek_v32"])
@pytest.mark.parametrize("model_type", TYPES)
def test_fsdp_and_deepspeed_do_the_work_of_a_plain_loop(bench, monkeypatch, model_type):
    """DeepSeek-V3.2's indexer gets no gradient, and Gemma 4 magnifies rounding."""
    from tests.support.plain_loop import plain_losses

    np.save(bench.folder / "tokens.npy", np.random.default_rng(0).integers(256, size=700))
    zero = 1 + TYPES.index(model_type) % 3
    common = shrunk(bench, model_type, "--dp", 2, "--data", "tokens.npy")
    fsdp = bench.run("-f", "fsdp", *common)
    deepspeed = bench.run("-f", "deepspeed", *common, "--set", f"deepspeed.zero={zero}")
    found = verdict(bench, fsdp, deepspeed)
    assert found["same_work"] == "verified", found
    assert not found.get("unchecked"), found
    assert fsdp["summary"]["parameters"] < 5_000_000

    monkeypatch.setenv("BENCH_CACHE", bench.env["BENCH_CACHE"])
    model = fsdp["workload"]["model"]
    keys = json.loads(model["config"])
    expected = plain_losses(fsdp, keys)
    limit = 1e-5
    assert (model["trace"]["sensitivity"] > 1) == (model_type in SENSITIVE)
    if model_type in SENSITIVE:
        # Two runs round differently in every step, and a nudge of the weights does so only once.
        nudged = plain_losses(fsdp, keys, nudge=2**-23)
        limit += len(expected) * np.abs(np.subtract(nudged, expected)).max()
    for result in (fsdp, deepspeed):
        assert losses(bench, result) == pytest.approx(expected, abs=limit, rel=0)


@pytest.mark.full(but=["deepseek-tiny"])
@pytest.mark.parametrize(
    "model",
    [
        *("gpt2-tiny", "llama-tiny", "qwen3-moe-tiny", "deepseek-tiny"),
        *(f"{name} --set lora.rank=4" for name in ("gpt2-tiny", "llama-tiny")),
        *(f"{name} --shrink" for name in ("llama3-8b", "mistral-7b", "qwen2.5-7b", "qwen3-8b")),
        *(f"{name} --shrink" for name in ("mixtral-8x7b", "deepseek-v3")),
    ],
)
def test_transformers_class_does_the_work_of_our_own_layers(bench, model):
    common = ("-f", "fsdp", "--model", *model.split(), *SMALL)
    ours = bench.run(*common)
    theirs = bench.run(*common, "--dp", 2, "--set", "model.implementation=transformers")
    assert theirs["work_id"] == ours["work_id"]
    assert theirs["framework"]["settings"]["model_class"].endswith(("CausalLM", "LMHeadModel"))
    found = verdict(bench, ours, theirs)
    assert found["same_work"] == "verified", found


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [
        "-f fsdp --recompute full",
        "-f fsdp --set fsdp.strategy=ddp",
        "-f fsdp --set fsdp.strategy=fsdp1",
        "-f fsdp --set fsdp.strategy=hsdp --precision bf16",
        "-f fsdp --set fsdp.strategy=fsdp1 --precision bf16",
        "-f deepspeed --set deepspeed.zero=0 --precision bf16",
        "-f deepspeed --set deepspeed.zero=1 --precision bf16",
        "-f deepspeed --set deepspeed.zero=3 --precision bf16 --recompute full",
    ],
)
def test_each_mode_trains_evaluates_and_resumes(bench, flags):
    common = shrunk(
        bench, "qwen3_5_moe", "--eval-every", 5, "--micro-batch", 1, tie_word_embeddings=True
    )
    baseline = bench.run("-f", "fsdp", *common)
    run = bench.run(*flags.split(), *common, "--dp", 2, "--checkpoint-every", 3)
    assert_trains_evaluates_and_resumes(bench, baseline, run)


@pytest.mark.full
def test_lora_through_peft_trains_only_the_adapters_and_resumes(bench):
    flags = ("--dp", 2, "--set", "lora.rank=4", "--set", "lora.targets=q_proj,in_proj_qkv")
    common = shrunk(bench, "qwen3_5", *flags, "--checkpoint-every", 3)
    fsdp = bench.run("-f", "fsdp", *common)
    found = verdict(bench, fsdp, bench.run("-f", "deepspeed", *common, "--set", "deepspeed.zero=3"))
    assert found["same_work"] == "verified", found
    assert losses(bench, bench.run("--resume", fsdp["path"])) == losses(bench, fsdp)


@pytest.mark.full
def test_zero_3_loads_a_layer_at_a_time(bench, plugin_path):
    bench.use(plugin_path("loading", "tests.support.loading_peak"))
    flags = ("--dp", 2, "--set", "deepspeed.zero=3", "--steps", 1)
    result = bench.run("-f", "deepspeed", *shrunk(bench, "nemotron_h", *flags))
    for rank in result["ranks"]:
        assert 0 < rank["metrics"]["loading_peak"] < result["summary"]["parameters"] / 2


@pytest.mark.full
def test_a_sensitive_model_is_not_accused_as_its_honest_runs_drift_apart(bench):
    """With an ordinary model's limits, these two runs are a mismatch."""
    common = shrunk(bench, "gemma4", "-f", "fsdp", "--steps", 20)
    found = verdict(bench, bench.run(*common), bench.run(*common, "--micro-batch", 1))
    assert found["same_work"] == "verified", found


@pytest.mark.full
def test_a_sensitive_model_is_neither_accused_nor_verified_in_bf16(bench):
    common = shrunk(bench, "gemma4", "-f", "fsdp")
    found = verdict(bench, bench.run(*common), bench.run(*common, "--precision", "bf16"))
    assert found["same_work"] == "unverified"
    assert "magnifies rounding" in found["reason"]


@pytest.mark.full
def test_untrained_weights_are_the_same_in_bf16(bench):
    common = shrunk(bench, "deepseek_v32", "--dp", 2, "--seq-len", 16)
    baseline = bench.run("-f", "fsdp", *common)
    for framework in ("fsdp", "deepspeed"):
        found = verdict(bench, baseline, bench.run("-f", framework, *common, "--precision", "bf16"))
        assert found["same_work"] == "verified", found


@pytest.mark.full
def test_a_fault_in_one_layer_of_a_hybrid_is_placed_there(bench, plugin_path):
    from tests.support.bent_layer import BENT_LAYER

    bench.use(plugin_path("bent", "tests.support.bent_layer"))
    honest, bent = (
        bench.run("-f", name, *shrunk(bench, "nemotron_h")) for name in ("fsdp", "bent")
    )
    found = verdict(bench, honest, bent)
    assert (found["same_work"], found["mismatch_layer"]) == ("mismatch", BENT_LAYER)


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["glm4_moe", "gemma3"])
def test_a_pretrained_model_starts_at_the_loss_that_transformers_gives(bench, model_type):
    """GLM's checkpoint has each expert apart, and a bias in a buffer. Gemma 3's is multimodal."""
    import torch
    import transformers

    text = bench("model", config_of(bench, model_type), "--shrink", "--json").json["model"][
        "config"
    ]
    config = transformers.AutoConfig.for_model(**json.loads(text))
    torch.manual_seed(0)
    if model_type == "gemma3":
        vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Gemma3Config(text_config=config.to_dict(), vision_config=vision)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.uniform_(-1, 1)
    model.save_pretrained(bench.folder / "saved")
    tokens = np.random.default_rng(0).integers(256, size=700)
    np.save(bench.folder / "tokens.npy", tokens)
    batch = torch.from_numpy(tokens).unfold(0, 33, 32)[:4]
    logits = model(input_ids=batch[:, :-1]).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
    flags = ("--model", "saved", "--weights", "pretrained", "--data", "tokens.npy", "--dp", 2)
    result = bench.run("-f", "fsdp", *flags, *SMALL)
    assert losses(bench, result)[0] == pytest.approx(expected.item(), abs=1e-5)


def test_what_is_left_out_is_named_and_no_code_of_the_model_runs(bench):
    (bench.folder / "own.py").write_text("open('ran', 'w')")
    keys = {"auto_map": {"AutoConfig": "own.Config"}, "num_nextn_predict_layers": 1}
    keys["quantization_config"] = {"quant_method": "fp8"}
    result = bench.run("-f", "fsdp", *shrunk(bench, "glm4_moe", **keys))
    warning = result["warnings"][result["warning_codes"].index("left_out")]
    assert "quantization and the repository's own code and multi-token prediction" in warning
    assert not (bench.folder / "ran").exists()

    (bench.folder / "glm4_moe.json").unlink()
    again = bench.run(f"{result['path']}/workload.json")
    assert again["work_id"] == result["work_id"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-f megatron", "megatron lacks the architecture gpt_oss"),
        ("-f paddle", "paddle lacks the architecture gpt_oss"),
        ("-f fsdp --pp 2", "do not run with pp 2"),
        ("-f fsdp --cp 2 --pack", "do not run with cp 2 or pack"),
        ("-f fsdp --tp 2", "transformers has no tp plan for GptOssForCausalLM's layers"),
        ("-f deepspeed --recompute selective", "do not run with recompute selective"),
        ("-f fsdp --set lora.weights=adapter", "lora.weights is not read"),
        ("-f fsdp --set model.hidden=64", "edit a copy of its config"),
        ("-f fsdp --set model.implementation=bench", "not among bench's own"),
        ("-f fsdp --weights pretrained", "a shrunk model has no pretrained weights"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(bench, flags, message):
    outcome = bench("run", *shrunk(bench, "gpt_oss"), *flags.split(), code=2)
    assert message in " ".join(outcome.stderr.split())
