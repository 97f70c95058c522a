"""Does a rank's memory fall with its share of the model?

Trains a model of 100M parameters on the CPU, on one rank and then split in three ways over two.
The figure is the fullest rank's resident peak, start-up included, less that of a process that only
imports the framework. Exits 1 if a split is above its limit. Takes about a minute a framework.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import FRAMEWORKS, Document, bench, print_table, settings

MODULES = {"megatron": "megatron.core", "paddle": "paddle", "fsdp": "torch"}
SHAPE = {"vocab": 10_000, "hidden": 768, "layers": 12, "heads": 12, "kv_heads": 12, "ffn": 2048}
# The second step is the first to hold gradients, activations and Adam's state at once, and every
# rank accumulates over at least two micro-batches.
WORK = "--steps 2 --warmup-steps 1 --seq-len 64 --global-batch 4 --micro-batch 1 --threads 1"
LIMITS = {"pp": 0.7, "tp": 0.7, "dp": 0.85}
MIB = 2**20


def import_bytes(framework: str) -> int:
    """The peak of a rank that only imported the framework. Like a rank, it is forked afterwards."""
    report = "print(open('/proc/self/status').read())"
    code = f"import os, {MODULES[framework]}; os.wait() if os.fork() else {report}"
    status = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    return int(status.split(b"VmHWM:")[1].split()[0]) * 1024


def train(framework: str, model: str | None, *flags: str) -> Document:
    chosen = ["--model", model] if model else settings(SHAPE, "model.")
    with tempfile.TemporaryDirectory() as folder:
        command = ("run", "-f", framework, "--device", "cpu", *WORK.split(), *chosen, *flags)
        summary: Document = bench(Path(folder), *command)[0]["summary"]
    return summary


def row(framework: str, model: str | None) -> list[str]:
    bare, alone = import_bytes(framework), train(framework, model)
    whole = alone["peak_memory_bytes"] - bare
    cells = [framework, f"{alone['parameters']:,}", *(f"{n / MIB:,.0f} MiB" for n in (bare, whole))]
    for axis, limit in LIMITS.items():
        share = (train(framework, model, f"--{axis}", "2")["peak_memory_bytes"] - bare) / whole
        cells.append(f"{share:.2f}" + " (missed)" * (share > limit))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-f", "--framework", action="append", choices=FRAMEWORKS)
    parser.add_argument("--model", help="a model in place of the built-in Llama shape")
    options = parser.parse_args()
    rows = [row(framework, options.model) for framework in options.framework or FRAMEWORKS]
    splits = [f">`--{axis} 2` (limit {limit})" for axis, limit in LIMITS.items()]
    print_table(["Framework", ">Parameters", ">Bare import", ">One rank, above it", *splits], rows)
    sys.exit(any("missed" in cell for cells in rows for cell in cells))


if __name__ == "__main__":
    main()
