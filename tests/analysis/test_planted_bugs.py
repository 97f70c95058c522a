"""The same-work check can fail: each planted bug is a mismatch, and no honest variation is."""

from functools import cache
from pathlib import Path

import pytest

from tests.support.planted import plugin

WORKLOAD = Path(plugin.__file__).with_name("workload.toml")
FAMILIES = ("gpt2", "llama")
HONEST = {
    "micro_batch": ["micro_batch=1"],
    "attention": ["planted.attention=plain"],
    "threads": ["threads=2"],
    "bf16": ["precision=bf16"],
    "reordered": ["micro_batch=8", "planted.attention=plain", "planted.adam=plain"],
}
# The two faintest bugs, the one that the loss alone hides, and the noisiest honest fp32 run.
COVERING = {"erf_gelu", "adam_eps", "unaveraged_gradients", "reordered"}


def rows(names_of):
    return [
        pytest.param(family, name, marks=pytest.mark.slow if covering else pytest.mark.full)
        for family in FAMILIES
        for name in names_of(family)
        for covering in [family == "gpt2" and name in COVERING]
    ]


@pytest.fixture(scope="module")
def compare(bench_in, plugin_path, tmp_path_factory):
    """`compare(family, settings, code)` is the verdict on a run with those settings."""
    bench = bench_in(tmp_path_factory.mktemp("planted")).use(
        plugin_path("planted", plugin.__name__)
    )

    @cache
    def run(family, *settings):
        sets = [f"--set={setting}" for setting in settings]
        return bench.run(WORKLOAD, "-f", "planted", "--model", f"{family}-tiny", *sets)["path"]

    def verdict(family, settings, code, baseline=()):
        paths = run(family, *baseline), run(family, *settings)
        return bench("compare", *paths, "--json", code=code).json["candidates"][0]

    return verdict


@pytest.mark.parametrize(("family", "bug"), rows(plugin.bugs_of))
def test_a_bug_is_a_mismatch(compare, family, bug):
    verdict = compare(family, [f"planted.bug={bug}"], code=3)
    assert verdict["same_work"] == "mismatch"
    assert verdict["mismatch_signal"] in ("loss", "grad_norm", "param_norm")
    assert "speed_ratio" not in verdict


@pytest.mark.parametrize(("family", "variation"), rows(lambda family: HONEST))
def test_an_honest_variation_is_verified(compare, family, variation):
    verdict = compare(family, HONEST[variation], code=0)
    assert (verdict["same_work"], verdict["checked_steps"]) == (
        "verified",
        10 if variation == "bf16" else 20,
    )
    assert verdict["signals"] == ["loss", "grad_norm", "param_norm"]


@pytest.mark.full
@pytest.mark.parametrize("bug", ["no_decay", "decay_on_norms"])
def test_the_parameter_norm_finds_wrong_decay_in_bf16(compare, bug):
    bf16 = ["precision=bf16"]
    verdict = compare("llama", [*bf16, f"planted.bug={bug}"], code=3, baseline=bf16)
    assert verdict["mismatch_signal"] == "param_norm"
