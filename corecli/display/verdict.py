"""The same-work verdict, the update check and the speed ratio, in words."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from bench_specs.intervals import format_intervals, merge_intervals
from corecli.same_work.tolerances import SIGNALS

if TYPE_CHECKING:  # These import NumPy, which `bench list` would wait for.
    from collections.abc import Iterator, Sequence

    from bench_specs import Correction
    from bench_specs.fp8_check import Fp8Check
    from bench_specs.update_check import UpdateCheck
    from corecli.analysis.compare import Comparison
    from corecli.analysis.standings import Standing
    from corecli.same_work.tensors import TensorDifference
    from corecli.same_work.verdict import SameWork

CURVES_ONLY = "verified (curves only)"
TENSOR_HEADERS = ("stage", "tensor", ">baseline", ">candidate", ">difference", ">limit", "")
_SAMPLED = {"weights": "weights", "forward": "layer outputs", "gradient": "gradients"}


def verdict_words(found: SameWork) -> str:
    """The verdict as it is printed wherever there is no room for its evidence."""
    if found.same_work != "verified":
        return found.same_work
    return (CURVES_ONLY if _curves_only(found) else "verified") + with_corrections(
        found.corrections
    )


def standing_words(entry: Standing) -> str:
    """The same for a run in a ranking, which is as well verified as its best comparison."""
    if entry.verdict != "verified":
        return entry.verdict
    words = CURVES_ONLY if all(map(_curves_only, entry.verified_by)) else "verified"
    return words + with_corrections(entry.run.result.framework.corrections)


def with_corrections(corrections: Sequence[Correction] | None) -> str:
    """`, with 1 correction to Megatron`, or nothing."""
    counts = Counter(each.framework or "its framework" for each in corrections or ())
    parts = [f"{count} correction{'s' * (count > 1)} to {name}" for name, count in counts.items()]
    return f", with {' and '.join(parts)}" if parts else ""


def _curves_only(found: SameWork) -> bool:
    return set(found.signals or ()) <= set(SIGNALS)


def explain(found: SameWork) -> str:
    """The verdict in one line."""
    text = f"{found.same_work}: {found.reason}"
    if found.same_work == "verified":
        text = f"{verdict_words(found)}: {'; '.join(_evidence(found))}"
    if found.same_work != "mismatch" and found.max_loss_difference is not None:
        text += f"; losses at most {found.max_loss_difference:.1e} apart"
        if found.drift is not None:
            text += f" on the checked steps, and at most {found.drift:.1e} apart on the later ones"
    if found.tolerance and found.tolerance.source == "user":
        text += f" (--tolerance {found.tolerance.loss:g})"
    return text


def limits_of_verdict(found: SameWork) -> str:
    """What a verdict that found no fault does not rest on. Empty if it rests on everything."""
    if found.same_work == "mismatch":
        return ""
    parts = []
    if found.unchecked:
        stages = _SAMPLED | {"update": "optimizer updates"}
        if unsampled := [stages[name] for name in found.unchecked if name in stages]:
            parts.append(
                f"{', '.join(unsampled)} not checked in full, as the runs did not both record them"
            )
        if settings := [name for name in found.unchecked if name not in stages]:
            parts.append(_unchecked_settings(settings))
    if found.same_work == "verified" and found.micro_batches == 1:
        parts.append("accumulation was not exercised, as a replica had one micro-batch a step")
    if found.routing_flip_step is not None:
        parts.append(
            f"from step {found.routing_flip_step} on the runs route some tokens to different "
            "experts, so wider limits apply"
        )
    if found.cannot_see:
        parts.append(found.cannot_see)
    return "; ".join(parts)


def describe_correction(correction: Correction) -> str:
    text = f"{correction.name}: {correction.reason}"
    if correction.upstream:
        text += f" ({correction.upstream})"
    return f"{text}. In your own job, {correction.remedy}." if correction.remedy else text


def describe_update_check(check: UpdateCheck) -> str:
    if check.status == "failed":
        return f"failed at step {check.step}: {check.reason}"
    steps = format_intervals(merge_intervals((step, step) for step in check.steps))
    unchecked = f"; {_unchecked_settings(check.unchecked)}" if check.unchecked else ""
    return f"passed on step{'s' * (len(check.steps) > 1)} {steps}{unchecked}"


def describe_fp8_check(check: Fp8Check) -> str:
    if check.status == "unchecked":
        return f"not made: {check.reason}"
    if check.status == "failed":
        return f"failed at step {check.step}: {check.reason}"
    passes = "forward and backward" if check.backward else "forward only, for want of a warm-up"
    return f"passed on {check.products} projections, {passes}"


def tensor_cells(row: TensorDifference) -> list[str]:
    """Under TENSOR_HEADERS."""
    return [
        row.stage,
        row.tensor or f"layer {row.layer}",
        f"{row.baseline:.4g}",
        f"{row.candidate:.4g}",
        f"{row.difference:.1e}",
        f"{row.limit:.1e}",
        "differs" if row.differs else "",
    ]


def format_ratio(found: Comparison) -> str:
    """`1.07 (1.03–1.11)`, with a third digit where two would hide a side of 1, or the width."""
    if found.speed_ratio is None:
        return ""
    bounds = found.speed_ratio_interval
    rounded = {round(bound, 2) for bound in bounds or ()}
    digits = 3 if 1 in rounded or len(rounded) == 1 else 2
    text = f"{found.speed_ratio:.{digits}f}"
    return f"{text} ({bounds[0]:.{digits}f}–{bounds[1]:.{digits}f})" if bounds else text


def _evidence(found: SameWork) -> Iterator[str]:
    signals = found.signals or []
    curves = [signal for signal in signals if signal in SIGNALS]
    verb = "agrees" if len(curves) == 1 else "agree"
    yield f"{', '.join(curves)} {verb} on {found.checked_steps} steps"
    if sampled := [words for stage, words in _SAMPLED.items() if stage in signals]:
        yield f"the first step's {', '.join(sampled)} agree"
    if "update" in signals:
        yield "both update checks passed"
    if "fp8_products" in signals:
        yield "the fp8 products follow their recipe"


def _unchecked_settings(settings: Sequence[str]) -> str:
    return f"{', '.join(settings)} not checked, as these steps would not show a wrong value"
