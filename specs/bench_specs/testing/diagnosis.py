"""Holding a run against its reference curve, and saying what a difference probably means."""

from collections.abc import Sequence

from bench_specs.testing.command import CheckFailed, Document

_LIMITS = {
    "fp32": {"loss": 1e-5, "grad_norm": 2e-5, "param_norm": 1e-6, "eval_loss": 1e-5},
    "bf16": {"loss": 2e-2, "grad_norm": 1e-1, "param_norm": 1e-4},
}
_SCALES = (2, 3, 4, 6, 12)
"""What a gradient is out by when replicas or micro-batches are summed or averaged wrongly."""


def hold_against(result: Document, steps: Sequence[Document], wanted: Sequence[Document]) -> None:
    if len(steps) != len(wanted):
        raise CheckFailed(f"it recorded {len(steps)} steps, not {len(wanted)}.")
    limits, worst = _LIMITS[result["workload"]["precision"]], 0.0
    for step, expected in zip(steps, wanted, strict=True):
        for signal, limit in limits.items():
            if signal in step and signal in expected:
                found, right = float(step[signal]), expected[signal]
                gap = abs(found - right) / (1 if signal.endswith("loss") else right)
                worst = max(worst, gap)
                # In bf16, rounding soon takes over the gradient norm of a sensitive step.
                late = result["workload"]["precision"] == "bf16" and step["step"] > 2
                if not gap <= limit and not (late and signal == "grad_norm"):
                    hint = _hint(signal, step["step"] == 1, found / right, result["workload"])
                    raise CheckFailed(
                        f"{signal} at step {step['step']} is {found:.7g}, and transformers has "
                        f"{right:.7g}. Probably {hint}."
                    )
    if result["workload"]["precision"] == "bf16" and worst < _LIMITS["fp32"]["loss"]:
        raise CheckFailed("it is as exact as fp32. Probably it ignores the precision.")


def _hint(signal: str, first: bool, ratio: float, workload: Document) -> str:
    scale = next((n for n in _SCALES if abs(max(ratio, 1 / (ratio or 1e-9)) / n - 1) < 1e-3), None)
    if signal == "eval_loss":
        return "evaluate() does not return the summed token losses over loss_tokens"
    if not first:
        return (
            "the update is wrong: the step's rate is not applied, gradients are not cleared or "
            "clipped, a beta or eps is dropped, or a resume has lost the optimizer's state"
        )
    if signal == "param_norm":
        return (
            "weight decay is wrong: it belongs on matrices and embeddings, and on no norm or "
            "bias; else the rate or eps is, or param_norm() counts a tied weight twice"
        )
    if scale:
        return (
            f"the {'loss' if signal == 'loss' else 'gradient'} is scaled wrongly, by {scale}: sum "
            "token losses over all micro-batches and replicas, and divide once by loss_tokens"
        )
    if signal == "loss":
        return (
            "the forward pass differs: look at the weights' names and transposes, the causal "
            "mask, RoPE, the activation, the norms' eps, dropout, and labels of -100"
        )
    if abs(ratio) < 1 and workload["optimizer"]["clip"]:
        return "the norm is taken after clipping, or over only a part of the gradients"
    return "the gradient is wrong: it is not divided by loss_tokens, or a weight counts twice"
