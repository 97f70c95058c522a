"""transformers' own model class, in the place of bench's `Transformer`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn

from bench_specs.errors import BenchError
from bench_specs.kit.any_model import building
from bench_specs.kit.any_model.kinds import expert_count
from bench_specs.kit.any_model.own_configs import config_keys
from bench_specs.kit.torch_packing import Packing
from bench_specs.layout import Stage
from bench_specs.lora import LoraSpec
from bench_specs.tensors import model_tensors, router_biases
from bench_specs.torch_model.balancing import Balancing
from bench_specs.torch_model.context_parallel import SequenceShard
from bench_specs.torch_model.names import find_parameter, is_unstacked
from bench_specs.torch_model.transformer import Transformer, summed_loss
from bench_specs.torch_shards import local_tensor
from bench_specs.torch_support import DTYPES
from bench_specs.weights import Weights
from bench_specs.workload import Workload


class TransformersModel(Transformer):
    """The whole model, with the members through which a trainer shards and watches one."""

    def __init__(self, workload: Workload, stage: Stage, device: torch.device) -> None:
        nn.Module.__init__(self)
        self.workload = workload
        self.stage = stage
        self.device = device
        self.sequence = SequenceShard(workload.seq_len, None)
        self.balancing = Balancing(workload, self.sequence)
        self.autocast = None
        self.on_layer_output = None
        self.loss = summed_loss

        self.library: Any = building.build(config_keys(workload.model))
        self._ties = building.tied_names(self.library)
        self._initial_buffers = building.make_buffers(self.library)
        for name, buffer in self._initial_buffers.items():
            building.set_tensor(self.library, name, buffer.to(device))
        self.tied = bool(self._ties)
        layers = building.layer_list(self.library)[1]
        # These are further names of the library's modules, and so are not registered as children.
        vars(self).update(
            layers=nn.ModuleDict({str(index): layer for index, layer in enumerate(layers)}),
            tok_embeddings=self.library.get_input_embeddings(),
            lm_head=self.library.get_output_embeddings(),
        )
        self._experts = {
            index: module
            for index, layer in enumerate(layers)
            for path, module in layer.named_modules()
            if expert_count(module, path)
        }
        if workload.lora:
            self._add_adapters(workload.lora)
        self._freeze_and_check()
        if workload.recompute == "full":
            older = self.library.gradient_checkpointing_enable
            getattr(self.library, "activation_checkpointing_enable", older)()

    def _add_adapters(self, lora: LoraSpec) -> None:
        import peft

        tensors = model_tensors(self.workload.model).values()
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=cast(int, lora.alpha),
            target_modules=[each.module for each in tensors if each.is_adapted_by(lora)],
            fan_in_fan_out=self.workload.model.family == "gpt2",
        )
        peft.inject_adapter_in_model(config, self.library, low_cpu_mem_usage=True)
        # ZeRO 3 takes a layer's backward pass to have ended when its input's gradient is ready.
        self.library.enable_input_require_grads()

    def _freeze_and_check(self) -> None:
        """Given no gradient, a weight would decay under ZeRO and stay as it is under torch."""
        model = self.workload.model
        for name, parameter in self.named_parameters():
            try:
                tensor = find_parameter(model, name, self.workload.lora).tensor
            except KeyError:
                tensor = None
            is_stack = is_unstacked(model, name)
            if tensor is None or not (is_stack or tensor.shape == parameter.shape):
                raise BenchError(
                    f"this rank's transformers builds {name} otherwise than bench's own did; "
                    "install the same version for both."
                )
            parameter.requires_grad_(not tensor.frozen)
            if tensor.frozen:
                parameter.data = parameter.data.to(DTYPES[self.workload.precision])

    def tie(self) -> None:
        building.tie(self.library, self._ties)

    def load_buffers(self, weights: Weights) -> None:
        """They keep their own dtypes: casting the model would round RoPE's frequencies."""
        model = self.workload.model
        biases = {name: layer for layer, name in router_biases(model).items()}
        for name, initial in self._initial_buffers.items():
            stored = weights.router_bias(biases[name]) if name in biases else weights.buffer(name)
            values = initial if stored is None else torch.from_numpy(stored).to(initial.dtype)
            building.set_tensor(self.library, name, values.to(self.device))

    def forward(self, x: Tensor, labels: Tensor, packing: Packing | None = None) -> Tensor:
        casting = torch.autocast(x.device.type, self.autocast) if self.autocast else nullcontext()
        with casting, self._watching(x):
            logits = building.logits_of(self.library, x)
        return local_tensor(self.loss(logits, labels))

    @contextmanager
    def _watching(self, tokens: Tensor) -> Iterator[None]:
        """The hooks are gone before the backward pass, so recomputation counts nothing twice."""
        with ExitStack() as hooks:
            for index, layer in self.layers.items() if self.on_layer_output else ():
                record = partial(self._show_output, int(index), tokens.shape)
                hooks.enter_context(layer.register_forward_hook(record))
            for number, experts in self._experts.items() if torch.is_grad_enabled() else ():
                count = partial(self._count_routes, number, tokens.shape)
                hooks.enter_context(experts.register_forward_pre_hook(count))
            yield

    def _show_output(
        self, layer: int, batch: torch.Size, _module: nn.Module, _inputs: Any, output: Any
    ) -> None:
        """Where a model has several residual streams, it is their sum."""
        assert self.on_layer_output is not None
        states = building.hidden_states(output).detach()
        if states.shape[:2] != batch and states.shape[1:3] == batch:
            states = states.movedim(0, 2)
        hidden = self.workload.model.hidden
        if states.shape[:2] == batch and states[0, 0].numel() % hidden == 0:
            self.on_layer_output(layer, states.reshape(*batch, -1, hidden).sum(2))

    def _count_routes(self, layer: int, batch: torch.Size, _module: nn.Module, inputs: Any) -> None:
        """Experts that are given every token, as Llama 4's are, do not show the router's choice."""
        experts = self.workload.model.experts
        assert experts is not None
        shape = (batch.numel(), experts.active)
        for each in inputs:
            if isinstance(each, Tensor) and each.shape == shape and not each.is_floating_point():
                chosen = each.reshape(*batch, -1).long()
                choices = chosen.flatten(1)
                counts = choices.new_zeros(len(choices), experts.count)
                counts.scatter_add_(1, choices, torch.ones_like(choices))
                self.balancing.count(layer, counts, chosen)

    def attention_kernel(self) -> str:
        return f"transformers' {self.library.config._attn_implementation}"

    def settings(self) -> dict[str, Any]:
        named = {
            "model_class": type(self.library).__name__,
            "transformers": transformers.__version__,
        }
        if self._experts:
            named["experts"] = f"transformers' {self.library.config._experts_implementation}"
        return named
