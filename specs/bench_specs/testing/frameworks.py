"""The checks of a framework."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from bench_specs.framework import FEATURES, MODES
from bench_specs.testing import claims, references
from bench_specs.testing.clipping import clipping_fault
from bench_specs.testing.command import (
    MISMATCH,
    REFUSED,
    Bench,
    Check,
    CheckFailed,
    CheckSkipped,
    Document,
    Outcome,
)
from bench_specs.testing.diagnosis import compare_with_reference

_FAMILIES = ("llama", "gpt2")
# A later choice is tried where the framework refuses the one before.
_MODE_FLAGS = {
    "bf16": ["--precision bf16"],
    "dp": ["--dp 2"],
    "tp": ["--tp 2"],
    "pp": ["--pp 2 --layout 4,2", "--pp 2"],
    "vpp": ["--pp 2 --vpp 2", "--pp 3 --vpp 2"],
    "recompute_full": ["--recompute full"],
    "recompute_selective": ["--recompute selective"],
    "recompute_per_op": ["--recompute per_op"],
    "fp8": ["--precision fp8"],
    "muon": ["--set optimizer.name=muon"],
    "checkpoint": ["--checkpoint-every 4"],
    "eval": ["--eval-every 4 --set eval_batches=1"],
    "sgd": [""],
    "cp": ["--cp 2"],
    "ep": ["--dp 2 --ep 2"],
    "pack": ["--pack"],
    "lora": [""],
    "decay_all": [""],
    "profile": ["--profile"],
    "transformers": ["--set model.implementation=transformers"],
    **{feature: [""] for feature in references.FEATURE_MODELS},
}
# For the other modes GPT-2 comes first, for its tied embedding and its odd vocabulary.
_MODE_WORKLOADS = {
    "sgd": ["sgd"],
    "cp": ["llama"],
    "ep": ["experts"],
    "pack": ["llama padded", "gpt2 padded"],
    "lora": ["lora"],
    "decay_all": ["decay_all"],
    **{feature: [feature] for feature in references.FEATURE_MODELS},
}
_LARGE_ACTIVATIONS = (
    "--seq-len 32 --global-batch 256 --micro-batch 256 --steps 2 --set keep_memory=false "
    # On a CPU, glibc's fragmented heap would hide most of what recomputation frees.
    "--set env.MALLOC_MMAP_THRESHOLD_=65536"
)
_WHOLE_BATCH = "--micro-batch 12"
_MICRO_BATCHES = "--micro-batch 2"


@dataclass(frozen=True)
class FrameworkChecks:
    name: str
    modes: dict[str, Document]
    flags: Sequence[str]

    def all(self) -> Iterator[Check]:
        yield Check("trains", self._trains)
        for family in _FAMILIES:
            yield Check(family, partial(self._matches, [family], [_WHOLE_BATCH]))
        yield Check("accumulation", partial(self._matches, [*_FAMILIES, "sgd"], [_MICRO_BATCHES]))
        for name in ("padded", "skipping"):
            workloads = [f"{family} {name}" for family in _FAMILIES]
            yield Check(name, partial(self._matches, workloads, [_MICRO_BATCHES]))
        for mode in dict.fromkeys((*MODES, *FEATURES, *self.modes)):
            yield Check(mode, partial(self._mode, mode))

    def _start(self, bench: Bench, workload: str, flags: str, *more: str) -> Outcome:
        file = references.write_workload(workload, bench.folder)
        return bench("run", file, "-f", self.name, *shlex.split(flags), *self.flags, *more)

    def _accepted(
        self, bench: Bench, workloads: Sequence[str], choices: Sequence[str], *more: str
    ) -> tuple[str, Outcome]:
        """The first workload and flags that are not refused; else the first refusal."""
        refused = []
        for flags in choices:
            for workload in workloads:
                outcome = self._start(bench, workload, flags, *more)
                if outcome.code != REFUSED:
                    return workload, outcome
                refused.append((workload, outcome))
        return refused[0]

    def _trains(self, bench: Bench) -> str:
        workload, outcome = self._accepted(bench, [*_FAMILIES, "sgd"], [""], "--dry-run")
        if outcome.code:
            raise CheckFailed(f"it takes no reference workload: {outcome.message}")
        return f"it accepts the reference workload {workload}"

    def _matches(self, workloads: Sequence[str], choices: Sequence[str], bench: Bench) -> str:
        workload, outcome = self._accepted(bench, workloads, choices)
        if outcome.code == REFUSED:
            raise CheckSkipped(f"refused: {outcome.message}")
        return self._judge(bench, workload, outcome)

    def _mode(self, mode: str, bench: Bench) -> str:
        support = self.modes.get(mode)
        given: Sequence[str | None] = _MODE_FLAGS.get(mode) or [self.modes[mode].get("flags")]
        if given == [None]:
            raise CheckSkipped("it gives no Support.flags that turn this mode on")
        choices = [f"{_MICRO_BATCHES} {flags}" for flags in given]
        workloads = _MODE_WORKLOADS.get(mode, ["gpt2", "llama", "sgd"])
        if support is None:
            _, outcome = self._accepted(bench, workloads[:1], choices[:1], "--dry-run")
            if outcome.code != REFUSED or "Traceback" in outcome.stderr:
                raise CheckFailed("it does not declare this mode, yet does not refuse it cleanly.")
            raise CheckSkipped("not declared, and refused")
        workload, outcome = self._accepted(bench, workloads, choices)
        if outcome.code == REFUSED:
            self._explain_refusal(outcome.message)
        measured = self._judge(bench, workload, outcome)
        result = outcome.documents[0]
        claims.check_claims(mode, result)
        if mode == "checkpoint":
            resumed = bench("run", "--resume", result["path"], "--from-step", 4)
            measured += f"; resumed after step 4, {self._judge(bench, workload, resumed)}"
        elif mode == "recompute_full":
            plain, recomputed = (
                self._finished(bench, workload, f"{_LARGE_ACTIVATIONS} --recompute {how}")
                for how in ("none", "full")
            )
            measured += f"; {claims.check_recomputation_saves(plain, recomputed)}"
        elif mode not in _MODE_FLAGS:
            plain_flags = _without_options(choices[0], self.name)
            if plain_flags == choices[0]:
                return measured
            outcome = self._start(bench, workload, plain_flags)
            if outcome.code == 0:
                claims.check_mode_shows(result, outcome.documents[0])
        return measured

    def _explain_refusal(self, message: str) -> NoReturn:
        """A declared mode may be refused for the device, or for another mode that it needs."""
        reasons = [each.get(key) for each in self.modes.values() for key in ("no_cpu", "no_gpu")]
        for_device = any(reason.rstrip(".") in message for reason in filter(None, reasons))
        lacking = [name for name in FEATURES if name not in self.modes and f"({name})" in message]
        if for_device or lacking or " devices, but " in message:
            raise CheckSkipped(f"refused: {message}")
        raise CheckFailed(f"it declares this mode, yet refuses it: {message}")

    def _finished(self, bench: Bench, workload: str, flags: str) -> Document:
        return _result(self._start(bench, workload, flags))

    def _judge(self, bench: Bench, workload: str, outcome: Outcome) -> str:
        result = _result(outcome)
        if not result.get("work_id"):
            raise CheckSkipped("its script brings its own weights and data")
        try:
            return compare_with_reference(bench, workload, result)
        except CheckFailed as failure:
            if cause := clipping_fault(bench, result, partial(self._start, bench)):
                raise CheckFailed(f"its gradient clipping is wrong: {cause}.") from failure
            raise


def _result(outcome: Outcome) -> Document:
    if outcome.code not in (0, MISMATCH):
        raise CheckFailed(f"the run exited {outcome.code}: {outcome.message}")
    return outcome.documents[0]


def _without_options(flags: str, framework: str) -> str:
    """The flags, less those that set one of the framework's own options."""
    words = shlex.split(flags.replace("--set=", "--set "))
    own = {
        index
        for index, word in enumerate(words)
        if word.startswith((f"{framework}.", f"plugins.{framework}."))
    }
    return shlex.join(word for index, word in enumerate(words) if not {index, index + 1} & own)
