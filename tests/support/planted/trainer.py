"""The planted trainer's step. The bugs of the model itself are in model.py."""

import torch
from torch.nn import functional
from torch.optim.adamw import adamw  # The optimizer classes import torch._dynamo, which is slow.

from bench_specs import Built, StepOutput
from bench_specs.torch_support import sum_of_squares

from .model import Model


def norm(tensors):
    return sum_of_squares(tensors, torch.device("cpu")).sqrt().item()


class PlantedTrainer:
    def __init__(self, workload, options, weights):
        self.workload, self.options = workload, options
        self.named = {
            name: torch.from_numpy(weights.tensor(name)).requires_grad_() for name in weights.shapes
        }
        self.tensors = list(self.named.values())
        self.state = [
            (torch.zeros_like(tensor), torch.zeros_like(tensor), torch.zeros(()))
            for tensor in self.tensors
        ]
        self.previous = None

    def describe(self):
        return Built(
            world_size=1,
            layers=list(range(self.workload.model.layers)),
            parameters=sum(tensor.numel() for tensor in self.tensors),
        )

    def place(self, batch):
        return torch.from_numpy(batch.inputs), torch.from_numpy(batch.labels)

    def train_step(self, batches, lr, loss_tokens):
        bug = self.options.bug
        (old_batches, old_lr), self.previous = self.previous or (batches, lr), (batches, lr)
        total = 0.0
        for inputs, labels in old_batches if bug == "data_shifted" else batches:
            logits = self.logits(inputs).flatten(0, 1)
            loss = functional.cross_entropy(logits.float(), labels.flatten(), reduction="sum")
            loss = loss / loss_tokens
            (loss * (len(batches) if bug == "unaveraged_gradients" else 1)).backward()
            total += loss.item()
        gradients = [tensor.grad for tensor in self.tensors if tensor.grad is not None]
        grad_norm, clip = norm(gradients), self.workload.optimizer.clip
        if 0 < clip < grad_norm and bug != "no_clipping":
            for gradient in gradients:
                gradient.mul_(clip / (grad_norm + 1e-6))
        self.update(old_lr if bug == "rate_shifted" else lr)
        return StepOutput(total, grad_norm)

    def logits(self, inputs):
        tensors, bf16 = self.named, self.workload.precision == "bf16"
        if bf16 and self.options.bf16 == "whole":
            tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        with torch.autocast("cpu", enabled=bf16 and self.options.bf16 == "autocast"):
            return Model(self.workload.model, tensors, self.options).logits(inputs)

    @torch.no_grad()
    def update(self, lr):
        spec, bug = self.workload.optimizer, self.options.bug
        for tensor, (mean, square, count) in zip(self.tensors, self.state, strict=True):
            if tensor.grad is None:
                continue
            if spec.name == "sgd":
                tensor.sub_(tensor.grad, alpha=lr)
                tensor.grad = None
                continue
            decayed = bug != "no_decay" and (tensor.ndim == 2 or bug == "decay_on_norms")
            adamw(
                *([tensor], [tensor.grad], [mean], [square], [], [count]),
                fused=self.options.adam == "fused",
                lr=lr,
                beta1=spec.betas[0],
                beta2=spec.betas[1],
                eps=1e-6 if bug == "adam_eps" else spec.eps,
                weight_decay=spec.weight_decay if decayed else 0.0,
                amsgrad=False,
                maximize=False,
            )
            tensor.grad = None

    def param_norm(self):
        return norm(self.tensors)

    def barrier(self):
        """There is one rank."""

    def close(self):
        """There is no process group."""
