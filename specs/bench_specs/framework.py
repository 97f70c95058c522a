"""A training framework, as its plugin declares it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from bench_specs.base import Record
from bench_specs.coded_warning import CodedWarning
from bench_specs.corrections import KnownFault
from bench_specs.device import Runtime
from bench_specs.execution import Execution
from bench_specs.job import Job, OptionsT, Rank, TrainerContext
from bench_specs.parallelism import Partitioning
from bench_specs.script import Feed, Script
from bench_specs.trainer import Trainer
from bench_specs.workload import Workload

MODES = {
    "bf16": "bf16",
    "sgd": "SGD",
    "dp": "data parallel",
    "tp": "tensor parallel",
    "pp": "pipeline",
    "vpp": "interleaved pipeline",
    "recompute_full": "full recomputation",
    "recompute_selective": "selective recomputation",
    "checkpoint": "checkpoints",
    "eval": "evaluation",
}
"""Modes that the workload's own keys ask for. One that a framework leaves out is refused.

These ten never change, since plugins write `dict.fromkeys(MODES, ...)`. New ones are FEATURES.
"""

FEATURES = {
    "qk_norm": "query and key norms",
    "sliding_window": "sliding-window attention",
    "yarn": "YaRN",
    "experts": "mixtures of experts",
    "shared_experts": "shared experts",
    "dense_layers": "dense layers before those with experts",
    "sigmoid_routing": "sigmoid routing",
    "latent_attention": "latent attention",
    "cp": "context parallel",
    "ep": "expert parallel",
    "profile": "profiling",
    "lora": "LoRA",
    "pack": "packed samples",
    "transformers": "transformers' own model classes",
    "fp8": "fp8",
    "muon": "Muon",
    "recompute_per_op": "per-operator recomputation",
    "decay_all": "weight decay on norms and biases",
}
"""Modes that a framework opts in to one by one, so that an old plugin never trains the wrong model.

This list grows: name each feature in `modes`, and never write `dict.fromkeys(FEATURES, ...)`.
"""


@dataclass(frozen=True)
class Support:
    """Where a mode runs: everywhere, but for the reasons given."""

    no_cpu: str | None = None
    """Why it cannot run on a CPU."""
    no_gpu: str | None = None
    """Why it cannot run on an accelerator."""
    flags: str | None = None
    """For a mode of the framework's own: flags that turn it on, for `bench plugins check`."""


@dataclass(frozen=True)
class Package:
    """Something that a framework needs installed. It is looked for without being imported."""

    module: str
    """The top-level module."""
    distributions: tuple[str, ...]
    """The names that it may be installed under."""
    minimum: str
    """The oldest version that will do."""
    tested: tuple[str, ...] = ()
    """For the framework itself: the series that its plugin is tested with, such as `0.16`. Any
    other gets a warning. These and `minimum` are then held against the version that `probe` names.
    """


class FrameworkInfo(Record):
    """Which build of a framework is installed."""

    version: str | None = None
    commit: str | None = None


class Framework(ABC, Generic[OptionsT]):
    """Made in every process, so import the framework only from `preload` onwards."""

    name: str
    """What `--framework` takes."""
    title: str | None = None
    """Its name in a sentence, if that is written otherwise."""
    options: type[OptionsT]
    requires: tuple[Package, ...] = ()
    """The framework itself first."""
    extra: str | None = None
    """The extra of the plugin's distribution that installs `requires`."""
    modes: Mapping[str, Support] = {}
    """The MODES and FEATURES that it has, and any of its own that `uses` names."""
    faults: Sequence[KnownFault[OptionsT]] = ()
    """Every fault of the framework that the trainer works round. A result lists those it met."""

    def is_script(self, options: OptionsT) -> bool:
        """Whether these options ask for `script`. Then no probe, runtime or trainer is used."""
        return False

    def uses(self, job: Job[OptionsT]) -> set[str]:
        """The framework's own modes that the job's options ask for. In the `bench` process."""
        return set()

    def partitioning(self, workload: Workload, options: OptionsT) -> Partitioning:
        """What these options shard. Only the default `execution` reads it.

        The default follows options named `sequence_parallel` and `schedule`, where they are set.
        """
        return Partitioning(
            **options.model_dump(
                include={"sequence_parallel", "schedule"}, exclude_unset=True, exclude_none=True
            )
        )

    def tuning_choices(
        self, workload: Workload, devices_per_node: int
    ) -> Sequence[Mapping[str, Any]]:
        """The sets of options that `bench tune` tries with these parallel sizes.

        Name only options that the estimate can tell apart, such as what is sharded. The earlier
        set wins a tie, and `check` may refuse some. In the `bench` process.
        """
        return [{}]

    def script_tuning_choices(
        self, workload: Workload, devices_per_node: int
    ) -> Sequence[Mapping[str, Any]]:
        """Further sets, of options that the framework's own script has and bench's trainer lacks.

        `bench tune` joins each with each of `tuning_choices`, unless bench is to train the winner.
        """
        return [{}]

    def last_resort(self, workload: Workload) -> Mapping[str, Any]:
        """Options that save memory by rounding more. Tuning takes them if nothing else fits."""
        return {}

    def execution(self, job: Job[OptionsT]) -> Execution:
        """How the job is held and run, for estimates of memory and time. In the `bench` process.

        It is asked about devices that this machine lacks, and thousands of times by `bench tune`.
        The default follows `partitioning`.
        """
        stated = self.partitioning(job.workload, job.options)
        return Execution(
            sharding_stage=int(stated.shards_optimizer),
            sequence_parallel=stated.sequence_parallel,
            schedule=stated.schedule,
        )

    def check(self, job: Job[OptionsT]) -> None:
        """Raise UnsupportedError for whatever else cannot be honoured. In the `bench` process."""
        return

    def warnings(self, job: Job[OptionsT]) -> Iterable[CodedWarning]:
        """What the user should know of a job that passed `check`. In the `bench` process."""
        return ()

    def environment(self, job: Job[OptionsT], rank: Rank) -> Mapping[str, str]:
        """Variables to set in a worker before the framework is imported."""
        return {}

    def script(self, job: Job[OptionsT], folder: Path) -> Script:
        """The command to run in place of a trainer, with its input files in `folder`.

        Called in the `bench` process, to check it, and in each worker. Write no file here.
        """
        raise NotImplementedError

    def write_inputs(self, feed: Feed[OptionsT]) -> None:
        """Write the files that the script reads. In each worker, before it starts."""
        return

    def preload(self, job: Job[OptionsT]) -> None:
        """Import what the trainer needs, and start no thread.

        For a run on the CPU, a machine's ranks are forked after this call, and so import once.
        """
        return

    @abstractmethod
    def probe(self) -> FrameworkInfo:
        """Import the framework and name its build. In the probe process, whose answer is cached."""

    @abstractmethod
    def runtime(self, kind: str) -> Runtime:
        """The tensor library's handle on devices of this kind. In the probe and each worker."""

    @abstractmethod
    def trainer(self, context: TrainerContext[OptionsT]) -> Trainer[Any]:
        """Join the other ranks, and build this one's model and optimizer. In each worker."""


class ScriptFramework(Framework[OptionsT]):
    """A framework that only ever runs as a script."""

    def is_script(self, options: OptionsT) -> bool:
        return True

    def probe(self) -> FrameworkInfo:
        return FrameworkInfo()

    def runtime(self, kind: str) -> Runtime:
        raise NotImplementedError

    def trainer(self, context: TrainerContext[OptionsT]) -> Trainer[Any]:
        raise NotImplementedError

    @abstractmethod
    def script(self, job: Job[OptionsT], folder: Path) -> Script:
        """See `Framework.script`."""
