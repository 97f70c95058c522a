"""The study behind the same-work check's limits: honest differences against planted bugs.

    python benchmarks/tolerances.py [WORKLOAD...] [--seconds N]

Trains what is missing (about 15 CPU-minutes in all), keeps each run in --folder, and prints the
tables of docs/same-work.md. Exits 1 if an honest run is called a mismatch.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

from bench_specs import Result, Step
from corecli.results.store import read_run
from corecli.results.writer import ResultWriter
from corecli.run.plan import make_plan
from corecli.worker.job import JobFile
from corecli.worker.rank import run_rank
from corecli.workload.request import merged
from corecli.workload.resolve import resolve
from corecli.workload.work import work_id

ROOT = Path(__file__).resolve().parent.parent
