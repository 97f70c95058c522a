"""The wheels, installed outside the checkout as a user would have them."""

import shutil
import subprocess

import pytest

from tests.conftest import ROOT
from tests.support.environments import new_environment, pip
from tests.support.processes import need

pytestmark = pytest.mark.slow
PLUGINS = ("megatron", "paddle", "fsdp", "deepspeed", "watch")
SHORT = ("--steps", 5, "--seq-len", 16)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    pip("wheel", "--wheel-dir", folder, ROOT, *(ROOT / "plugins" / name for name in PLUGINS))
    return folder


@pytest.fixture
def installed(bench, wheels):
    """`installed(name, plugins, without)` makes an environment, and switches to its `bench`."""

    def make(name, plugins, without=()):
        python = new_environment(bench.folder / name, without)
        chosen = [next(wheels.glob(f"bench_{each}-*.whl")) for each in ("core", *plugins)]
        pip("--python", python, "install", *chosen)
        bench.program = python.with_name("bench")
        bench.env.pop("PYTHONPATH", None)
        return python

    return make


def assert_watch_finds_the_examples_bug(bench, python):
    script = shutil.copy(ROOT / "examples/train.py", bench.folder)
    audit = bench("watch", "--steps", 4, "--json", "--", python, script, code=3).json["audit"]
    assert audit["checks"]["loss_weights"]["status"] == "failed"


def test_the_main_jobs_run_from_wheels(bench, installed):
    assert_watch_finds_the_examples_bug(bench, installed("all", PLUGINS))
    assert bench("run", "-f", "all", *SHORT).stdout.count("verified") == 4


@pytest.mark.full
def test_each_framework_in_an_environment_of_its_own(bench, installed):
    paddle = installed("paddle", ["paddle"], without=["torch", "megatron"])
    (alone,) = bench("run", "-f", "all", *SHORT, "--json").documents
    assert alone["framework"]["name"] == "paddle"
    said = bench("run", "-f", "megatron", code=2).stderr
    assert "pip install" in said
    assert "plugins/megatron[framework]" in said

    installed("torch", ["fsdp", "paddle"], without=["paddle"])
    both = ("run", "-f", "fsdp", "-f", "paddle", *SHORT)
    assert "paddlepaddle is not installed" in bench(*both, code=2).stderr
    assert bench(*both, "--set", f"paddle.python={paddle}").stdout.count("verified") == 2
    assert "cannot be loaded" in bench(*both, "--set", f"fsdp.python={paddle}", code=2).stderr


@pytest.mark.full
def test_deepspeed_and_watch_install_from_a_git_url(bench):
    """The repository is a copy of the working tree, so that uncommitted changes are tested too."""
    need("git", hint="install git")
    repository = bench.folder / "repository"
    for part in ("corecli", "specs", "plugins/deepspeed", "plugins/watch"):
        shutil.copytree(ROOT / part, repository / part, ignore=shutil.ignore_patterns("*.pyc"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, repository)
    git = ["git", "-C", repository, "-c", "user.name=bench", "-c", "user.email=bench@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    url = f"git+file://localhost{repository}"
    plugins = [
        f"bench-{name} @ {url}#subdirectory=plugins/{name}" for name in ("deepspeed", "watch")
    ]
    python = new_environment(bench.folder / "environment")
    pip("--python", python, "install", f"bench-core @ {url}", *plugins)
    shutil.rmtree(repository)
    bench.program = python.with_name("bench")
    bench.env.pop("PYTHONPATH", None)
    (result,) = bench("run", "-f", "all", *SHORT, "--json").documents
    assert (result["framework"]["name"], result["status"]) == ("deepspeed", "ok")
    assert_watch_finds_the_examples_bug(bench, python)


def test_the_core_alone_plans_compares_reports_and_scaffolds(bench, installed):
    installed("core", [], without=["torch", "paddle", "megatron", "deepspeed"])
    shutil.copytree(ROOT / "tests/results/released/1/results", bench.results)
    plan = bench("layout", "plan", "--model", "llama3-8b", "--pp", 4, "--json").json
    assert sum(plan["layers_per_stage"]) == 32
    (verdict,) = bench("compare", "latest:fsdp", "latest:megatron", "--json").json["candidates"]
    assert verdict["same_work"] == "verified"
    bench("report")
    assert 'class="verdict verified"' in (bench.folder / "report.html").read_text()
    bench("plugins", "new", "mine")
    assert (bench.folder / "bench-mine/bench_mine/trainer.py").is_file()
