"""Does a rank's memory fall with its share of the model?

Trains a model of 100M parameters on the CPU, on one rank and then split in three ways over two.
The figure is the fullest rank's resident peak, start-up included, less that of a process that only
imports the framework. Exits 1 if a split is above its limit. Takes about a minute a framework.

    python benchmarks/memory.py [-f FRAMEWORK]... [--model NAME]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

BENCH = Path(sys.executable).with_name("bench")
MODULES = {"megatron": "megatron.core", "paddle": "paddle", "fsdp": "torch"}
SHAPE = {"vocab": 10_000, "hidden": 768, "layers": 12, "heads": 12, "kv_heads": 12, "ffn": 2048}
# The second step is the first to hold gradients, activations and Adam's state at once, and every
# rank accumulates over at least two micro-batches.
WORK = "--steps 2 --warmup-steps 1 --seq-len 64 --global-batch 4 --micro-batch 1"
LIMITS = {"pp": 0.7, "tp": 0.7, "dp": 0.85}
MIB = 2**20


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def import_bytes(framework: str) -> int:
    """The peak that `bench` reports on Linux, for a process that only imports the framework."""
    code = f"import {MODULES[framework]}; print(open('/proc/self/status').read())"
    return int(output_of(sys.executable, "-c", code).split("VmHWM:")[1].split()[0]) * 1024


def train(framework: str, model: str | None, *flags: str) -> dict[str, int]:
    shape = [f"--set=model.{key}={value}" for key, value in SHAPE.items()]
    with tempfile.TemporaryDirectory() as results:
        printed = output_of(
            *(BENCH, "run", "-f", framework, "--device", "cpu", "--threads", "1", *WORK.split()),
            *(["--model", model] if model else ["--model", "llama-tiny", *shape]),
            *(*flags, "--results", results, "--json"),
        )
    summary: dict[str, int] = json.loads(printed)["summary"]
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-f", "--framework", action="append", choices=MODULES)
    parser.add_argument("--model", help="a model in place of the built-in Llama shape")
    arguments = parser.parse_args()

    splits = " | ".join(f"`--{axis} 2` (limit {limit})" for axis, limit in LIMITS.items())
    print(f"| Framework | Parameters | Bare import | One rank, above it | {splits} |")
    print("|---|" + "--:|" * (3 + len(LIMITS)))
    missed = False
    for framework in arguments.framework or MODULES:
        bare, alone = import_bytes(framework), train(framework, arguments.model)
        whole = alone["peak_memory_bytes"] - bare
        cells = [framework, f"{alone['parameters']:,}"]
        cells += [f"{size / MIB:,.0f} MiB" for size in (bare, whole)]
        for axis, limit in LIMITS.items():
            share = train(framework, arguments.model, f"--{axis}", "2")["peak_memory_bytes"] - bare
            over = share / whole > limit
            cells.append(f"{share / MIB:,.0f} MiB, {share / whole:.2f}{' (missed)' * over}")
            missed |= over
        print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
