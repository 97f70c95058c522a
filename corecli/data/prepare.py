"""Turns a workload's data keys into a DataSource, refusing what is wrong before any rank starts."""

from pathlib import Path

from bench_specs.errors import InputError
from bench_specs.workload import SYNTHETIC, Workload
from corecli.data.identity import identify
from corecli.data.source import DataSource, StoredArray, Synthetic, read_checked
from corecli.data.token_files import find_token_file, open_token_file


def prepare_data(workload: Workload, held_out: bool = False) -> DataSource:
    """The training data or, with `held_out`, the data of evaluations."""
    name = (workload.eval_data or SYNTHETIC) if held_out else workload.data
    content: Synthetic | StoredArray
    if name == SYNTHETIC:
        content = Synthetic(seed=workload.seed, held_out=held_out)
    elif file := find_token_file(Path(name).expanduser().absolute()):
        content = open_token_file(file)
        read_checked(content, 0, min(content.length, 1 << 22), workload.model.vocab)
        if content.length <= workload.seq_len:
            raise InputError(f"{name} holds too few tokens for one sample.")
    else:
        raise InputError(f"{name} is not a token file.")
    return DataSource(
        content=content,
        seq_len=workload.seq_len,
        vocab=workload.model.vocab,
        identity=identify(content),
    )
