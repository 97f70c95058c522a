"""Measured GPU runs as workloads: those in `../shared/samples/measured`, and published ones."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

from bench_specs import Workload
from corecli.estimate.cluster import GIB, Cluster, find_cluster
from corecli.estimate.filling import Filling
from corecli.estimate.step import Estimate
from corecli.workload.resolve import resolve

LLAMA_13B = {"name": "llama-13b", "family": "llama", "vocab": 128_000, "hidden": 5120}
LLAMA_13B |= {"ffn": 13_824, "layers": 40, "heads": 40, "max_positions": 8192}

# Korthikanti et al., arXiv 2205.05198, table 5: layers, hidden, heads, pp, vpp, the micro-batch,
# the batch, and the seconds with full recomputation and with selective plus sequence parallelism.
GPT_RUNS = {
    "22B": (48, 6144, 64, 1, 1, 4, 4, 1.42, 1.10),
    "175B": (96, 12_288, 96, 8, 3, 1, 64, 18.13, 13.75),
    "530B": (105, 20_480, 128, 35, 3, 1, 280, 49.05, 37.83),
    "1T": (128, 25_600, 160, 64, 1, 1, 512, 94.42, 71.49),
}
# The README of foundation-model-stack/fms-fsdp, for Llama 2 on 128 A100s: layers, hidden, heads,
# KV heads, the MLP's width, the strategy, recomputation, the micro-batch, and tokens/s per device.
FSDP_RUNS = {
    "7B": (32, 4096, 32, 32, 11_008, "hsdp", "none", 2, 3760),
    "13B": (40, 5120, 40, 40, 13_824, "hsdp", "none", 1, 1700),
    "34B": (48, 8192, 64, 8, 22_016, "fsdp2", "full", 8, 772),
    "70B": (80, 8192, 64, 8, 28_672, "fsdp2", "full", 6, 380),
}


@dataclass(frozen=True)
class Row:
    workload: Workload
    cluster: Cluster
    group: str
    """The rows that are left out of a fit together."""
    seconds: float
    peak_bytes: float | None = None
    filling: Filling | None = None
    """Where the rows of a batch are packed with samples."""

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.workload, self.cluster, measured_filling=self.filling)


def b200_rows(folder: Path) -> list[Row]:
    """A group is a model's parallel setting, at every batch and length."""
    cluster = replace(find_cluster("NVIDIA B200"), sequence_parallel=True, overlap=False)
    rows = []
    for row in read_table(folder / "b200_megatron.csv"):
        model = {"name": row["model"], "layers": int(row["layers"]), "mtp_layers": 0}
        if row["model"] == "deepseek-v3":
            model["experts"] = {"dense_layers": 1}
        axes = {axis: int(row[axis]) for axis in ("tp", "cp", "pp", "dp", "ep")}
        batch = {"micro_batch": 1, "global_batch": int(row["micro_batches"]) * axes["dp"]}
        request = {"model": model, "precision": "bf16", "seq_len": int(row["seq_len"])}
        group = " ".join([row["model"], *(f"{a} {size}" for a, size in axes.items() if size > 1)])
        measured = (float(row["step_seconds"]), float(row["peak_allocated_gib"]) * GIB)
        rows.append(Row(resolve(request | axes | batch, "megatron"), cluster, group, *measured))
    return rows


def a100_rows(folder: Path) -> list[Row]:
    """A group is a sweep. Megatron stands in for the authors' own trainer."""
    cluster = find_cluster("NVIDIA A100-SXM4-80GB")
    rows = []
    for row in read_table(folder / "a100_llama13b.csv"):
        keys = {k: int(row[k]) for k in ("seq_len", "global_batch", "micro_batch", "tp", "pp")}
        keys["dp"] = int(row["devices"]) // (keys["tp"] * keys["pp"])
        request = {"model": LLAMA_13B, "plugins": {"megatron": {"reduce_dtype": "bf16"}}, **keys}
        workload = resolve(request | {"precision": "bf16"}, "megatron")
        own = replace(cluster, sequence_parallel=row["sequence_parallel"] == "true")
        group = f"{row['devices']} devices, sequence {row['seq_len']}"
        rows.append(Row(workload, own, group, float(row["step_seconds"])))
    return rows


def gpt_rows() -> list[Row]:
    """Megatron on A100s, before flash attention. A group is a model."""
    cluster = find_cluster("NVIDIA A100-SXM4-80GB")
    rows = []
    for name, (layers, hidden, heads, pp, vpp, size, batch, *seconds) in GPT_RUNS.items():
        model = {"name": name, "family": "gpt2", "vocab": 51_200, "max_positions": 2048}
        model |= {"layers": layers, "hidden": hidden, "heads": heads}
        request = {"model": model, "precision": "bf16", "seq_len": 2048, "global_batch": batch}
        request |= {"tp": 8, "pp": pp, "vpp": vpp, "micro_batch": size}
        for recompute, measured in zip(("full", "selective"), seconds, strict=True):
            options = {"attention": "unfused", "sequence_parallel": recompute == "selective"}
            keys = request | {"recompute": recompute, "plugins": {"megatron": options}}
            rows.append(Row(resolve(keys, "megatron"), cluster, f"GPT {name}", float(measured)))
    return rows


def fsdp_rows() -> list[Row]:
    """FSDP2 stands in for the FSDP1 of those runs."""
    cluster = find_cluster("NVIDIA A100-SXM4-80GB")
    rows = []
    for name, (*shape, strategy, recompute, size, rate) in FSDP_RUNS.items():
        model = {"name": name, "family": "llama", "vocab": 32_000, "max_positions": 4096}
        model |= zip(("layers", "hidden", "heads", "kv_heads", "ffn"), shape, strict=True)
        options = {"strategy": strategy, "reduce_dtype": "bf16", "compile": False}
        options |= {"shard_size": 8} if strategy == "hsdp" else {}
        request = {"model": model, "precision": "bf16", "seq_len": 4096, "recompute": recompute}
        request |= {"dp": 128, "micro_batch": size, "global_batch": 128 * size}
        workload = resolve(request | {"plugins": {"fsdp": options}}, "fsdp")
        rows.append(Row(workload, cluster, f"Llama 2 {name}", size * 4096 / rate))
    return rows


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
