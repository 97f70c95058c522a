"""What `bench tune --json` prints."""

from collections.abc import Sequence
from typing import Any

from corecli.estimate.budget import Budget
from corecli.estimate.document import document
from corecli.estimate.step import Estimate
from corecli.tune.measure import Measured
from corecli.tune.search import Candidate, Outcome

Document = dict[str, Any]


def estimated_documents(
    candidates: Sequence[Candidate], exhaustive: bool, budget: Budget | None
) -> list[Document]:
    """Each runner-up's `explanation` is against the first."""
    documents: list[Document] = []
    for candidate in candidates:
        made = document(candidate.estimate, budget)
        made |= {"settings": candidate.settings, "exhaustive": exhaustive}
        if note := _rounding_note(candidate):
            made.setdefault("warnings", []).append(note)
        if candidate.refusal and not documents:
            text = f"Only another trainer could run the winner: in bench, {candidate.refusal}"
            made.setdefault("warnings", []).append(text)
        if documents:
            made["explanation"] = _explanation(candidates[0].estimate, candidate.estimate)
        documents.append(made)
    return documents


def size_documents(outcomes: Sequence[Outcome], budget: Budget | None) -> list[Document]:
    """The winner of each. A device's speed is set against that in the smallest cluster."""
    documents = [
        estimated_documents(each.best[:1], each.exhaustive, budget)[0] for each in outcomes
    ]
    speed = "tokens_per_second_per_device"
    smallest = min(documents, key=lambda made: made["devices"])
    return [made | {"scaling_efficiency": made[speed] / smallest[speed]} for made in documents]


def measured_documents(
    ranked: Sequence[Measured], exhaustive: bool, budget: Budget | None
) -> list[Document]:
    documents = estimated_documents([each.candidate for each in ranked], exhaustive, budget)
    for made, each in zip(documents, ranked, strict=True):
        standing = each.standing
        result = standing.run.result
        summary = result.summary
        made |= {"run_id": result.run_id, "status": result.status}
        if result.status == "ok":
            made["same_work"] = standing.verdict or "unverified"
        made["reason"] = standing.reason or standing.unranked_because
        made["paired"] = bool(result.pairing and result.pairing.by == "step")
        if standing.place:
            made["measured"] = {
                "step_seconds": summary.step_seconds and summary.step_seconds.mean,
                "tokens_per_second_per_device": summary.tokens_per_second_per_device,
                "peak_memory_bytes": summary.peak_memory_bytes,
            }
    return documents


def _rounding_note(candidate: Candidate) -> str | None:
    space = candidate.space
    if not space.last_resort:
        return None
    keys = " and ".join(f"{space.framework}.{name}={value}" for name, value in space.last_resort)
    return (
        f"On {space.devices:,} devices nothing fits without {keys}, so tune took that, though "
        "the gradients are then rounded more."
    )


def _explanation(winner: Estimate, other: Estimate) -> list[Document]:
    """The seconds of each cause on both sides, the largest difference first."""
    ours = winner.causes
    theirs = other.causes
    differences = {name: theirs.get(name, 0.0) - ours.get(name, 0.0) for name in ours | theirs}
    return [
        {
            "part": name,
            "baseline_seconds": ours.get(name, 0.0),
            "candidate_seconds": theirs.get(name, 0.0),
        }
        for name in sorted(differences, key=lambda name: -abs(differences[name]))
    ]
