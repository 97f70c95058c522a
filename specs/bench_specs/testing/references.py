"""The reference workloads, and the curves and samples that transformers gave on them."""

import json
import shutil
from functools import cache
from pathlib import Path

from bench_specs.framework import FEATURES
from bench_specs.testing.command import Document

_COMMON = {"steps": 8, "seq_len": 16, "global_batch": 12, "warmup_steps": 1, "threads": 1}
_SHAPE = {"vocab": 257, "hidden": 48, "layers": 6, "max_positions": 32, "init_std": 0.1}
_GPT2 = {"name": "reference-gpt2", "family": "gpt2", "heads": 12, **_SHAPE}
_LLAMA = {"name": "reference-llama", "family": "llama", "heads": 4, "kv_heads": 2, "ffn": 80}
_LLAMA |= _SHAPE
# No value is a default, so a trainer that drops one is found.
_ADAMW = {"name": "adamw", "lr": 3e-3, "betas": [0.85, 0.97], "eps": 1e-5, "weight_decay": 0.2}
_ADAMW |= {"clip": 0.5, "schedule": "cosine", "warmup_steps": 2, "min_lr": 3e-4}

WORKLOADS: dict[str, Document] = {
    "llama": _COMMON | {"model": _LLAMA, "optimizer": _ADAMW},
    "gpt2": _COMMON | {"model": _GPT2, "optimizer": _ADAMW},
    "sgd": _COMMON | {"model": _GPT2, "optimizer": {"name": "sgd", "lr": 0.05, "clip": 0}},
}
_VARIANTS: dict[str, Document] = {
    "skipping": {"skip": [[3, 4]]},
    "padded": {"data": "padded.jsonl"},
    "unclipped": {"optimizer": _ADAMW | {"clip": 1e6}},
}
WORKLOADS |= {
    f"{family} {name}": WORKLOADS[family] | keys
    for family in ("llama", "gpt2")
    for name, keys in _VARIANTS.items()
}
_EXPERTS = {"count": 4, "active": 2, "ffn": 32}
_SIGMOID = _EXPERTS | {"count": 8, "scoring": "sigmoid", "groups": 4, "active_groups": 2}
_LATENT = {"q_rank": 20, "kv_rank": 16, "rope_dim": 4, "value_dim": 10}
_YARN = {"factor": 4.0, "original_max_positions": 8, "beta_fast": 1.0, "beta_slow": 0.25}
# Each has as few other features as a model of transformers' allows.
FEATURE_MODELS: dict[str, Document] = {
    "qk_norm": {"qk_norm": True},
    "sliding_window": {"sliding_window": 5},
    "yarn": {"yarn": _YARN, "rope_theta": 100.0},
    "experts": {"experts": _EXPERTS},
    "dense_layers": {"experts": _EXPERTS | {"dense_layers": 1}, "qk_norm": True},
    "sigmoid_routing": {"experts": _SIGMOID | {"scale": 1.5}},
    "shared_experts": {"experts": _SIGMOID | {"shared": 2}},
    "latent_attention": {"latent_attention": _LATENT, "kv_heads": 4},
}
WORKLOADS |= {
    feature: WORKLOADS["llama"] | {"model": _LLAMA | {"layers": 2} | keys}
    for feature, keys in FEATURE_MODELS.items()
}
_LORA = {"rank": 4, "alpha": 12, "targets": ["q_proj", "v_proj", "down_proj"]}
WORKLOADS["lora"] = WORKLOADS["llama"] | {"model": _LLAMA | {"layers": 2}, "lora": _LORA}
WORKLOADS["lora"]["optimizer"] = _ADAMW | {"clip": 0.1}
WORKLOADS["decay_all"] = WORKLOADS["llama"] | {"model": _LLAMA | {"layers": 2}}
WORKLOADS["decay_all"]["optimizer"] = _ADAMW | {"decay_all": True}
CURVES_FILE = Path(__file__).with_name("references.json")


def write_workload(name: str, folder: Path) -> Path:
    """Its padded samples differ in length, and the first two of each step bear no loss."""
    lines = []
    for sample in range(_COMMON["steps"] * _COMMON["global_batch"]):
        ids = [(7 * sample + 3 * position) % 61 for position in range(4 + sample * 5 % 13)]
        masked = len(ids) if sample % _COMMON["global_batch"] < 2 else 1 + sample % 3
        lines.append(json.dumps({"input_ids": ids, "labels": [-100] * masked + ids[masked:]}))
    (folder / "padded.jsonl").write_text("\n".join([*lines, ""]))
    (file := folder / "workload.json").write_text(json.dumps(WORKLOADS[name]))
    return file


def samples_file(name: str) -> Path | None:
    """The first step's samples, which neither the optimizer nor a later skip changes.

    A feature's workload has only a curve: the feature is all that sets it apart from `llama`.
    """
    if name in FEATURES:
        return None
    family = WORKLOADS[name]["model"]["family"]
    data = "padded" if "data" in WORKLOADS[name] else "synthetic"
    return Path(__file__).with_name("reference_samples") / f"{family}-{data}.npz"


def write_result(name: str, like: Document, folder: Path) -> Path:
    """transformers' run as a result folder, which `bench compare` takes as `like`'s baseline."""
    path = folder / "transformers"
    path.mkdir(exist_ok=True)
    result = {key: like[key] for key in ("created", "work", "work_id")}
    result |= {"run_id": "transformers", "status": "ok", "framework": {"name": "transformers"}}
    result["workload"] = like["workload"] | {"precision": "fp32"}
    (path / "result.json").write_text(json.dumps(result))
    steps = (step | {"skipped": "loss" not in step} for step in curve(name))
    (path / "steps.jsonl").write_text("".join(f"{json.dumps(step)}\n" for step in steps))
    if samples := samples_file(name):
        shutil.copyfile(samples, path / "samples.npz")
    return path


@cache
def curve(name: str) -> list[Document]:
    steps: list[Document] = json.loads(CURVES_FILE.read_text())[name]
    return steps
