"""`bench watch -f`: the frameworks train a script's own work."""

import json
from pathlib import Path

import pytest

from tests.watch.conftest import SCRIPTS

pytestmark = pytest.mark.slow


@pytest.fixture
def watch_with(bench, script_command):
    def run(words, *frameworks, script="trainer.py", code=0):
        flags = [f"--framework={name}" for name in frameworks or ["fsdp"]]
        return bench("watch", "--json", *flags, "--", *script_command(words, script), code=code)

    return run


def compared(bench, baseline, *others, code=0):
    paths = [result["path"] for result in (baseline, *others)]
    return bench("compare", *paths, "--json", code=code).json["candidates"]


def test_a_framework_is_verified_against_the_script_and_so_is_its_workload(bench, watch_with):
    outcome = watch_with("")
    script, fsdp = outcome.documents
    assert script["work_id"] == fsdp["work_id"]
    assert "training samples are stored in" in outcome.stderr
    assert "wait for data is left out" in outcome.stderr
    steps = [bench.steps(result) for result in (script, fsdp)]
    for key in ("lr", "tokens"):
        assert [step[key] for step in steps[0]] == [step[key] for step in steps[1]]
    (found,) = compared(bench, script, fsdp)
    assert found["same_work"] == "verified"
    assert {"loss", "grad_norm"} <= set(found["signals"])
    scripts = sum(step["seconds"] - step["breakdown"]["data"] for step in steps[0][3:])
    assert found["speed_ratio"] == pytest.approx(scripts / sum(s["seconds"] for s in steps[1][3:]))

    ours, theirs = found["compared_speeds"]
    assert theirs == pytest.approx(fsdp["summary"]["tokens_per_second_per_device"])
    assert ours > script["summary"]["tokens_per_second_per_device"]
    shown = " ".join(bench("compare", script["path"], fsdp["path"]).stdout.split())
    assert f"against {ours:,.0f} over the steps in common, without the wait for data" in shown
    bench("report")
    assert 'class="verdict verified"' in (bench.folder / "report.html").read_text()

    workload = Path(script["path"]) / "workload.json"
    assert bench.run(workload, "--dry-run")["work_id"] == script["work_id"]
    for change in ("optimizer.clip=0.5", "steps=7"):
        assert bench.run(workload, "--dry-run", "--set", change)["work_id"] != script["work_id"]
    assert bench("estimate", workload, "--device-name=H100 80GB HBM3", "--json").json["fits"]


@pytest.mark.full
@pytest.mark.parametrize("words", ["lora", "packed", "bf16", "two_ranks"])
def test_other_ways_of_training_are_verified(bench, watch_with, words):
    (found,) = compared(bench, *watch_with(words).documents)
    assert found["same_work"] == "verified"


@pytest.fixture
def changed_trainer(bench, script_command):
    """Runs `watch -f fsdp` on the Trainer script with some of its text replaced."""

    def run(old, new, code):
        text = (SCRIPTS / "trainer.py").read_text()
        assert old in text
        (bench.folder / "changed.py").write_text(text.replace(old, new))
        (bench.folder / "decoder.py").write_text((SCRIPTS / "decoder.py").read_text())
        command = [*script_command("", "trainer.py")[:-1], "changed.py"]
        return bench("watch", "--json", "-f", "fsdp", "--", *command, code=code)

    return run


MODEL = "model = transformers.LlamaForCausalLM(config)\n"


@pytest.mark.full
def test_a_forward_pass_that_is_not_the_model_s_mismatches(changed_trainer):
    patch = "model.model.layers[1].mlp.act_fn = torch.nn.ReLU()\n"
    outcome = changed_trainer(MODEL, MODEL + patch, code=3)
    assert outcome.documents[0]["audit"]["status"] == "passed"
    assert "mismatch" in outcome.stderr


@pytest.mark.full
def test_decay_on_every_tensor_is_taken_over(bench, changed_trainer):
    own = "optimizers=(torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=1), None)"
    outcome = changed_trainer("collate, samples\n", f"collate, samples, {own}\n", code=0)
    assert outcome.documents[1]["workload"]["optimizer"]["decay_all"]
    assert compared(bench, *outcome.documents)[0]["same_work"] == "verified"


@pytest.mark.full
def test_labels_that_the_model_never_gets_are_read_off_the_loss(bench, changed_trainer):
    loss = (
        "compute_loss_func=lambda out, labels, num_items_in_batch: "
        "torch.nn.functional.cross_entropy(out.logits[:, :-1].flatten(0, 1), "
        "labels[:, 1:].flatten(), reduction='sum') / num_items_in_batch"
    )
    outcome = changed_trainer("collate, samples\n", f"collate, samples, {loss}\n", code=0)
    assert compared(bench, *outcome.documents)[0]["same_work"] == "verified"


@pytest.mark.full(but=["frozen"])
@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (MODEL, MODEL + "model.lm_head.requires_grad_(False)\n", "freezing of lm_head.weight"),
        ("use_cache=False,", "use_cache=False, attention_dropout=0.1,", "dropout"),
        ("learning_rate=1e-3,", "learning_rate=1e-3, optim='adagrad',", "optimizer adagrad"),
        ('WORDS.get("smoothing", 0)', "0.1", "smoothing"),
        ("batch_first=True", "batch_first=True, padding_side='left'", "pad on the right"),
    ],
    ids=["frozen", "dropout", "optimizer", "smoothing", "left padding"],
)
def test_what_no_workload_can_express_is_refused_by_name(changed_trainer, old, new, named):
    outcome = changed_trainer(old, new, code=2)
    assert named in outcome.stderr.partition("no workload can express")[2]
    stored = {file.name for file in Path(outcome.json["path"]).iterdir()}
    assert not stored & {"work", ".records-kept"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("-f", "fsdq"), "fsdp"), (("-f", "fsdp", "--steps", 4), "raise --steps")],
)
def test_a_bad_request_starts_nothing(bench, flags, message):
    assert message in bench("watch", *flags, "--", "true", code=2).stderr
    assert not bench.results.exists()


@pytest.mark.full
@pytest.mark.parametrize("words", ["", "lora"], ids=["whole", "lora"])
def test_fine_tuning_smollm2_is_verified_on_three_frameworks(
    bench, script_command, hub_model, words
):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M")
    python = script_command("", "trainer.py")[:-1]
    flags = ("--steps", 5, "-f", "fsdp", "-f", "deepspeed", "-f", "megatron", "--json")
    command = (*python, SCRIPTS / "fine_tune.py", f"model={folder}", *words.split())
    outcome = bench("watch", *flags, "--", *command, timeout=1800)
    print(outcome.stderr)
    found = compared(bench, *outcome.documents)
    print(json.dumps(found))
    assert [each["same_work"] for each in found] == ["verified"] * 3
