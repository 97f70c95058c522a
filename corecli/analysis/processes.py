"""Steps as the processes ran them. Repeats share one list, and may have taken turns."""

from collections.abc import Sequence

from bench_specs.result import Step


def by_repeat(steps: Sequence[Step]) -> list[list[Step]]:
    """Each repeat's steps, in time order."""
    repeats: dict[int | None, list[Step]] = {}
    for step in steps:
        repeats.setdefault(step.repeat, []).append(step)
    return list(repeats.values())


def measured_seconds(steps: Sequence[Step]) -> list[list[float]]:
    """The measured steps' times, for each repeat that has any."""
    times = [[s.seconds for s in repeat if s.measured and s.seconds] for repeat in by_repeat(steps)]
    return [seconds for seconds in times if seconds]


def wall_spans(steps: Sequence[Step]) -> list[tuple[float, float]]:
    """Start and end of each measured step with the gap before it, in Unix seconds.

    A gap reaches back only to a step of the same process. Empty if a step has no time stamp.
    """
    spans = []
    for repeat in by_repeat(steps):
        previous = None
        for step in repeat:
            if step.measured and step.seconds:
                if step.time is None:
                    return []
                start = step.time - step.seconds
                spans.append((start if previous is None else min(start, previous), step.time))
            previous = None if step.inherited else step.time
    return sorted(spans)
