"""A plain transformers training loop. It imports nothing of bench's."""

import json
import math
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support.oracle_routing import Routers


def save_checkpoint(config, folder):
    """Norms and biases are random too: ones and zeros would hide a wrong weight mapping."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(mean=float(is_gain), std=0.1)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.05)
    model.save_pretrained(folder)


def add_adapter(model, config, folder):
    """The one in `folder`, or a new one whose B is random, as zeros would hide a wrong mapping."""
    import peft

    if Path(folder, "adapter_model.safetensors").exists():
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **config)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(folder)
    return model


def train(work, model_name, data, held_out):
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    if work.lora:
        model = add_adapter(model, work.lora, f"{model_name}-adapter")
    model.eval()  # No dropout.
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    spec = work.optimizer
    optimizer = make_optimizer(parameters, spec)
    samples = read_samples(data, work.seq_len, model_name)
    routers = Routers(model, work.balanced)
    steps = []
    trained = 0
    for step in range(1, work.steps + 1):
        row = {"step": step}
        if step not in work.skipped:
            trained += 1
            batch = samples[(step - 1) * work.global_batch : step * work.global_batch]
            assert len(batch) == work.global_batch
            loss = mean_loss(model, batch, work.softmax == "float64")
            if routers.seen and work.data != "padded":  # bench routes its padding too.
                row["expert_imbalance"] = routers.imbalance()
            if work.aux_loss:
                balancing_loss = routers.balancing_loss()
                row["aux_loss"] = balancing_loss.item()
            (loss + work.aux_loss * balancing_loss if work.aux_loss else loss).backward()
            grad_norm = norm(p.grad for p in parameters)
            lr = rate(spec, trained, work.steps)
            if spec["clip"]:
                assert trained > 1 or grad_norm > spec["clip"], "clipping would go untested"
                torch.nn.utils.clip_grads_with_norm_(
                    parameters, spec["clip"], torch.tensor(grad_norm)
                )
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
            row |= {"loss": loss.item(), "grad_norm": grad_norm, "param_norm": norm(parameters)}
            row |= {"lr": lr, "tokens": sum(len(ids) - 1 for ids, _ in batch)}
        if held_out:
            with torch.no_grad():
                loss = mean_loss(model, read_samples(held_out, work.seq_len, model_name))
            row["eval_loss"] = loss.item()
        steps.append(row)
    return {"steps": steps, "tensors": {name: p.shape for name, p in model.named_parameters()}}


def make_optimizer(parameters, spec):
    if spec["name"] == "sgd":
        return torch.optim.SGD(parameters)
    if spec.get("decay_all"):
        return torch.optim.AdamW(parameters, 0, spec["betas"], spec["eps"], spec["weight_decay"])
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": spec["weight_decay"]},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=spec["betas"], eps=spec["eps"])


def rate(spec, trained, steps):
    """The rate of the `trained`th update, counted from 1."""
    if spec["schedule"] == "constant":
        return spec["lr"]
    if trained <= spec["warmup_steps"]:
        return spec["lr"] * trained / spec["warmup_steps"]
    gone = (trained - spec["warmup_steps"]) / (steps - spec["warmup_steps"])
    left = {"linear": 1 - gone, "cosine": math.cos(gone * math.pi / 2) ** 2}[spec["schedule"]]
    return spec["min_lr"] + (spec["lr"] - spec["min_lr"]) * left


def read_samples(path, seq_len, model_name):
    """Each sample's ids, and labels aligned with them."""
    if path.suffix == ".jsonl":
        lines = map(json.loads, path.read_text().splitlines())
        return [(line["input_ids"], line["labels"]) for line in lines]
    if path.suffix == ".npy":
        tokens = np.load(path).tolist()
    else:
        tokenizer = AutoTokenizer.from_pretrained(model_name)
        tokens = tokenizer(path.read_text(), add_special_tokens=False)["input_ids"]
    starts = range(0, len(tokens) - seq_len, seq_len)
    return [(tokens[start : start + seq_len + 1],) * 2 for start in starts]


def mean_loss(model, batch, exact=False):
    def padded(rows, value):
        return pad_sequence([torch.tensor(row) for row in rows], True, value)

    inputs = padded([ids[:-1] for ids, _ in batch], -1)
    logits = model(input_ids=inputs.clamp(min=0), attention_mask=inputs >= 0).logits
    labels = padded([labels[1:] for _, labels in batch], -100)
    logits = logits.double() if exact else logits
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def norm(tensors):
    """In float64, as torch's own is inexact on large tensors."""
    return math.sqrt(sum(tensor.detach().double().square().sum().item() for tensor in tensors))
