"""The workload: what to train, and how. Files, flags and `--set` all set these keys."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from bench_specs.base import Spec
from bench_specs.fp8 import Fp8Spec
from bench_specs.intervals import Intervals, parse_intervals
from bench_specs.layout import PipelineLayout
from bench_specs.lora import LoraSpec
from bench_specs.model import ModelSpec
from bench_specs.muon import MuonScale
from bench_specs.parallelism import AXES, DEVICE_AXES
from bench_specs.precision import DEFAULT_PRECISION, PRECISIONS, Arithmetic
from bench_specs.precision import Precision as Precision
from bench_specs.tensors import TensorInfo
from bench_specs.update_rules import DEFAULT_OPTIMIZER, UPDATE_RULES, OptimizerName, UpdateRule

Beta = Annotated[float, Field(ge=0, lt=1)]

SYNTHETIC = "synthetic"

PER_FRAMEWORK_KEYS = (
    *("micro_batch", *AXES, "layout", "layout_cost", "pack", "fp8"),
    *("precision", "device", "recompute", "threads", "warmup_steps", "keep_memory", "pin_cores"),
    *("nodes", "checkpoint_every", "eval_every", "peak_tflops", "step_timeout", "start_timeout"),
)
"""Keys that leave the work as it is, so that `plugins.<framework>.<key>` may override them."""


class OptimizerSpec(Spec):
    """The update rule. The core computes each step's learning rate; a trainer only applies it."""

    name: OptimizerName = DEFAULT_OPTIMIZER
    """`sgd` has no momentum or decay. `muon` takes the layers' projections, and AdamW the rest."""
    lr: NonNegativeFloat = 3e-4
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's betas."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.1
    """The decay of matrices and embeddings. Always 0 under `sgd`."""
    decay_all: bool = False
    """Also decay norms and biases, as `AdamW(model.parameters())` does."""
    muon_lr: NonNegativeFloat | None = None
    """Muon's peak learning rate, which follows the schedule in step with `lr`. Default: 0.02."""
    muon_scale: MuonScale | None = None
    """Multiply Muon's update by √max(1, rows / columns), or by 0.2 √max(rows, columns). Default:
    `original`, the first."""
    clip: NonNegativeFloat = 1.0
    """The largest global gradient norm; 0 turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls from `lr` to `min_lr` after its warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Trained steps over which the learning rate rises to `lr`."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at the end of a falling schedule."""
    decay_steps: PositiveInt | None = None
    """The trained step at which the learning rate reaches `min_lr`. Default: `steps`."""
    rates: Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)] | None = None
    """Each trained step's learning rate, in place of a schedule. The last holds from then on."""

    @property
    def rule(self) -> UpdateRule:
        return UPDATE_RULES[self.name]

    @property
    def unused_keys(self) -> set[str]:
        """The settings of other optimizers, which this one does not read."""
        every = {key for rule in UPDATE_RULES.values() for key in rule.settings}
        return every - set(self.rule.settings)

    def decays(self, tensor: TensorInfo) -> bool:
        return not tensor.frozen if self.decay_all else tensor.decays

    def lr_factor(self, rule: UpdateRule) -> float:
        """The learning rate of the tensors that `rule` updates, over the step's own."""
        peak: float = getattr(self, rule.lr_key)
        return peak / self.lr if self.lr else 1.0

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_rule(cls, given: Any) -> Any:
        rule = UPDATE_RULES.get(str(given.get("name"))) if isinstance(given, dict) else None
        if rule is None:
            return given
        if "weight_decay" not in rule.settings:
            given = {"weight_decay": 0.0} | given
        return given | {key: each for key, each in rule.defaults.items() if given.get(key) is None}

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        for key in sorted(self.unused_keys):
            neutral = 0.0 if key == "weight_decay" else type(self).model_fields[key].default
            if getattr(self, key) != neutral:
                other = next(name for name, rule in UPDATE_RULES.items() if key in rule.settings)
                raise ValueError(f"{self.name} has no {key}; leave it out or use {other}")
        if self.schedule == "constant" and (self.min_lr or self.decay_steps):
            raise ValueError("min_lr and decay_steps need the schedule linear or cosine")
        if not self.lr and getattr(self, self.rule.lr_key):
            raise ValueError(f"{self.rule.lr_key} follows the schedule of lr, so lr cannot be 0")
        if self.rates and (self.schedule != "constant" or self.warmup_steps):
            raise ValueError("rates stands for schedule and warmup_steps; leave those out")
        if self.rates and max(self.rates) != self.lr:
            raise ValueError(f"lr must be the largest of rates, {max(self.rates)}")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr {self.min_lr} is above lr {self.lr}")
        return self


class Workload(Spec):
    """A workload. The one in a result is resolved, and can be run again as a workload file."""

    frameworks: tuple[str, ...] = ()
    """The frameworks to run; `all` is every usable one."""
    model: ModelSpec
    """A name, short for `model.name`; other keys under `model` override its fields."""
    shrink: bool | None = None
    """Train the same architecture at a few million parameters, with a layer of each kind."""
    weights: Literal["seeded", "pretrained"] = "seeded"
    """`pretrained` reads the safetensors of the model's folder or Hub repository."""
    data: str = SYNTHETIC
    """`synthetic`, or the path of text, a folder, JSON, JSON Lines, Parquet, `.npy` or `.bin`."""
    tokenizer: str | None = None
    """`bytes`, a `tokenizer.json` or a Hub id. Default: the model's, else `bytes`."""
    chat_template: str | None = None
    """For conversations: a Jinja file, `plain`, or `default`: the tokenizer's, else `plain`."""
    steps: PositiveInt = 20
    """All steps, skipped ones included."""
    warmup_steps: NonNegativeInt = 3
    """Trained steps at a process's start that stay out of the timing."""
    seq_len: PositiveInt
    """Positions in a sample. Default: 128, or the model's limit if that is lower."""
    global_batch: PositiveInt = 8
    """Samples in a step, over all ranks."""
    micro_batch: PositiveInt
    """Samples in one forward pass. Default: the most, up to 4, that suits the parallelism and
    holds at most 8,192 positions; at least 1."""
    pack: bool | None = None
    """Bin each step's samples into as few rows of `seq_len` as hold them. Default: off."""
    dp: PositiveInt = 1
    """Data-parallel replicas."""
    tp: PositiveInt = 1
    """Tensor-parallel ranks."""
    pp: PositiveInt = 1
    """Pipeline ranks."""
    vpp: PositiveInt = 1
    """Virtual stages on each pipeline rank."""
    cp: PositiveInt = 1
    """Context-parallel ranks, each of which trains a part of every sequence."""
    ep: PositiveInt = 1
    """Ranks over which the experts are dealt out. It divides them, and dp × cp × tp."""
    layout: str | None = None
    """The layers on each stage (`7,5` or `Et*7|t*5L`), or `auto`. Default: even."""
    layout_cost: str | None = None
    """What layout `auto` weighs: `flops` (default), `params`, `time`, `profile` or a file."""
    precision: Precision = DEFAULT_PRECISION
    """`fp32` has TF32 off; `bf16` keeps master weights, optimizer state and reduction in fp32;
    `fp8` is bf16 with the layers' matrix products in fp8."""
    fp8: Fp8Spec | None = None
    """How precision `fp8` scales its products; see the `fp8.*` keys."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or a plugin's device."""
    device_name: str | None = None
    """The product that `estimate` and `tune` are for, unless their flag names one. A run takes the
    machine's own."""
    devices_per_node: PositiveInt | None = None
    """For those two, how many devices share NVLink. Default: the device's own number."""
    seed: NonNegativeInt = 0
    """Seed of seeded weights and of synthetic data."""
    recompute: Literal["none", "selective", "per_op", "full"] = "none"
    """In the backward pass, recompute nothing, attention's core, all but attention's output and
    every second matrix product, or whole layers."""
    threads: PositiveInt | None = None
    """CPU threads per rank. Default: cores / ranks."""
    keep_memory: bool | None = None
    """Keep freed memory in the rank, as a GPU's allocator does. Default: on a CPU, with glibc."""
    pin_cores: bool | None = None
    """Give each rank on a CPU cores of its own. Default: off."""
    skip: Annotated[Intervals, BeforeValidator(parse_intervals)] = ()
    """Steps to skip: `3-5,9` or `[[3,5],[9,9]]`."""
    checkpoint_every: PositiveInt | None = None
    """Save after every so many steps."""
    resume: str | None = None
    """The run to continue from a checkpoint, or the sweep to finish."""
    from_step: PositiveInt | None = None
    """Resume from the checkpoint saved after this step. Default: the last."""
    eval_every: PositiveInt | None = None
    """Take the loss on held-out data after every so many steps."""
    eval_data: str | None = None
    """The held-out data, in any form that `data` takes. Synthetic data brings its own."""
    eval_batches: PositiveInt = 4
    """Global batches that an evaluation reads at most, from the start of the held-out data."""
    repeat: PositiveInt = 1
    """How many times to run, each time in fresh processes."""
    paired: bool | None = None
    """Keep the runs alive together, taking turns by step. Default: only in `gate`, on a CPU."""
    profile: bool | None = None
    """Trace the last two steps with the framework's profiler. They stay out of the timing."""
    env: dict[str, str] = {}
    """Environment variables to set in the ranks, as `env.NAME`."""
    sweep: dict[str, list[Any]] = {}
    """Keys and their values; each combination gives a result."""
    peak_tflops: PositiveFloat | Literal["measure"] | None = None
    """One device's dense peak, for MFU; `measure` times a CPU's matmul. Default: by name."""
    launcher: str = "local"
    """What starts the ranks: `local`, `torchrun` or `slurm`."""
    nodes: PositiveInt = 1
    """Machines, over which the ranks are dealt evenly."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Where the ranks meet over TCP. Default: a free port, and on one machine a file."""
    step_timeout: PositiveFloat | None = None
    """Seconds after which a step, a save or an evaluation counts as hung. Default: adapts."""
    start_timeout: PositiveFloat = 900
    """Seconds after which a start counts as hung, time in a queue aside."""
    tags: tuple[str, ...] = ()
    """Labels, by which `latest:TAG` finds the run."""
    optimizer: OptimizerSpec = Field(default_factory=lambda: OptimizerSpec())
    lora: LoraSpec | None = None
    """Train low-rank adapters, with all else frozen; see the `lora.*` keys. Default: off."""
    plugins: dict[str, dict[str, Any]] = {}
    """Each plugin's options, and the keys that a framework overrides."""

    @model_validator(mode="before")
    @classmethod
    def _recipe_only_for_scaled_products(cls, given: Any) -> Any:
        """`fp8` is then None exactly where the precision has no use for it."""
        if not isinstance(given, dict):
            return given
        arithmetic = PRECISIONS.get(str(given.get("precision", DEFAULT_PRECISION)))
        asked = given.get("fp8")
        if arithmetic is None or arithmetic.has_scaled_products:
            return given | {"fp8": {} if asked is None else asked}
        if isinstance(asked, dict) and asked.items() <= Fp8Spec().to_dict().items():
            return given | {"fp8": None}
        return given

    @property
    def arithmetic(self) -> Arithmetic:
        """The precision's row of the table."""
        return PRECISIONS[self.precision]

    @property
    def axes(self) -> dict[str, int]:
        """The size of each parallel axis."""
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def devices(self) -> int:
        return math.prod(self.axes[axis] for axis in DEVICE_AXES)

    @property
    def ranks_per_node(self) -> int:
        return self.devices // self.nodes

    @property
    def micro_batches(self) -> int:
        """Micro-batches that each replica accumulates in a step; under `pack`, at most."""
        return self.global_batch // (self.micro_batch * self.dp)

    def pipeline_layout(self) -> PipelineLayout:
        """The layout, checked against the model and the pipeline. `auto` must be resolved first."""
        layers = self.model.layers
        mtp_layers = self.model.mtp_layers
        if self.layout is None:
            return PipelineLayout.even(layers, self.pp * self.vpp, mtp_layers)
        layout = PipelineLayout.parse(self.layout, mtp_layers)
        layout.validate(layers, self.pp, self.vpp, mtp_layers)
        return layout
