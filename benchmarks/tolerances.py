"""The study behind the same-work check's limits: honest differences against planted bugs.

    python benchmarks/tolerances.py [WORKLOAD...] [--seconds N]

Trains what is missing (about 15 CPU-minutes in all), keeps each run in --folder, and prints the
tables of docs/same-work.md. Exits 1 if an honest run is called a mismatch.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
