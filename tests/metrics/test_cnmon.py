import pytest

from bench_specs import UnsupportedError
from corecli.metrics.cnmon import CnmonCollector, read_table
from tests.support.meters import cnmon_table

MIB = 2**20
TABLE = cnmon_table(
    (0, "MLU370-X4", "100%", "140 W", "3000 MiB"),
    (1, "MLU370-X4", "50%", "7.25 W", "9000 MiB"),
    (2, "MLU370-X4", "N/A", "N/A", "10 MiB"),
    (3, "MLU370-X8", "20%", "200 W", "20 MiB"),
)


@pytest.mark.parametrize(
    ("ranks", "visible", "memory", "utilization", "power"),
    [
        (1, None, 3000, 100, 140),
        (2, None, 9000, 75, 147.25),
        (1, "1,0", 9000, 50, 7.25),
        (2, "2, 0", 3000, None, None),
        (1, "3", 20, 20, None),
    ],
)
def test_figures(ranks, visible, memory, utilization, power):
    expected = {"utilization_percent": utilization, "power_watts": power}
    expected = {name: value for name, value in expected.items() if value}
    assert read_table(TABLE, ranks, visible) == expected | {"memory_used_bytes": memory * MIB}


@pytest.mark.parametrize(
    ("text", "ranks", "visible", "message"),
    [
        ("no device found\n", 1, None, "no table"),
        (TABLE, 5, None, "4 of the run's 5"),
        (TABLE, 2, "1,1", "1 of the run's 2"),
        (TABLE, 1, "7", "0 of the run's 1"),
        (cnmon_table((4, "MLU370-X4", "1%", "1 W", "1 MiB")), 1, "0", "ambiguous"),
    ],
    ids=range(5),
)
def test_refusals(text, ranks, visible, message):
    with pytest.raises(UnsupportedError, match=message):
        read_table(text, ranks, visible)


def test_a_missing_or_failing_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnsupportedError, match="not on the PATH"):
        CnmonCollector(1).sample()
    (tmp_path / "cnmon").write_text("#!/bin/sh\necho no driver >&2\nexit 4\n")
    (tmp_path / "cnmon").chmod(0o755)
    with pytest.raises(UnsupportedError, match="code 4: no driver"):
        CnmonCollector(1).sample()
