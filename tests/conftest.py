"""Fixtures for driving the real `bench` command."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from tests.ci_cases import refuse_stale_exceptions, unmark_exceptions
from tests.device import DEVICE, VISIBILITY
from tests.warm.stand_in import HOME_VARIABLE, forked

ROOT = Path(__file__).parent.parent
BENCH = Path(sys.executable).with_name("bench")
STARTING_VARIABLES = {}
"""The environment before any test has run. A framework adds to `os.environ` as it is imported."""

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def _refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


def json_lines(text):
    return [json.loads(line, parse_constant=_refuse_constant) for line in text.splitlines()]


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str

    @property
    def documents(self):
        return json_lines(self.stdout)

    @property
    def json(self):
        (document,) = self.documents
        return document


class Bench:
    """Runs `bench` in a folder of its own. Results go to `self.results`.

    A command is forked from a process that has made its imports already, and so are its probes
    and its ranks. It starts afresh, as a user's does, if it is given `env`, if it is begun with
    `start`, or if its test is marked `fresh_processes`.
    """

    def __init__(self, folder, cache):
        self.folder = folder
        self.program = BENCH
        self.forks = HOME_VARIABLE in os.environ
        self.results = folder / "bench-results"
        self.env = STARTING_VARIABLES | VISIBILITY | {"HF_HUB_OFFLINE": "1", "NO_COLOR": "1"}
        self.env |= {"BENCH_CACHE": str(cache), "BENCH_RESULTS": str(self.results)}
        # Tests share the cores, where threads that spin while they wait cost fifty times the work.
        self.env["OMP_WAIT_POLICY"] = "PASSIVE"
        # With no configuration, Slurm's clients would look for a real cluster.
        self.env["SLURM_CONF"] = os.devnull
        # Else every process would compile bench's source anew.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def __call__(self, *arguments, code=0, env=None, timeout=600):
        """Run to the end, and check the exit code unless `code` is None."""
        command = [self.program, *map(str, arguments)]
        if self.forks and self.program == BENCH and not env:
            command = forked(command, "bench")
        process = self._open(command, env)
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
        assert code is None or process.returncode == code, stderr + stdout
        assert "Traceback" not in stderr, stderr
        return Outcome(process.returncode, stdout, stderr)

    def start(self, *arguments, env=None):
        return self._open([self.program, *map(str, arguments)], env)

    def _open(self, command, env):
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, **options):
        """The one result of `bench run ... --json`."""
        return self("run", *arguments, "--json", **options).json

    @staticmethod
    def steps(result):
        return json_lines((Path(result["path"]) / "steps.jsonl").read_text())

    def use(self, *folders):
        """Make the plugins of these `plugin_path` folders visible."""
        paths = [*map(str, folders), *filter(None, [self.env.get("PYTHONPATH")])]
        self.env["PYTHONPATH"] = os.pathsep.join(paths)
        return self


@pytest.fixture(scope="session")
def bench_cache(tmp_path_factory):
    """One cache for all test processes, so that each framework is probed once."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "cache"


@pytest.fixture(scope="session")
def bench_in(bench_cache):
    """`bench_in(folder)` is a `bench` for fixtures that outlive a test."""
    return lambda folder: Bench(folder, bench_cache)


@pytest.fixture
def bench(bench_in, tmp_path, request):
    bench = bench_in(tmp_path)
    if request.node.get_closest_marker("fresh_processes"):
        bench.forks = False
    return bench


@pytest.fixture(scope="session")
def plugin_path(tmp_path_factory):
    """`plugin_path(name, module)` is a folder that registers a plugin once it is on PYTHONPATH.

    The module is found in that folder, or by its dotted name from the repository's root.
    """
    folders = {}

    def register(name, module):
        if (name, module) not in folders:
            folder = folders[name, module] = tmp_path_factory.mktemp(f"plugin-{name}")
            (folder / "tests").symlink_to(ROOT / "tests")
            info = folder / f"bench_{name}-1.0.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(
                f"Metadata-Version: 2.1\nName: bench-{name}\nVersion: 1.0\n"
            )
            (info / "entry_points.txt").write_text(f"[bench]\n{name} = {module}\n")
        return folders[name, module]

    return register


@pytest.fixture
def toy(bench, plugin_path):
    """A `bench` that also has the NumPy frameworks `bigram`, `twin` and `triplet`."""
    return bench.use(plugin_path("bigram", "tests.support.bigram"))


@pytest.fixture(scope="session")
def samples():
    folder = ROOT.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the public samples are not beside the repository")
    return folder


@pytest.fixture(scope="session")
def hub_model():
    """`hub_model(id)` is that model's cached folder; the test skips without it."""

    def find(name):
        from huggingface_hub import try_to_load_from_cache

        weights = try_to_load_from_cache(name, "model.safetensors")
        if not isinstance(weights, str):
            pytest.skip(f"{name} has not been downloaded; `make test` tries to")
        return Path(weights).parent

    return find


def pytest_addoption(parser):
    parser.addoption(
        "--fresh-processes", action="store_true", help="Fork no command from a warm process."
    )


def pytest_configure(config):
    """Makes the warm servers' folder, which pytest-xdist's workers inherit."""
    can_fork = sys.platform == "linux" and DEVICE == "cpu"
    if can_fork and not config.getoption("fresh_processes") and not hasattr(config, "workerinput"):
        home = tempfile.TemporaryDirectory(prefix="warm-", ignore_cleanup_errors=True)
        config.add_cleanup(home.cleanup)
        Path(home.name, "owner").write_text(str(os.getpid()))
        os.environ[HOME_VARIABLE] = home.name
    STARTING_VARIABLES.update(os.environ)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    has_every_case = not config.getoption("lf", False) and "::" not in " ".join(config.args)
    if has_every_case:
        refuse_stale_exceptions(items)
    unmark_exceptions(items)
    for item in items:
        if "plugin_path" in item.fixturenames:
            item.add_marker(pytest.mark.ranks)
        if item.path.parent.name == "launch":
            item.add_marker(pytest.mark.fresh_processes)
