"""`python -m tools.references`: train the test kit's reference curves again, with transformers."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from bench_specs import ModelSpec, Workload
from bench_specs.testing import references
from corecli.data.dataset import open_dataset
from corecli.data.prepare import prepare_data
from corecli.models.seeded import SeededWeights
from corecli.workload.file import read_workload_file
from corecli.workload.resolve import resolve
from tests.support import oracle_loop
from tests.support.oracle import Work

_SIGNALS = ("step", "loss", "grad_norm", "param_norm", "eval_loss")


def _config(model: ModelSpec) -> dict[str, Any]:
    config = {"model_type": model.family, "vocab_size": model.vocab, "hidden_size": model.hidden}
    config |= {"num_hidden_layers": model.layers, "num_attention_heads": model.heads}
    config |= {"max_position_embeddings": model.max_positions, "tie_word_embeddings": model.tied}
    if model.family == "gpt2":
        return config | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    shape = {"num_key_value_heads": model.kv_heads, "intermediate_size": model.ffn}
    return config | shape | {"rms_norm_eps": model.norm_eps}


def _tokens(workload: Workload, held_out: bool, path: Path) -> Path:
    samples = workload.global_batch * (1 if held_out else workload.steps)
    batch = open_dataset(prepare_data(workload, held_out)).read(0, samples).batch
    np.save(path, np.append(batch.inputs, batch.labels[-1, -1]))
    return path


def train(name: str) -> list[dict[str, float]]:
    """bench supplies the initial weights and the tokens, and nothing else."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workload = resolve(read_workload_file(references.write_workload(name, folder)))
        weights = SeededWeights(workload.model, workload.seed)
        tensors = {each: np.ascontiguousarray(weights.tensor(each)) for each in weights.shapes}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(_config(workload.model)))
        data, held_out = Path(workload.data), None
        if not data.is_file():
            data = _tokens(workload, False, folder / "tokens.npy")
            held_out = _tokens(workload, True, folder / "held-out.npy")
        sizes = (workload.steps, workload.seq_len, workload.global_batch, workload.skip)
        work = Work(scratch, workload.optimizer.to_dict(), "", *sizes)
        steps = oracle_loop.train(work, scratch, data, held_out)["steps"]
    return [{key: round(step[key], 8) for key in _SIGNALS if key in step} for step in steps]


if __name__ == "__main__":
    curves = [
        f'"{name}": [\n' + ",\n".join(map(json.dumps, train(name))) + "\n]"
        for name in references.WORKLOADS
    ]
    references.CURVES_FILE.write_text("{\n" + ",\n".join(curves) + "\n}\n")
