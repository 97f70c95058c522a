"""The rows of `published.csv` and `out_of_memory.csv`, described with bench's own keys alone.

What bench has no key for is left out of the description: Adam's moments in bf16, attention in fp8,
offloaded activations, torch's asynchronous tp, and a chunked loss.
"""

import math
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench_specs import Workload
from benchmarks.measured_tables import Row, read_table
from corecli.estimate.cluster import GIB, find_cluster
from corecli.estimate.filling import Filling
from corecli.estimate.planning import TIME_COST, plan_for_run
from corecli.estimate.step import Estimate
from corecli.workload.request import merged, parse_assignment
from corecli.workload.resolve import resolve

_LLAMA_2 = {"name": "llama2-7b", "kv_heads": 8}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-235B-A22B": {"name": "qwen3-30b-a3b", "hidden": 4096, "layers": 94, "heads": 64}
    | {"experts": {"ffn": 1536}},
    "Qwen/Qwen2.5-32B-Instruct": {"name": "qwen2.5-7b", "hidden": 5120, "layers": 64, "heads": 40}
    | {"kv_heads": 8, "ffn": 27_648},
    "mistralai/Mixtral-8x22B-v0.1": {"name": "mixtral-8x7b", "hidden": 6144, "layers": 56}
    | {"heads": 48, "ffn": 16_384, "experts": {"ffn": 16_384}},
    "moonshotai/Kimi-K2-Base": {"name": "deepseek-v3", "vocab": 163_840, "heads": 64}
    | {"mtp_layers": 0, "experts": {"count": 384, "dense_layers": 1}}
    | {"experts.groups": 1, "experts.active_groups": 1},
    "moonshotai/Moonlight-16B-A3B": {"name": "deepseek-v3", "vocab": 163_840, "hidden": 2048}
    | {"layers": 27, "heads": 16, "ffn": 11_264, "mtp_layers": 0, "latent_attention.q_rank": None}
    | {"experts": {"count": 64, "active": 6, "ffn": 1408, "shared": 2, "dense_layers": 1}}
    | {"experts.groups": 1, "experts.active_groups": 1},
    "meta-llama/Llama-2-13b-hf": _LLAMA_2
    | {"hidden": 5120, "layers": 40, "heads": 40, "kv_heads": 40, "ffn": 13_824},
    "meta-llama/Llama-2-70b-hf": _LLAMA_2
    | {"hidden": 8192, "layers": 80, "heads": 64, "ffn": 28_672},
}
"""Those that have no preset, as changes to one."""
META_BOARD = "H100 96GB HBM2e"
"""It is described by the file beside the table, whose guessed efficiencies are used as they are."""
_LONGEST_SEQUENCE = 2**18
_PACKED_SAMPLE = 200
"""NVIDIA's recipes for fine-tuning pack SQuAD, whose samples have roughly so many tokens."""


def published_rows(folder: Path) -> tuple[list[Row], Counter[str]]:
    """The rows, and how many were left out for each reason."""
    rows = []
    left_out: Counter[str] = Counter()
    for cells in read_table(folder / "published.csv"):
        other = dict(pair.split("=", 1) for pair in cells["other"].split("; "))
        if reason := _why_left_out(cells, other):
            left_out[reason] += 1
            continue
        device = cells["device"]
        cluster = find_cluster(str(folder / "h100-96gb.toml") if device == META_BOARD else device)
        cluster = replace(cluster, devices_per_node=int(cells["devices_per_node"]))
        framework = "fsdp" if "torch_fsdp2" in other else cells["framework"]
        options = (_megatron if framework == "megatron" else _fsdp)(cells, other)
        request = merged({"plugins": {framework: options}}, _keys(cells, other))
        model = cells["model"].rpartition("/")[2]
        memory = float(cells["memory_gib"]) * GIB if cells["memory_gib"] else None
        workload = resolve(request, framework)
        if workload.model.mtp_layers and workload.pp > 1 and not workload.layout:
            # The table gives no layout, but no expert would leave MTP's stage as long as the rest.
            by_time = workload.model_copy(update={"layout_cost": TIME_COST})
            workload = workload.model_copy(update={"layout": plan_for_run(by_time, cluster)[0]})
        filling = _packed(workload) if "packed" in other else None
        rows.append(Row(workload, cluster, model, float(cells["step_seconds"]), memory, filling))
    return rows, left_out


def out_of_memory_reports(folder: Path) -> list[tuple[Estimate, bool]]:
    """Each user's setting, and whether it ran out."""
    reports = []
    for cells in read_table(folder / "out_of_memory.csv"):
        words = shlex.split(cells["flags"])
        request: dict[str, Any] = {}
        for flag, value in zip(words[::2], words[1::2], strict=True):
            key = "framework" if flag == "-f" else flag.removeprefix("--").replace("-", "_")
            setting = value if key == "set" else f"{key}={value}"
            request = merged(request, dict([parse_assignment(flag, setting)]))
        workload = resolve(request, request["frameworks"])
        estimate = Estimate(workload, find_cluster(workload.device_name))
        reports.append((estimate, cells["reported"] == "oom"))
    return reports


def _packed(workload: Workload) -> Filling:
    """The table's batch counts full rows."""
    rows = workload.global_batch
    return Filling(rows * workload.seq_len, _PACKED_SAMPLE, packed_rows=(rows,))


def _why_left_out(cells: dict[str, str], other: dict[str, str]) -> str | None:
    reasons = {
        "its source is in doubt": "doubt" in other,
        "NVFP4": cells["precision"] == "nvfp4",
        "Megatron's own FSDP": "megatron_fsdp" in other,
        "DeepEP outside Megatron": cells["framework"] == "fsdp" and bool(cells["dispatcher"]),
        "recomputation of some layers only": cells["recompute"].startswith("layers:"),
        "weight gradients in bf16 under fp8": other.get("fp8_recipe") == "rowwise_with_gw_hp",
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _keys(cells: dict[str, str], other: dict[str, str]) -> dict[str, Any]:
    counts = ("seq_len", "global_batch", "micro_batch", "tp", "pp", "vpp", "cp", "ep")
    keys: dict[str, Any] = {key: int(cells[key]) for key in counts}
    keys["dp"] = int(cells["devices"]) // math.prod(keys[axis] for axis in ("tp", "cp", "pp"))
    keys["model"] = MODELS.get(cells["model"], cells["model"])
    keys["model.max_positions"] = _LONGEST_SEQUENCE
    keys |= {key: int(value) for key, value in other.items() if key.startswith("model.")}
    keys |= {key: value for key, value in other.items() if key.startswith("lora.")}
    if "lora.rank" in keys:
        keys["lora.rank"] = int(keys["lora.rank"])
    if other.get("gradient_clip") == "off":
        keys["optimizer.clip"] = 0
    recompute = cells["recompute"].replace("-", "_")
    keys["recompute"] = "none" if recompute.startswith("modules:") else recompute
    keys["precision"] = "bf16" if cells["precision"] == "bf16" else "fp8"
    if cells["precision"] != "bf16":
        recipe = "mxfp8" if cells["precision"] == "mxfp8" else other.get("fp8_recipe", "delayed")
        keys["fp8.recipe"] = recipe
        keys["fp8.parameters"] = "fp8_params" in other or "fp8_all_gather" in other
    keys["layout"] = other.get("layout") or _layout(cells, other)
    return keys


def _layout(cells: dict[str, str], other: dict[str, str]) -> str | None:
    stages = int(cells["pp"]) * int(cells["vpp"])
    if "stage_layers" in other:
        first, middle, last = (each.split()[1] for each in other["stage_layers"].split(", "))
        return ",".join([first, *[middle] * (stages - 2), last])
    if "embedding_and_loss_count_as_layers" in other and stages > 1:
        layers = resolve(merged({}, {"model": MODELS.get(cells["model"], cells["model"])})).model
        each = (layers.layers + 2) // stages
        return f"E{'t' * (each - 1)}|{('t' * each + '|') * (stages - 2)}{'t' * (each - 1)}L"
    return None


def _megatron(cells: dict[str, str], other: dict[str, str]) -> dict[str, Any]:
    kind, _, modules = cells["recompute"].partition(":")
    return {
        "recompute_modules": modules.split("+") if kind == "modules" else [],
        "sequence_parallel": cells["tp"] != "1",
        "reduce_dtype": cells["gradient_dtype"],
        "tp_comm_overlap": cells["tp_overlap"] == "true",
        "token_dispatcher": cells["dispatcher"] or None,
        "overlap_experts": "ep_overlap" in other,
        "cuda_graphs": "cuda_graphs" in other,
        "overlap_grad_reduce": False if "grad_reduce_overlap" in other else None,
    }


def _fsdp(cells: dict[str, str], other: dict[str, str]) -> dict[str, Any]:
    return {
        "sequence_parallel": cells["tp"] != "1" and other.get("sequence_parallel") != "false",
        "compile": "compile" in other,
        "reshard_after_forward": False if "reshard_after_forward" in other else None,
    }
