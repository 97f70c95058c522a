"""transformers as the oracle of what a config means, and torch's own FLOP counter."""

import numpy as np
import pytest

from bench_specs.rope import rope_frequencies
from bench_specs.weights import tensor_shapes
from corecli.models import counts
from corecli.models.hf_types import MODEL_TYPES
from corecli.models.weights import open_weights
from tests.models.configs import LLAMA, SMALL
from tests.models.test_pretrained import pretrained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def build(tmp_path):
    """`build()` is transformers' model for the config that `spec` has just written."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    def call(device="meta", **options):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(config, **options)

    return call


def test_the_small_configs_cover_every_type():
    assert {config["model_type"] for config in SMALL.values()} == MODEL_TYPES.keys()


@pytest.mark.parametrize(
    "config",
    [*SMALL.values(), *({"model_type": name} for name in MODEL_TYPES)],
    ids=[*SMALL, *(f"{name}-defaults" for name in MODEL_TYPES)],
)
def test_parameters_under_our_keys_and_those_that_transformers_saves(spec, build, tmp_path, config):
    model, theirs = spec(config), build()
    assert counts.parameters(model) == theirs.num_parameters()
    if not model.untrainable(1):
        assert tensor_shapes(model) == {name: p.shape for name, p in theirs.named_parameters()}
    theirs.config.save_pretrained(tmp_path)
    assert spec(tmp_path) == model


@pytest.mark.parametrize("name", SMALL)
def test_flops_agree_with_torchs_counter(spec, build, name):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    model, batch, seq_len = spec(SMALL[name]), 2, 11
    theirs = build("cpu", attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        theirs(torch.randint(model.vocab, (batch, seq_len))).logits.sum().backward()

    # torch also counts the routers, and the rotary angles where they are a matrix product.
    counted, ours = counter.get_total_flops(), counts.flops_per_token(model, seq_len, "full")
    for module, operations in counter.get_flop_counts().items():
        counted -= sum(operations.values()) if module.endswith("rotary_emb") else 0
    if experts := model.experts:
        ours += 6 * (model.layers - experts.dense_layers) * experts.count * model.hidden
    assert counted == ours * batch * seq_len


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 500.0},
        {
            "rope_scaling": {"rope_type": "llama3", "factor": 8.0}
            | {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
        },
    ],
)
def test_rotary_frequencies(spec, build, rope):
    model = spec(LLAMA | {"head_dim": 32} | rope)
    expected = build("cpu").model.rotary_emb.inv_freq
    np.testing.assert_allclose(rope_frequencies(model), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["gpt2", "llama-tied", "qwen2"])
def test_a_sharded_bf16_checkpoint_that_transformers_saved(spec, build, tmp_path, name):
    model, theirs = spec(SMALL[name]), build("cpu").bfloat16()
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    weights = open_weights(pretrained(model), model)
    for key, parameter in theirs.named_parameters():
        assert np.array_equal(weights.tensor(key), parameter.detach().float())
