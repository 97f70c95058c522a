"""Layouts and skipped steps as flags of Megatron-LM's training scripts."""

import shlex

from packaging.version import Version

from bench_specs import Intervals, PipelineLayout, UnsupportedError

_COUNTS_FROM_ONE = (0, 17)
"""The first release whose --iterations-to-skip counts from 1."""
_LONGEST_LIST = 10


def layout_flags(layout: PipelineLayout, pp: int) -> str:
    """Megatron reads the number of virtual stages off the layout, so that needs no flag."""
    _check_layout(layout, pp)
    return (
        f"--pipeline-model-parallel-size {pp} "
        f"--pipeline-model-parallel-layout {shlex.quote(str(layout))}"
    )


def _check_layout(layout: PipelineLayout, pp: int) -> None:
    stages = len(layout.stages)
    if stages % pp:
        raise UnsupportedError(f"layout {layout} has {stages} stages, not a multiple of pp {pp}.")
    if pp == 1 and stages > 1:
        raise UnsupportedError("Megatron interleaves only across ranks; raise pp or set vpp to 1.")
    mtp = [stage.index for stage in layout.stages if stage.mtp_layers]
    if not layout.norm_is_default:
        held = next(stage.index for stage in layout.stages if stage.norm)
        raise UnsupportedError(
            f"layout {layout} puts the final norm on stage {held}, but Megatron keeps it with "
            f"{'the last layer' if mtp else 'the head'}; leave N out."
        )
    if len(mtp) > 1:
        raise UnsupportedError(
            f"layout {layout} spreads the MTP layers over stages {mtp[0]} to {mtp[-1]}, "
            "but Megatron needs them all on one stage."
        )
    if mtp and mtp[0] < stages - pp:
        raise UnsupportedError(
            f"layout {layout} puts the MTP layers on stage {mtp[0]}, but Megatron needs them on "
            f"a rank's last virtual stage: stage {stages - pp} or later."
        )


def first_iteration(version: str) -> int:
    """What that release's --iterations-to-skip calls the first step."""
    return int(Version(version).release >= _COUNTS_FROM_ONE)


def skip_flag(intervals: Intervals, version: str | None) -> str:
    """The flag, with a shell comment that says how it counts."""
    base = first_iteration(version) if version else 1
    steps = " ".join(_steps(first - 1 + base, last - 1 + base) for first, last in intervals)
    release = f"megatron-core {version}" if version else "core 0.17 and later; before, take 1 off"
    return f"--iterations-to-skip {steps}  # counted from {base}, as in {release}"


def deepspeed_skip_flag(intervals: Intervals) -> str:
    ranges = " ".join(f"{first}-{last}" for first, last in intervals)
    upstream = skip_flag(intervals, None).partition("  #")[0]
    return f"--skip-train-iteration-range {ranges}  # BigScience's fork; Megatron-LM: {upstream}"


def _steps(first: int, last: int) -> str:
    # The flag takes no ranges, so the shell spells out the long ones.
    if last - first >= _LONGEST_LIST:
        return f"$(seq {first} {last})"
    return " ".join(map(str, range(first, last + 1)))
