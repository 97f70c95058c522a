"""A plugin that reports what torch's profiler saw of a run's last step, as counts in the metrics.

An event counts under its name, under `NAME DTYPE` if it is gloo's, and under `NAME in PARENT`.
"""

import re
from collections import Counter

from bench_specs import hookimpl

BENCH_API = 1

_profiles = []


@hookimpl
def bench_skip_step(upcoming):
    if upcoming.step == upcoming.workload.steps:
        from torch.autograd.profiler import profile

        _profiles.append(profile(record_shapes=True).__enter__())


@hookimpl
def bench_trainer_metrics():
    (profile,) = _profiles
    profile.__exit__(None, None, None)
    counts = Counter()
    for event in profile.function_events:
        name = _plain(event.name)
        counts[name] += 1
        if name.startswith("gloo:"):
            counts.update(f"{name} {dtype}" for dtype in set(event.input_dtypes))
        if event.cpu_parent and "prefetch" in event.cpu_parent.name:
            counts[f"{name} in {_plain(event.cpu_parent.name)}"] += 1
    return counts


def _plain(name):
    """Without the module or the graph that it is about."""
    return re.split(r" \(| for |: ", name)[0]
