"""InfiniTrain's `gpt2` program, on bench's weights and tokens."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from bench_infinitrain.log import InfiniTrainLog
from bench_specs import (
    Feed,
    FrameworkOptions,
    Job,
    Script,
    ScriptFramework,
    Support,
    UnsupportedError,
)

_HEADS = 12
_LONGEST_SEQUENCE = 8192
_ONE_DEVICE = Support(
    no_cpu="InfiniTrain's parallel modes need NCCL", no_gpu="the plugin drives one device"
)


class InfiniTrainOptions(FrameworkOptions):
    """Options of InfiniTrain."""

    binary: str | None = None
    """InfiniTrain's `gpt2` program. Required."""


class InfiniTrain(ScriptFramework[InfiniTrainOptions]):
    name = "infinitrain"
    options = InfiniTrainOptions
    modes = {
        "sgd": Support(),
        "bf16": Support(no_cpu="InfiniTrain's CPU kernels are fp32"),
        **dict.fromkeys(("dp", "tp", "pp", "vpp"), _ONE_DEVICE),
    }

    def check(self, job: Job[InfiniTrainOptions]) -> None:
        _binary(job)
        if needs := list(_needs(job)):
            raise UnsupportedError(f"InfiniTrain's gpt2 needs {'; '.join(needs)}.")

    def script(self, job: Job[InfiniTrainOptions], folder: Path) -> Script:
        workload = job.workload
        flags = {
            "llmc_filepath": folder / "weights.bin",
            "input_bin": folder / "tokens.bin",
            "device": job.device.kind,
            "dtype": "bfloat16" if workload.precision == "bf16" else "float32",
            "num_iteration": workload.steps,
            "batch_size": workload.micro_batch,
            "sequence_length": workload.seq_len,
            "total_batch_size": workload.global_batch * workload.seq_len,
            "learning_rate": workload.optimizer.lr,
            "overfit_single_batch": "false",
        }
        command = [_binary(job), *(f"--{name}={value}" for name, value in flags.items())]
        return Script(command, InfiniTrainLog.name, fed=True)

    def write_inputs(self, feed: Feed[InfiniTrainOptions]) -> None:
        from bench_infinitrain.llmc import write_tokens, write_weights

        assert feed.weights is not None
        assert feed.samples is not None
        write_weights(feed.weights, feed.folder / "weights.bin")
        write_tokens(feed.samples, feed.job.workload, feed.folder / "tokens.bin")


def _binary(job: Job[InfiniTrainOptions]) -> str:
    if (given := job.options.binary) is None:
        raise UnsupportedError("infinitrain needs its program: --set infinitrain.binary=PATH/gpt2.")
    path = Path(given).expanduser()
    if not (found := shutil.which(path.absolute()) or shutil.which(path)):
        raise UnsupportedError(f"infinitrain.binary: {given} is not a program.")
    return str(Path(found).absolute())


def _needs(job: Job[InfiniTrainOptions]) -> Iterator[str]:
    workload = job.workload
    model, spec = workload.model, workload.optimizer
    if model.family != "gpt2":
        yield "a model of the GPT-2 family (--model gpt2)"
        return
    rules = {
        f"model.heads={_HEADS}": model.heads == _HEADS,
        f"model.ffn={4 * model.hidden}": model.ffn == 4 * model.hidden,
        "model.tied=true": model.tied,
        "model.activation=gelu_tanh": model.activation == "gelu_tanh",
        "model.norm_eps=1e-5": model.norm_eps == 1e-5,
        "optimizer.name=sgd": spec.name == "sgd",
        "optimizer.clip=0": not spec.clip,
        "a constant rate with no warm-up": spec.schedule == "constant" and not spec.warmup_steps,
        f"seq_len {_LONGEST_SEQUENCE} or less": workload.seq_len <= _LONGEST_SEQUENCE,
        "under 2 GiB of tokens": (workload.steps + 2) * workload.global_batch * workload.seq_len
        < 2**29,
        "--device cpu or cuda": job.device.kind in ("cpu", "cuda"),
        "no infinitrain.python, as it is no Python program": job.options.python is None,
    }
    yield from (rule for rule, holds in rules.items() if not holds)
