"""`bench layout`, and `bench run --layout auto`."""

import json
import re
import shlex

import pytest

pytestmark = pytest.mark.slow

HEAVY_HEAD = "--model llama-tiny --set model.layers=6 --set model.vocab=2600 --seq-len 16 --pp 2"


def layout(bench, command, **options):
    return bench("layout", *shlex.split(command), **options)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plan --pp 2 --costs 1,-1,1", "layer 1 is -1"),
        ("plan --pp 2 --costs 1,nan", "layer 1 is nan"),
        ("plan --pp 2 --costs 1,1 --head-cost inf", "the head is inf"),
        ("plan --pp 2 --costs 1,1,1 --model llama-tiny", "3 layers, but model llama-tiny has 4"),
        ("show 2,2 --costs 1,1,1", "1 too many"),
        ("show 'Et*99999999999|L'", "more than 100,000 parts"),
        ("show 'E(((t*999)*999)*999)|L'", "more than 100,000 parts"),
        ("show 99999999999,1", "limit"),
        ("show 1,1 --micro-batches 1000000000", "too many to simulate"),
        ("plan --pp 9 --costs 1,1", "cannot fill 9 stages"),
        ("plan --pp 2 --costs 1,1 --memory 80GiB", "--memory needs a model"),
        ("plan --pp 2 --model gpt2 --format onnx", "no installed plugin has the layout format"),
    ],
)
def test_refusals(bench, command, message):
    assert message in layout(bench, command, code=2).stderr


def test_show_draws_the_stages_the_even_split_and_a_timeline(bench):
    text = layout(bench, "show 3,1 --costs 1,1,1,1 --head-cost 2 --micro-batches 4").stdout
    assert re.search(r"embedding, layers 0-2 +3 +bottleneck", text)
    # Equal stages take (4 + 1) × 3. The even split's take 2 + 4 × 4.
    assert re.search(r"simulated step +15 +18\b", text)
    assert re.search(r"speedup +1\.200×", text)
    assert re.search(r"rank 0 F+f+\.+B+F+b+f+B+\.+b+\n", text)
    assert re.search(r"rank 1 \.+(F+B+f+b+){2}\.+\n", text)


def test_what_would_fit_does_fit(bench):
    command = "plan --model llama3-8b --pp 4 --seq-len 8192 --micro-batch 1 --precision bf16"
    said = layout(bench, f"{command} --memory 80GiB", code=2).stderr
    assert re.search(r"no layout fits in 80.00 GiB: .* GiB too much", said)
    remedies = said.partition("It would fit with: ")[2].strip().removesuffix(".").split("; or ")
    assert len(remedies) > 1
    for remedy in remedies[:3]:
        assert layout(bench, f"{command} --memory 80GiB {remedy} --json").json["fits"]


def test_costs_come_from_a_file(bench):
    parts = {"layers": [1, {"forward": 1, "backward": 1}, 1, 1], "head": 3}
    (bench.folder / "costs.json").write_text(json.dumps(parts))
    found = layout(bench, "plan --pp 2 --costs costs.json --save-costs saved.json --json").json
    assert (found["layers_per_stage"], found["stage_costs"]) == ([3, 1], [4, 4])
    again = layout(bench, "plan --pp 2 --costs saved.json --json").json
    assert again == found | {"cost": "saved.json"}


@pytest.fixture(scope="module")
def profile_of_experts(bench_in, tmp_path_factory):
    """As in DeepSeek-V3, more layers are dense than a trial has. The experts are far wider."""
    bench = bench_in(tmp_path_factory.mktemp("profile"))
    model = (
        "--model deepseek-tiny --set model.experts.dense_layers=3 --set model.experts.ffn=4096 "
        "--seq-len 16 --pp 2 -f fsdp"
    )
    layout(bench, f"plan {model} --cost profile --save-costs saved.json")
    return bench, f"plan {model} --costs saved.json"


@pytest.mark.full
def test_a_profile_times_the_code_and_the_recipe_that_the_run_has(bench):
    (bench.folder / "own").mkdir()
    seen = bench.folder / "seen"
    (bench.folder / "own/sitecustomize.py").write_text(f"open({str(seen)!r}, 'w')")
    plan = "plan --model llama-tiny --seq-len 16 --pp 2 -f fsdp --cost profile"
    layout(bench, f"{plan} --set env.PYTHONPATH={bench.folder / 'own'}")
    assert seen.exists()
    said = layout(bench, f"{plan} --precision fp8 --set fp8.recipe=delayed", code=2).stderr
    assert "lacks fp8.recipe delayed" in said


@pytest.mark.full
def test_a_profile_times_dense_and_expert_layers_apart(profile_of_experts):
    bench, plan = profile_of_experts
    *dense, experts = json.loads((bench.folder / "saved.json").read_text())["layers"]
    assert dense == [dense[0]] * 3
    assert experts != dense[0]
    layout(bench, plan)


@pytest.mark.full
@pytest.mark.parametrize("change", ["count=16", "active=1", "ffn=64", "shared=0", "dense_layers=1"])
def test_a_profile_is_refused_for_other_experts(profile_of_experts, change):
    bench, plan = profile_of_experts
    said = layout(bench, f"{plan} --set model.experts.{change}", code=2).stderr
    assert f"measured with model.experts.{change.partition('=')[0]}" in said


@pytest.mark.parametrize(
    ("recorded", "message"),
    [({"model.experts": "absent"}, "model.experts absent, not present"), ({}, "earlier release")],
)
def test_a_dense_or_old_profile_is_refused_for_experts(bench, recorded, message):
    saved = {"layers": [1] * 4, "conditions": {"model.ffn": 176, **recorded}}
    (bench.folder / "saved.json").write_text(json.dumps(saved))
    said = layout(bench, "plan --pp 2 --model deepseek-tiny --costs saved.json", code=2).stderr
    assert message in said


def test_experts_and_dense_layers_cost_differently(bench):
    flags = "--model deepseek-v3 --json --set model.mtp_layers=0"
    flops = layout(bench, f"show 'E|t|tt|t|t*57L' {flags}").json["stage_costs"]
    sizes = layout(bench, f"show 'E|t|tt|t|t*57L' {flags} --cost params").json["stage_costs"]
    assert flops[0] == 0
    assert flops[2] == pytest.approx(2 * flops[1])
    assert sizes[0] == 129_280 * 7168
    assert sizes[3] > 15 * sizes[1]  # All 256 experts are held, though a token visits 8.


@pytest.mark.parametrize(
    ("framework", "cost"),
    [
        pytest.param("fsdp", "flops", marks=pytest.mark.slow),
        pytest.param("paddle", "profile", marks=pytest.mark.full),
        pytest.param("megatron", "profile", marks=pytest.mark.full),
        pytest.param("fsdp", "profile", marks=pytest.mark.full),
    ],
)
def test_auto_stores_the_prediction_beside_the_measurement(bench, framework, cost):
    flags = ("-f", framework, *HEAVY_HEAD.split(), "--steps", 5, "--warmup-steps", 1)
    result = bench.run(*flags, "--layout", "auto", "--layout-cost", cost)
    plan = result["prediction"]
    assert [len(rank["layers"]) for rank in result["ranks"]] == plan["layers_per_stage"]
    assert result["workload"]["layout"] == plan["layout"]
    assert plan["unit"] == {"flops": "flops", "profile": "seconds"}[cost]
    if cost == "flops":  # The head has the weights of 3.6 layers.
        assert plan["layers_per_stage"] == [5, 1]
    shown = bench("show", "latest").stdout
    assert f"Predicted from {cost}" in shown
    assert "imbalance bubble" in shown
