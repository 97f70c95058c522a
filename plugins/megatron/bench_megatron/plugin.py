"""The hook implementations. Imports no framework."""

BENCH_API = 1
