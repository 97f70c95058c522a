"""transformers' own classes at their full size, on a device that stores nothing."""

import json

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.full]


def zero(stage):
    """DeepSpeed's own kernels would read the memory that meta tensors lack."""
    return {"deepspeed": {"zero": stage, "fused_kernels": False}}


@pytest.mark.parametrize(
    ("framework", "keys", "is_sharded"),
    [
        ("fsdp", {"dp": 64}, True),
        ("fsdp", {"dp": 32, "tp": 2}, True),
        ("deepspeed", {"dp": 64, "plugins": zero(3)}, True),
        ("deepspeed", {"dp": 64, "plugins": zero(2)}, False),
    ],
)
def test_a_rank_of_a_sharded_model_never_holds_the_whole_of_it(
    on_meta, bench, framework, keys, is_sharded
):
    """Each peak, with the optimizer state, is below half of the weights in bf16.

    ZeRO 2 keeps the weights whole, and so shows that the peaks would tell.
    """
    path = bench.folder / "config.json"
    path.write_text(json.dumps({"model_type": "olmo3"}))
    figures = bench("model", path, "--json").json
    request = {"model": figures["model"], "device": "cuda", "precision": "bf16", "seq_len": 64}
    request |= {"global_batch": keys["dp"], **keys}
    report = on_meta(framework, request, rank=1, sampled=True)
    assert report["watched"]["output"] == report["layers"] == list(range(32))
    for peak in ("loading_peak_bytes", "peak_bytes"):
        assert (0 < report[peak] < figures["parameters"]) == is_sharded, peak
