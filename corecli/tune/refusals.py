"""Whether a framework can run a setting, told from its plugin without starting anything."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from bench_specs import InputError, Job, ModelSpec, PipelineLayout, Workload, axis_refusals
from corecli.plugins.manager import get_plugins
from corecli.run.planning import checks
from corecli.tune.script_arguments import script_arguments
from corecli.workload.job import framework_options


@dataclass(frozen=True)
class Rules:
    """What a setting must be good for, besides its framework."""

    trained_here: bool = False
    """bench is to train it, with what is installed."""
    printed: bool = False
    """It is to become the arguments of the framework's own script."""
    written: bool = False
    """It is to become a workload file for `bench run`."""
    any_lora: bool = False
    """LoRA may go with whatever full training can, as it does in others' trainers."""

    @property
    def needs_own_trainer(self) -> bool:
        """Unless the request itself names a script."""
        return self.trained_here or (self.written and not self.printed)

    def job(self, workload: Workload, layout: PipelineLayout) -> Job[Any]:
        device = get_plugins().device(workload.device)
        options = framework_options(workload)
        return Job(workload, options, layout, device, planned_only=not self.trained_here)

    def refusal(self, workload: Workload, layout: PipelineLayout) -> str | None:
        if not workload.frameworks:
            return next(axis_refusals(workload.model, workload.seq_len, workload.axes), None)
        if self.any_lora:
            workload = workload.model_copy(update={"lora": None})
        model = workload.model if self.trained_here else _trainable_part(workload.model)
        if not (self.trained_here or self.printed) and lacks_architecture(workload):
            model = _nearest_own(model)
            workload = workload.model_copy(update={"model": model})
        job = self.job(workload, layout)
        try:
            checks.check_trainable(workload.model_copy(update={"model": model}))
            checks.check_framework(get_plugins().framework(workload.frameworks[0]), job)
            if self.printed:
                script_arguments(job)
        except InputError as error:
            return str(error)
        return None


def lacks_architecture(workload: Workload) -> bool:
    frameworks = map(get_plugins().framework, workload.frameworks)
    return bool(workload.model.trace) and any(
        "transformers" not in each.modes for each in frameworks
    )


@cache
def _nearest_own(model: ModelSpec) -> ModelSpec:
    """A Llama of a traced model's sizes, to which a framework's rules on splitting it apply."""
    own = {"family": "llama", "implementation": "bench", "config": None, "trace": None}
    return model.model_copy(update=own)


@cache
def _trainable_part(model: ModelSpec) -> ModelSpec:
    """A framework may train what bench's own trainers cannot, such as multi-token prediction."""
    return model.model_copy(update={"mtp_layers": 0, "unimplemented": ()})
