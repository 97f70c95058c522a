"""A workload as the command line of a Megatron-LM training script."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from bench_megatron import fp8
from bench_megatron.extensions import APEX_ACCUMULATION, APEX_SOFTMAX, TRANSFORMER_ENGINE
from bench_megatron.flags import first_iteration
from bench_megatron.logs.reader import MegatronLog
from bench_megatron.options import FUSED_DISPATCHERS, MegatronOptions, choose
from bench_megatron.script.model_arguments import (
    Flags,
    balancing_note,
    model_flags,
    model_refusals,
)
from bench_megatron.script.setup import PLUGIN, ScriptSetup, assumed_setup, find_setup
from bench_megatron.script.speedups import SINCE, asked_speedups, speedup_flags
from bench_specs import SYNTHETIC, Job, Script, ScriptArguments, UnsupportedError, Workload

_LONGEST_SKIP = 50_000


def make_script(job: Job[MegatronOptions]) -> Script:
    workload = job.workload
    setup = find_setup(job)
    flags = _flags(job, setup)
    wrapper = ["-m", setup.wrapper] if setup.wrapper else []
    return Script(
        command=[setup.python, *wrapper, str(setup.script), *_words(flags), *job.options.args],
        log_format=MegatronLog.name,
        log_rank=workload.devices - 1,
        environment=_environment(job, setup),
        watched=True,
        version=setup.version,
    )


def printed_arguments(job: Job[MegatronOptions]) -> ScriptArguments:
    """As for `make_script`, but data that the script cannot read is left for the user to add."""
    setup = find_setup(job) if job.options.script else assumed_setup(job)
    workload = job.workload
    changes = {} if _is_indexed(workload.data) else {"data": SYNTHETIC}
    if workload.tokenizer == "bytes":
        changes["tokenizer"] = ""
    flags = _flags(replace(job, workload=workload.model_copy(update=changes)), setup)
    note = f"These are for {setup.script.name} of Megatron-LM {setup.version}"
    if setup.wrapper:
        note += f", started with `python -m {setup.wrapper}`"
    elif setup.engine and not job.options.script:
        note += ", with Transformer Engine and Apex"
    if job.options.token_dispatcher in FUSED_DISPATCHERS:
        note += ". They need the DeepEP library"
    if flags.pop("mock-data", None):
        note += ". Add --data-path PREFIX, or --mock-data"
    notes = " ".join(filter(None, [f"{note}.", balancing_note(workload.model)]))
    return ScriptArguments([*_words(flags), *job.options.args], notes, _queues(job))


def _flags(job: Job[MegatronOptions], setup: ScriptSetup) -> Flags:
    if reason := next(chain(_refusals(job, setup), _missing_packages(job, setup)), None):
        raise UnsupportedError(f"megatron.script {reason}.")
    flags = model_flags(job, setup) | _training(job.workload, setup.version) | _data(job, setup)
    flags |= fp8.script_flags(job.workload)
    return flags | _parallelism(job) | _kernels(job, setup) | speedup_flags(job)


def _queues(job: Job[MegatronOptions]) -> dict[str, str]:
    """One queue starts tp's collectives in time, but the experts' overlap needs several."""
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "32" if job.options.overlap_experts else "1"}


def _environment(job: Job[MegatronOptions], setup: ScriptSetup) -> dict[str, str]:
    paths = filter(None, [str(setup.checkout), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(paths), **_queues(job)}
    if setup.engine and "NVTE_DEBUG" not in os.environ:
        # Transformer Engine then logs which attention kernel it chose, once.
        variables |= {"NVTE_DEBUG": "1", "NVTE_DEBUG_LEVEL": "1"}
    return variables


def _missing_packages(job: Job[MegatronOptions], setup: ScriptSetup) -> Iterator[str]:
    options = job.options
    if setup.wrapper and PLUGIN not in setup.modules:
        yield f"needs bench-megatron to run on a CPU; install it for {setup.python}"
    if (setup.engine or options.tp_comm_overlap) and TRANSFORMER_ENGINE not in setup.modules:
        yield f"needs Transformer Engine for these options, and {setup.python} does not have it"
    for mode, asked in {"cp": job.workload.cp > 1, "fp8": job.workload.fp8}.items():
        if asked and not setup.engine:
            yield f"needs Transformer Engine for {mode}, and {setup.python} does not have it"
    if setup.engine and options.attention == "sdpa":
        yield "has SDPA only with megatron.transformer_engine=false"
    if not (setup.engine or setup.wrapper):
        needs = f"core 0.16 or later, and bench-megatron installed for {setup.python}"
        if options.attention == "sdpa":
            yield f"has SDPA only with {needs}"
        # Apex's LayerNorm allows it, but Apex has no RMSNorm for these layers.
        apex_norms = job.workload.model.family == "gpt2" and APEX_ACCUMULATION in setup.modules
        if choose(job).sequence_parallel and not apex_norms:
            yield f"has sequence parallelism only with Transformer Engine, or with {needs}"


def _refusals(job: Job[MegatronOptions], setup: ScriptSetup) -> Iterator[str]:
    workload = job.workload
    version = setup.version
    release = setup.release
    if _must_overlap_p2p(workload) and job.options.overlap_p2p is False:
        yield "interleaves at pp 2 only with overlapped sends; leave megatron.overlap_p2p out"
    if workload.skip and release < (0, 12):
        yield f"cannot skip steps before core 0.12, and this checkout is {version}"
    if sum(last - first + 1 for first, last in workload.skip) > _LONGEST_SKIP:
        yield f"lists each skipped step in its command, so it skips {_LONGEST_SKIP:,} at most"
    if _needs_layout(job) and release < (0, 13):
        yield f"needs core 0.13 for this layout, and this checkout is {version}"
    if release < SINCE and (speedups := asked_speedups(job.options)):
        yield f"needs core 0.16 for {speedups[0]}, and this checkout is {version}"
    if workload.weights != "seeded":
        yield "makes its own weights; load a checkpoint through megatron.args"
    if workload.checkpoint_every or workload.eval_every or workload.resume:
        yield "saves, resumes and evaluates by its own flags; give those in megatron.args"
    if workload.data != SYNTHETIC and not _is_indexed(workload.data):
        yield "reads only Megatron's indexed .bin and .idx data"
    if workload.optimizer.decay_all:
        yield "has no flag to decay norms and biases; leave optimizer.decay_all out"
    yield from model_refusals(job, setup)


def _training(workload: Workload, version: str) -> Flags:
    spec = workload.optimizer
    shift = first_iteration(version) - 1
    skipped = [
        step
        for first, last in workload.skip
        for step in range(first, min(last, workload.steps) + 1)
    ]
    flags: Flags = {
        "train-iters": workload.steps,
        "seq-length": workload.seq_len,
        "micro-batch-size": workload.micro_batch,
        "global-batch-size": workload.global_batch,
        "seed": workload.seed + 1,  # Megatron refuses 0.
        "bf16": workload.arithmetic.is_mixed,
        "lr": spec.lr,
        "min-lr": spec.min_lr,
        "lr-decay-style": spec.schedule,
        "lr-decay-iters": spec.decay_steps,
        "lr-warmup-iters": spec.warmup_steps,
        "weight-decay": spec.weight_decay,
        "clip-grad": spec.clip,
        "iterations-to-skip": [step + shift for step in skipped] or None,
        "log-interval": 1,
        "eval-iters": 0,
        "eval-interval": workload.steps + 1,
    }
    if spec.name == "sgd":
        return flags | {"optimizer": "sgd", "sgd-momentum": 0}
    return flags | {"adam-beta1": spec.betas[0], "adam-beta2": spec.betas[1], "adam-eps": spec.eps}


def _data(job: Job[MegatronOptions], setup: ScriptSetup) -> Flags:
    workload = job.workload
    own = job.options.args
    flags: Flags = {"split": "100,0,0"}
    if workload.data != SYNTHETIC:
        flags["data-path"] = _prefix(workload.data)
    elif not any(word.endswith(("data-path", "data-args-path")) for word in own):
        flags["mock-data"] = True
    if workload.tokenizer:
        return flags | {
            "tokenizer-type": "HuggingFaceTokenizer",
            "tokenizer-model": workload.tokenizer,
        }
    if "--tokenizer-type" in own:
        return flags
    # Before core 0.18, this tokenizer adds an end-of-text token to the size that it is given.
    vocab = workload.model.vocab - (setup.release < (0, 18))
    return flags | {"tokenizer-type": "NullTokenizer", "vocab-size": vocab}


def _is_indexed(data: str) -> bool:
    return Path(f"{_prefix(data)}.idx").is_file()


def _prefix(data: str) -> str:
    return data.removesuffix(".bin").removesuffix(".idx")


def _needs_layout(job: Job[MegatronOptions]) -> bool:
    return len(set(job.layout.layers_per_stage)) > 1


def _must_overlap_p2p(workload: Workload) -> bool:
    """Megatron-LM batches the sends that it does not overlap, which two ranks would mix up."""
    return workload.vpp > 1 and workload.pp == 2


def _parallelism(job: Job[MegatronOptions]) -> Flags:
    workload = job.workload
    choices = choose(job)
    custom = _needs_layout(job)
    overlap_p2p = choices.overlap_p2p or _must_overlap_p2p(workload)
    flags: Flags = {
        "tensor-model-parallel-size": workload.tp,
        "pipeline-model-parallel-size": workload.pp,
        "pipeline-model-parallel-layout": custom and str(job.layout),
        "context-parallel-size": workload.cp > 1 and workload.cp,
        "expert-model-parallel-size": workload.ep > 1 and workload.ep,
        "sequence-parallel": choices.sequence_parallel,
        "tp-comm-overlap": job.options.tp_comm_overlap,
        "use-distributed-optimizer": choices.distributed_optimizer,
        "grad-reduce-in-bf16": job.options.reduce_dtype == "bf16",
        "overlap-grad-reduce": choices.overlap_grad_reduce,
        "overlap-param-gather": choices.overlap_param_gather,
        "no-overlap-p2p-communication": workload.vpp > 1 and not overlap_p2p,
        "ddp-bucket-size": job.options.bucket_size,
        "make-vocab-size-divisible-by": choices.vocab_multiple,
    }
    if workload.vpp > 1 and not custom:
        flags["num-layers-per-virtual-pipeline-stage"] = job.layout.layers_per_stage[0]
    if workload.recompute != "none":
        flags["recompute-granularity"] = workload.recompute
    if workload.recompute == "full":
        flags |= {"recompute-method": "uniform", "recompute-num-layers": 1}
    return flags


def _kernels(job: Job[MegatronOptions], setup: ScriptSetup) -> Flags:
    """Megatron-LM's defaults assume Transformer Engine and Apex, and fail without them."""
    workload = job.workload
    model = workload.model
    fused = choose(job).fused_kernels
    unfused_attention = job.options.attention == "unfused"
    fusions = {
        "masked-softmax": setup.engine or setup.modules.issuperset(APEX_SOFTMAX),
        "gradient-accumulation": APEX_ACCUMULATION in setup.modules,
        "rope": setup.engine and not (model.latent_attention and not model.yarn),
        "bias-dropout": True,
        "bias-swiglu": True,
        "bias-gelu": model.activation != "gelu",  # It computes the tanh approximation.
    }
    reads_mask = not setup.engine and (unfused_attention or not setup.wrapper)
    flags: Flags = {
        "transformer-impl": not setup.engine and "local",
        "attention-backend": unfused_attention and "unfused",
        **{f"no-{name}-fusion": not (fused and usable) for name, usable in fusions.items()},
        "no-persist-layer-norm": not (fused and setup.engine),
        # The fused loss rounds its gradient to bf16, whatever the precision.
        "cross-entropy-loss-fusion": fused and workload.arithmetic.is_mixed,
        "no-create-attention-mask-in-dataloader": not (
            reads_mask or "--reset-attention-mask" in job.options.args
        ),
    }
    if job.device.kind == "cpu":
        flags |= {"distributed-backend": "gloo", "use-cpu-initialization": True, "num-workers": 0}
    return flags


def _words(flags: Flags) -> Iterator[str]:
    for name, value in flags.items():
        if value is not None and value is not False:
            yield f"--{name}"
            if value is not True:
                yield from map(str, value if isinstance(value, list) else [value])
