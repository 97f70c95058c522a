"""A workload as the command line of a script on PaddleNLP's Trainer.

Every such script takes the Trainer's arguments. PaddleNLP's `llm/run_pretrain.py` adds its own,
for data, dropout and kernels. Other scripts would reject those, so they are not given them.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench_paddle.environment import place_name
from bench_paddle.flags import skip_words
from bench_paddle.logs.reader import PaddleNlpLog
from bench_paddle.options import PaddleJob, choose
from bench_specs import SYNTHETIC, Script, ScriptArguments, UnsupportedError, Workload

Flags = dict[str, object]
"""None leaves a flag out."""

_RUN_PRETRAIN = "PaddleNLP's llm/run_pretrain.py"
"""Stands for the script where arguments are only printed, and the user has named none."""


def make_script(job: PaddleJob, folder: Path) -> Script:
    words = _words(job, _flags(job, folder))
    python = str(Path(job.options.python or sys.executable).expanduser())
    return Script(
        command=[python, str(_path(job)), *words],
        log_format=PaddleNlpLog.name,
        environment=_environment(job),
    )


def printed_arguments(job: PaddleJob, folder: Path) -> ScriptArguments:
    """As for `make_script`, but data that the script cannot read is left for the user to add."""
    workload = job.workload
    if job.options.script is None:  # Some defaults differ between a script and bench's trainer.
        job = replace(job, options=job.options.model_copy(update={"script": _RUN_PRETRAIN}))
    if not _holds_indexed_tokens(Path(workload.data)):
        job = replace(job, workload=workload.model_copy(update={"data": SYNTHETIC}))
    flags = _flags(job, folder) | {"output_dir": "output"}
    note = f"These are for {job.options.script}."
    if _needs_synthetic_data(job):
        flags["input_dir"] = None
        note += " Add --input_dir FOLDER, with tokens that PaddleNLP has indexed."
    return ScriptArguments(_words(job, flags), note, _kernel_variables(job), _model_files(job))


def write_inputs(job: PaddleJob, folder: Path) -> None:
    from bench_paddle.script import inputs

    for name, text in _model_files(job).items():
        (folder / name).write_text(text)
    if _needs_synthetic_data(job):
        inputs.write_tokens(job.workload, folder)


def _model_files(job: PaddleJob) -> dict[str, str]:
    from bench_paddle.script import inputs

    files = inputs.config_files(job.workload.model, job.workload.tp)
    return files | (inputs.tokenizer_files() if _is_run_pretrain(job) else {})


def _flags(job: PaddleJob, folder: Path) -> Flags:
    if job.options.script != _RUN_PRETRAIN and not _path(job).is_file():
        raise UnsupportedError(f"paddle.script: {_path(job)} is not a file.")
    if reason := next(_refusals(job), None):
        raise UnsupportedError(f"paddle.script {reason}.")
    flags: Flags = {"model_name_or_path": folder, "output_dir": folder / "output"}
    flags |= _training(job.workload) | _parallelism(job)
    if _is_run_pretrain(job):
        flags |= _pretraining(job, folder) | _kernels(job)
    return flags


def _words(job: PaddleJob, flags: Flags) -> list[str]:
    words: list[str] = []
    for name, value in flags.items():
        if value is not None and not _user_gives(job, name):
            words += [f"--{name}", str(value)]
    return [*words, *skip_words(job.workload.skip), *job.options.args]


def _path(job: PaddleJob) -> Path:
    return Path(job.options.script or "").expanduser().absolute()


def _is_run_pretrain(job: PaddleJob) -> bool:
    """Whether the script is run_pretrain.py or a copy of it, told by its class of arguments."""
    return (
        job.options.script == _RUN_PRETRAIN
        or b"class PreTrainingArguments(" in _path(job).read_bytes()
    )


def _user_gives(job: PaddleJob, flag: str) -> bool:
    return any(word.partition("=")[0] == f"--{flag}" for word in job.options.args)


def _needs_synthetic_data(job: PaddleJob) -> bool:
    synthetic = job.workload.data == SYNTHETIC and not _user_gives(job, "input_dir")
    return synthetic and _is_run_pretrain(job)


def _refusals(job: PaddleJob) -> Iterator[str]:
    workload = job.workload
    if len(set(job.layout.layers_per_stage)) > 1 or not job.layout.norm_is_default:
        yield "has no flag for an uneven layout; `bench layout show --format paddle` gives the code"
    if workload.optimizer.name != "adamw":
        yield "trains with AdamW only"
    if workload.optimizer.decay_all:
        yield "never decays norms or biases; leave optimizer.decay_all out"
    if workload.weights != "seeded":
        yield "makes its own weights; give --model_name_or_path in paddle.args"
    if workload.checkpoint_every or workload.eval_every or workload.resume:
        yield "saves, resumes and evaluates by its own flags; give those in paddle.args"
    if workload.ep > 1:
        yield "has no flag for ep; give the script's own in paddle.args"
    without_flag = ["vocab_multiple"]
    if not _is_run_pretrain(job):
        without_flag += ["sequence_parallel", "fused_kernels"]
    elif workload.data != SYNTHETIC and not _holds_indexed_tokens(Path(workload.data)):
        yield (
            f"cannot read {workload.data}: run_pretrain.py takes a folder of tokens that PaddleNLP "
            "has indexed (.bin with .idx, or _ids.npy with _idx.npz)"
        )
    for name in without_flag:
        if getattr(job.options, name):
            yield f"has no flag for paddle.{name}; give the script's own in paddle.args"
    if not (_user_gives(job, "model_name_or_path") or _fits_config(workload)):
        yield f"cannot describe {workload.model.name}; give --model_name_or_path in paddle.args"


def _fits_config(workload: Workload) -> bool:
    """Whether PaddleNLP's GPT, Llama or Qwen2, as bench configures them, is exactly the model."""
    model = workload.model
    return not (
        model.features(workload.seq_len)
        or model.untrainable(workload.seq_len)
        or model.head_dim * model.heads != model.hidden
        or (model.family == "llama" and (model.output_bias or model.mlp_bias))
        or (model.qkv_bias and model.rope_scaling)
    )


def _holds_indexed_tokens(folder: Path) -> bool:
    return any(folder.glob("*.idx")) or any(folder.glob("*_idx.npz"))


def _training(workload: Workload) -> Flags:
    spec = workload.optimizer
    warm_constant = spec.schedule == "constant" and spec.warmup_steps
    return {
        "do_train": "true",
        "input_dir": None if workload.data == SYNTHETIC else workload.data,
        "tokenizer_name_or_path": workload.tokenizer,
        "max_seq_length": workload.seq_len,
        "max_steps": workload.steps,
        "per_device_train_batch_size": workload.micro_batch,
        "gradient_accumulation_steps": workload.micro_batches,
        "seed": workload.seed,
        "learning_rate": spec.lr,
        "lr_scheduler_type": "constant_with_warmup" if warm_constant else spec.schedule,
        "min_learning_rate": spec.min_lr or None,
        "decay_steps": spec.decay_steps,
        "warmup_steps": spec.warmup_steps,
        "adam_beta1": spec.betas[0],
        "adam_beta2": spec.betas[1],
        "adam_epsilon": spec.eps,
        "weight_decay": spec.weight_decay,
        "max_grad_norm": spec.clip,
        "logging_steps": 1,
        "disable_tqdm": "true",
        "save_strategy": "no",
        "report_to": "none",
    }


def _parallelism(job: PaddleJob) -> Flags:
    workload = job.workload
    choices = choose(job)
    sizes = {"tensor_parallel_degree": workload.tp, "pipeline_parallel_degree": workload.pp}
    sizes |= {"virtual_pp_degree": workload.vpp, "context_parallel_degree": workload.cp}
    flags: Flags = {name: size for name, size in sizes.items() if size > 1}
    flags["device"] = place_name(job.device.kind)
    if stage := choices.sharding_stage:
        flags |= {"sharding": f"stage{stage}", "sharding_parallel_degree": workload.dp}
    pipeline = ["enable_overlap_p2p_comm", "disable_batch_p2p_comm"] if choices.overlap_p2p else []
    if choices.overlap and workload.pp > 1:
        pipeline.append("enable_sharding_comm_overlap")
    elif choices.overlap:
        # Without split_param, this overlap turns weight decay off; see sharding.ShardedState.
        flags["sharding_parallel_config"] = "split_param enable_stage1_overlap"
    flags["pipeline_parallel_config"] = " ".join(pipeline) or None
    if workload.arithmetic.is_mixed:
        flags |= {"bf16": "true", "fp16_opt_level": "O2", "amp_master_grad": "true"}
    if workload.recompute != "none":
        flags["recompute"] = "true"
        flags["recompute_granularity"] = "full" if workload.recompute == "full" else "core_attn"
    return flags


def _pretraining(job: PaddleJob, folder: Path) -> Flags:
    """What run_pretrain.py cannot start without, and its defaults that would change the work."""
    workload = job.workload
    holds_out = _user_gives(job, "do_eval") or _user_gives(job, "do_predict")
    tokenizer = None if workload.tokenizer == "bytes" else workload.tokenizer
    return {
        "input_dir": folder if workload.data == SYNTHETIC else workload.data,
        "split": None if holds_out else "100,0,0",
        "tokenizer_name_or_path": tokenizer or folder,
        "eval_steps": workload.steps + 1,  # It divides by this even if it never evaluates.
        "min_learning_rate": workload.optimizer.min_lr,
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
        "sequence_parallel": "true" if job.options.sequence_parallel else None,
    }


def _kernels(job: PaddleJob) -> Flags:
    """The fusions that Paddle itself has. PaddleNLP's fused RMSNorm must be compiled first."""
    if not choose(job).fused_kernels:
        return {}
    llama = job.workload.model.family == "llama"
    wanted = {
        # PaddleNLP's Llama calls SDPA, which has a kernel for fp32 too. Its GPT has none.
        "use_flash_attention": llama or job.workload.arithmetic.is_mixed,
        "fuse_attention_qkv": True,
        "fuse_attention_ffn": llama,
        "use_fused_rope": llama,
    }
    return {name: "true" for name, on in wanted.items() if on}


def _kernel_variables(job: PaddleJob) -> dict[str, str]:
    return {"FLAGS_flash_attn_version": "3"} if choose(job).flash_attention_3 else {}


def _environment(job: PaddleJob) -> dict[str, str]:
    variables = _kernel_variables(job)
    if not _user_gives(job, "output_dir"):
        # run_pretrain.py would end by saving the model into a folder that is then removed.
        variables["test_ci_no_save_model"] = "1"
    if _needs_synthetic_data(job):
        # Only a node's first rank indexes the data, and here each rank has a copy of its own.
        variables["PADDLE_RANK_IN_NODE"] = "0"
    return variables
