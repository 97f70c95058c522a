import time

import psutil
import pytest


@pytest.fixture
def started(toy):
    """`started(*flags, until=...)` is a `bench run` in progress, and its ranks."""
    processes = []

    def start(*flags, until):
        processes.append(process := toy.start("run", *flags))
        deadline = time.monotonic() + 120
        while not until():
            assert process.poll() is None, process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return process, psutil.Process(process.pid).children(recursive=True)

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def steps_written(toy):
    return lambda: sum(file.read_text().count("\n") for file in toy.results.glob("*/steps.jsonl"))
