from pathlib import Path

import numpy as np
import pytest

from bench_specs import InputError


@pytest.fixture(autouse=True)
def _files(prepare, jsonl):
    Path("a.txt").write_text("seventeen letters")
    np.save("a.npy", np.arange(17))
    jsonl({"input_ids": [1, 2]})
    Path("empty").mkdir()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer": "bytes"}, "would go unused"),
        ({"data": "a.npy", "tokenizer": "bytes"}, "would go unused"),
        ({"data": "lines.jsonl", "tokenizer": "bytes"}, "would go unused"),
        ({"eval_data": "a.txt"}, "never read without eval_every"),
        ({"eval_batches": 2}, "no effect without eval_every"),
        ({"data": "a.txt", "eval_every": 2}, "add --eval-data"),
        ({"data": "gone.txt"}, "gone.txt does not exist"),
        ({"data": ""}, "is empty"),
        ({"data": "empty"}, "holds no files"),
        ({"data": "."}, "a.npy holds tokens"),
    ],
)
def test_refusals(prepare, keys, message):
    with pytest.raises(InputError, match=message):
        prepare(**keys)


def test_a_tokenizer_may_serve_the_held_out_data_alone(prepare):
    keys = {"data": "a.npy", "eval_data": "a.txt", "eval_every": 1, "tokenizer": "bytes"}
    assert prepare(**keys).tokenizer is None
    assert prepare(**keys, held_out=True).tokenizer == "bytes"


def test_repeating_the_data_is_a_warning(prepare):
    assert not prepare("a.npy", global_batch=2, steps=2).warnings
    (warning,) = prepare("a.npy", global_batch=2, steps=3).warnings
    assert "holds too few samples (4), so they repeat from step 3" in warning
