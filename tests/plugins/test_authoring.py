"""What a plugin's author does: scaffold, install, check, and get it wrong."""

import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.support.environments import install_into

pytestmark = pytest.mark.slow
NO_MASK = (
    "torch_model.attention.causal_attention = lambda q, k, v, *_: "
    "torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)"
)
DECAY_ON_NORMS = "self.optimizer.param_groups[1]['weight_decay'] = 0.25"
# The scaffolded trainer's text, what replaces it, and what the failed check must say.
BUGS = {
    "no mask": ("class Mine", f"{NO_MASK}\nclass Mine", "layer 0's output is the first"),
    "decay": ("total = ", f"{DECAY_ON_NORMS}; total = ", "is wrong, 0.25 for 0;"),
    "sum": ("(summed / loss_tokens)", "(2 * summed / loss_tokens)", "twice the baseline's"),
    "stale gradients": ("self.optimizer.zero_grad()", "pass", "gradients are not cleared"),
}


def scaffold(bench, name, kind="framework"):
    """The installed package's folder."""
    written = bench("plugins", "new", name, "--kind", kind, "--output", "src", "--json").json
    bench.use(site := install_into(bench.folder / f"site-{name}", written["path"]))
    return site / f"bench_{name.replace('-', '_')}"


def check(bench, name, *flags, code=0):
    found = bench("plugins", "check", name, *flags, "--json", code=code).documents
    return {each["check"]: each for each in found}


def passed(found):
    return {name.rpartition(": ")[2] for name, each in found.items() if each["status"] == "passed"}


@pytest.mark.full
def test_a_scaffolded_framework_is_listed_and_conforms(bench):
    folder = scaffold(bench, "my-trainer")
    assert sum(len(file.read_text().splitlines()) for file in folder.glob("*.py")) <= 100
    listed = {entry["name"]: entry for entry in bench("plugins", "list", "--json").documents}
    assert listed["my-trainer"]["usable"]
    found = check(bench, "my-trainer")
    assert passed(found) == {
        *("loads", "trains", "llama", "gpt2", "accumulation", "padded", "skipping"),
        *("sgd", "dp", "checkpoint", "eval", "lora", "pack", "profile"),
    }
    assert found["my-trainer: tp"]["status"] == "skipped"


def test_a_scaffolded_framework_trains_as_transformers_does(bench):
    scaffold(bench, "mine")
    assert passed(check(bench, "mine", "--only", "dp")) == {"dp"}


@pytest.mark.full
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_with_the_right_hint(bench, bug):
    right, wrong, hint = BUGS[bug]
    file = scaffold(bench, "mine") / "trainer.py"
    assert right in file.read_text()
    file.write_text(file.read_text().replace(right, wrong))
    assert hint in check(bench, "mine", "--only", "llama", code=3)["mine: llama"]["message"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "name", "right", "wrong", "hint"),
    [
        ("collector", "collectors", "os.getloadavg()[0]", "1 / 0", "division by zero"),
        (
            "skip",
            "skip policy",
            "share > options.max_repeats",
            "__import__('os').environ['RANK'] == '1'",
            "alike",
        ),
        ("cost", "layout costs", 'cost != "mine"', "False", "other costs"),
        (
            "log",
            "log format mine",
            ", time ({NUMBER})ms",
            ",? ?[time ]*([0-9.]*)",
            "crashed|cut off",
        ),
    ],
)
def test_each_other_kind_conforms_until_it_is_broken(bench, kind, name, right, wrong, hint):
    file = scaffold(bench, "mine", kind) / "plugin.py"
    assert passed(check(bench, "mine")) == {"loads", name}
    file.write_text(file.read_text().replace(right, wrong))
    message = check(bench, "mine", code=3)[name]["message"]
    assert any(words in message for words in hint.split("|"))


@pytest.mark.full
def test_the_tutorials_log_reader_conforms_and_reads_its_log(bench):
    page = (ROOT / "docs/reference/plugins.md").read_text()
    section = page.partition("## A log reader")[2].partition("\n## ")[0]
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))
    (scaffold(bench, "mylog", "log") / "plugin.py").write_text(blocks["python"])
    (bench.folder / "train.log").write_text(blocks["text"])
    assert passed(check(bench, "mylog")) == {"loads", "log format mylog"}
    result = bench("import", "train.log", "--warmup-steps", 1, "--json").json
    assert result["status"] == "ok"
    assert result["summary"]["tokens_per_second"] == pytest.approx(8 * 1024 / 0.25)


@pytest.mark.full
def test_a_new_device_runs_the_stock_trainer_with_its_own_mfu(bench):
    scaffold(bench, "chip", "device")
    summary = bench.run("-f", "fsdp", "--device", "chip", "--steps", 5)["summary"]
    assert (summary["peak_tflops"], summary["mfu"]) == (1, summary["tflops_per_device"])


@pytest.mark.full
def test_every_scaffold_is_typed_and_passes_its_own_tests(bench):
    for kind in ("framework", "device", "collector", "skip", "cost", "log"):
        scaffold(bench, f"a{kind}", kind)
    folders = sorted((bench.folder / "src").iterdir())
    how = {"cwd": folders[0], "env": bench.env | {"MYPYPATH": str(ROOT / "specs")}, "check": True}
    packages = [next(folder.glob("bench_*")) for folder in folders]
    subprocess.run([sys.executable, "-m", "mypy", *packages], **how)
    subprocess.run([sys.executable, "-m", "pytest", "-q", folders[2] / "tests"], **how)


@pytest.mark.full
def test_the_example_plugin_does_the_work_of_the_others(bench):
    bench.use(install_into(bench.folder / "site", ROOT / "examples/bench-transformers"))
    flags = [f"--framework={name}" for name in ("transformers", "fsdp", "megatron", "paddle")]
    assert bench("run", *flags, "--steps", 6, "--seq-len", 16).stdout.count("verified") == 4


@pytest.mark.full
def test_the_stored_reference_curves_are_transformers():
    import numpy as np

    from bench_specs.testing import references
    from tools.references import train

    for name in references.WORKLOADS:
        steps, samples = train(name)
        for step, stored in zip(steps, references.curve(name), strict=True):
            assert step == pytest.approx(stored, rel=2e-6)
        if (file := references.samples_file(name)) is None:
            continue
        with np.load(file) as stored:
            for key in ("weights", "outputs", "gradient"):
                assert getattr(samples, key) == pytest.approx(stored[key], abs=2e-5, nan_ok=True)
