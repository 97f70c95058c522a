import psutil
import pytest

from tests.support.processes import wait_until


@pytest.fixture
def toy(toy, plugin_path):
    """Also has the plugin `faults`."""
    return toy.use(plugin_path("faults", "tests.support.faults"))


@pytest.fixture
def started(toy):
    """`started(*flags, until=...)` is a `bench run` in progress, and all that it has started."""
    processes = []

    def start(*flags, until):
        processes.append(process := toy.start("run", *flags))
        wait_until(lambda: until() or process.poll() is not None)
        assert process.poll() is None, process.communicate()
        return process, psutil.Process(process.pid).children(recursive=True)

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def steps_written(toy):
    return lambda: sum(file.read_text().count("\n") for file in toy.results.glob("*/steps.jsonl"))
