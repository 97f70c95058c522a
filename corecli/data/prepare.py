"""Turns a workload's data keys into a DataSource, refusing what is wrong before any rank starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench_specs import CodedWarning
from bench_specs.errors import InputError
from bench_specs.workload import SYNTHETIC, Workload
from corecli.data.chat.template import LABEL_RULE
from corecli.data.checks import (
    check_vocabulary,
    count_samples,
    lossless_warnings,
    truncation_warnings,
)
from corecli.data.corpus import Corpus
from corecli.data.formats.token_files import find_token_file, open_token_file
from corecli.data.identity import identify
from corecli.data.source import DataSource, Padded, StoredArray, Synthetic
from corecli.data.tokenizer import BYTES, ByteTokenizer, find_tokenizer
from corecli.models.source import local_path


def prepare_data(workload: Workload, held_out: bool = False) -> DataSource:
    """A run's training data or, with `held_out`, the data of its evaluations."""
    with _readable():
        _refuse_ignored_keys(workload)
    source = load_data(workload, held_out)
    if workload.pack and not held_out and not isinstance(source.content, Padded):
        raise InputError(
            f"pack has nothing to do, as the data ({workload.data}) is a stream that fills every "
            "row; leave it out, or give conversations or other samples with --data. Rows that have "
            "both text and a conversation need --chat-template default."
        )
    return source


def load_data(workload: Workload, held_out: bool = False) -> DataSource:
    """As `prepare_data`, for a reader that does not run the workload."""
    name = (workload.eval_data or SYNTHETIC) if held_out else workload.data
    seq_len = workload.seq_len
    vocab = workload.model.vocab
    wanted = range((workload.from_step or 0) * workload.global_batch, _samples(workload, held_out))
    tokenizer = None
    label_rule = None
    warnings: list[CodedWarning] = []
    content: Synthetic | StoredArray | Padded
    with _readable():
        if name == SYNTHETIC:
            content = Synthetic(seed=workload.seed, held_out=held_out)
        elif file := find_token_file(_path(name)):
            content = open_token_file(file)
            count_samples(name, content, seq_len)
            check_vocabulary(content, range(wanted.stop) if held_out else wanted, seq_len, vocab)
        else:
            corpus = Corpus(_path(name), workload.chat_template)
            tokenizer = find_tokenizer(workload) if corpus.needs_tokenizer else None
            content = corpus.tokenise(tokenizer or ByteTokenizer(), vocab)
            warnings += corpus.warnings
            label_rule = LABEL_RULE if corpus.holds_chats else None
    if not isinstance(content, Synthetic):
        warnings += _size_warnings(name, content, workload, held_out)
    fell_back = tokenizer and tokenizer.name == BYTES and not workload.tokenizer
    if fell_back and workload.weights == "pretrained":
        warnings.append(
            CodedWarning(
                "no_tokenizer",
                f"{workload.model.name} has no tokenizer.json, so its pretrained weights are fed "
                "bytes; give its tokenizer with --tokenizer.",
            )
        )
    return DataSource(
        content=content,
        seq_len=seq_len,
        vocab=vocab,
        identity=identify(content),
        tokenizer=tokenizer.name if tokenizer else None,
        label_rule=label_rule,
        warnings=tuple(warnings),
    )


def _samples(workload: Workload, held_out: bool) -> int:
    return workload.global_batch * (workload.eval_batches if held_out else workload.steps)


def _size_warnings(
    name: str, content: StoredArray | Padded, workload: Workload, held_out: bool
) -> Iterator[CodedWarning]:
    if isinstance(content, Padded):
        samples = content.bounds.length - 1
        yield from truncation_warnings(name, content, workload.seq_len)
        yield from lossless_warnings(name, content, workload.seq_len)
    else:
        samples = count_samples(name, content, workload.seq_len)
    if not held_out and samples < _samples(workload, held_out):
        yield CodedWarning(
            "data_repeats",
            f"{name} holds too few samples ({samples}), so they repeat from step "
            f"{samples // workload.global_batch + 1}; give more data to avoid that.",
        )


def _refuse_ignored_keys(workload: Workload) -> None:
    if workload.eval_every is None:
        if workload.eval_data is not None:
            raise InputError("eval_data is never read without eval_every; add --eval-every N.")
        if workload.eval_batches != Workload.model_fields["eval_batches"].default:
            raise InputError("eval_batches has no effect without eval_every; add --eval-every N.")
    elif workload.eval_data is None and workload.data != SYNTHETIC:
        raise InputError(
            f"eval_every needs held-out data, and none is split off {workload.data}; "
            "add --eval-data FILE."
        )
    if workload.tokenizer and not any(corpus.needs_tokenizer for corpus in _corpora(workload)):
        raise InputError(
            f"tokenizer {workload.tokenizer} would go unused, as the data ({workload.data}) is "
            "tokens already; leave it out, or give text with --data."
        )
    if workload.chat_template and not any(corpus.holds_chats for corpus in _corpora(workload)):
        raise InputError(
            f"chat_template {workload.chat_template} would go unused, as the data "
            f"({workload.data}) holds no conversations; leave it out."
        )


def _corpora(workload: Workload) -> Iterator[Corpus]:
    for name in (workload.data, workload.eval_data):
        if name is not None and name != SYNTHETIC and not find_token_file(_path(name)):
            yield Corpus(_path(name), workload.chat_template)


def _path(name: str) -> Path:
    if not name:
        raise InputError("the path of the data is empty; give a file, a folder or synthetic.")
    return local_path(name).absolute()


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot prepare the data: {error}.") from None
