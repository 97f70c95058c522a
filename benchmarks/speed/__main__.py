"""Every framework against a bare transformers loop, paired; then what the harness costs.

    python -m benchmarks.speed [reference] [compiled] [dp2] [two-threads] [gpt2] [classes]
                               [harness]

Needs two quiet cores, a C++ compiler and the `dev` extra. About 25 minutes.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import (
    FRAMEWORKS,
    Document,
    bench,
    chosen_parts,
    machine,
    print_table,
    register_plugin,
)
from benchmarks.speed.paired import HEADERS, LOOP, in_turns
from benchmarks.speed.workloads import WORKLOADS
from corecli.analysis.compare import compare
from corecli.display.verdict import format_ratio

DEFAULTS = {"transformers loop": LOOP} | {
    name: {"framework": name} for name in (*FRAMEWORKS, "deepspeed")
}
COMPILED: dict[str, Document] = {
    "transformers loop": LOOP,
    "transformers loop, compiled": LOOP | {"loop.compile": True},
    "fsdp, compiled": {"framework": "fsdp", "fsdp.compile": True},
}
# Each replica has the two micro-batches that one rank has alone.
_DP2 = {"dp": 2, "global_batch": 2 * WORKLOADS["reference"]["global_batch"]}
_GATHERED_ONCE = {"fsdp.gradient_sync": "last"} | dict.fromkeys(
    ("fsdp.reshard_after_forward", "fsdp.reshard_after_backward"), False
)
SCALING = DEFAULTS | {f"{name}, dp 2": keys | _DP2 for name, keys in DEFAULTS.items()}
SCALING["fsdp, dp 2, gathered once a step"] = {"framework": "fsdp"} | _DP2 | _GATHERED_ONCE
SAME_CLASS = {
    "transformers loop": LOOP,
    "fsdp, transformers' class": {"framework": "fsdp", "model.implementation": "transformers"},
}
PARTS = {
    "reference": ("reference", DEFAULTS),
    "compiled": ("reference", COMPILED),
    "dp2": ("reference", SCALING),
    "two-threads": ("two-threads", DEFAULTS),
    "gpt2": ("gpt2", DEFAULTS),
    "classes": ("reference", SAME_CLASS),
}


def workload_file(folder: Path, name: str) -> Path:
    file = folder / f"{name}.json"
    file.write_text(json.dumps(WORKLOADS[name]))
    return file


def side_by_side(folder: Path, part: str, repeat: int, only: list[str] | None) -> None:
    workload, arms = PARTS[part]
    wanted = {
        name: keys
        for name, keys in arms.items()
        if not only or keys["framework"] in (LOOP["framework"], *only)
    }
    measured = in_turns(folder, WORKLOADS[workload] | {"repeat": repeat}, wanted)

    def kept(name: str) -> str:
        """The share of the same framework's speed per device on one rank."""
        found = compare(measured[name.partition(", dp 2")[0]].run, measured[name].run)
        return format_ratio(found)

    rows = [[name, *arm.cells()] for name, arm in measured.items()]
    if part == "dp2":
        scaled = [[*row[:2], kept(row[0])] for row in rows if "dp 2" in row[0]]
        print_table((part, ">Step ms", ">Of its one-rank speed per device"), scaled)
        rows = [row for row in rows if "dp 2" not in row[0]]
    print_table((part, *HEADERS), rows)


def harness(folder: Path) -> None:
    register_plugin(folder, "bare", "benchmarks.speed.bare")

    def rows() -> Iterator[list[str]]:
        for name, steps in (("reference", 33), ("tiny", 300)):
            for framework in FRAMEWORKS:
                flags = ("-f", f"{framework}-in-turns", "--steps", steps)
                (result,) = bench(folder, "run", workload_file(folder, name), *flags)
                assert "host.resident_bytes" in result["metrics"]
                found = result["ranks"][0]["metrics"]
                ms = {key: f"{value * 1e3:,.2f}" for key, value in found.items()}
                share = f"{(found['between'] + found['beside']) / found['bare']:.1%}"
                inside = f"{ms['inside']} ± {ms['error']}"
                yield [name, framework, ms["bare"], inside, ms["between"], ms["beside"], share]

    times = (">Bare step", ">Added in the timing", ">Between steps", ">CPU time beside the rank")
    print_table(("Workload", "Framework", *times, ">The last two"), rows())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--only", action="append", help="a framework to measure; repeatable")
    options = chosen_parts(parser, [*PARTS, "harness"])
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            if part == "harness":
                harness(Path(folder))
            else:
                side_by_side(Path(folder), part, options.repeat, options.only)
    print(machine())


if __name__ == "__main__":
    main()
