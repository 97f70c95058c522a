"""From a config's keys to transformers' own model, on the meta device.

Classes come from transformers' own tables, so no code from a model's repository can run.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bench_specs.errors import UnsupportedError


def _hide_torchao() -> None:
    """transformers imports torchao wherever that is installed, which takes seconds.

    It looks only once, so torchao is hidden only for that moment.
    """
    if "torchao" not in sys.modules:
        sys.modules["torchao"] = None  # type: ignore[assignment]
        transformers.utils.import_utils.is_torchao_available()
        del sys.modules["torchao"]


_hide_torchao()

from transformers import PreTrainedModel  # noqa: E402  # It would import torchao.


def make_config(keys: dict[str, Any]) -> Any:
    named = {key: value for key, value in copy.deepcopy(keys).items() if key != "model_type"}
    return transformers.CONFIG_MAPPING[keys["model_type"]](**named)


def model_class(config: Any) -> Any:
    """A multimodal model's class for text alone may be listed under the whole model's config."""
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in classes:
        return classes[type(config)]
    whole = config.model_type.removesuffix("_text_model")
    if whole in transformers.CONFIG_MAPPING:
        found: Any = classes.get(transformers.CONFIG_MAPPING[whole], None)
        if found and found.config_class is type(config):
            return found
    raise UnsupportedError(
        f"transformers has no causal language model of the type {config.model_type}"
    )


def build(keys: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """It has the attention and the experts' kernels that transformers chooses by default."""
    config = make_config(keys)
    with torch.device("meta"):
        return model_class(config)._from_config(config, dtype=dtype).train()


def logits_of(model: Any, tokens: Tensor) -> Tensor:
    """No mask is needed, since attention is causal and padding is on the right."""
    logits: Tensor = model(input_ids=tokens, use_cache=False).logits
    return logits


def layer_list(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of layers and its name, whatever the architecture calls it."""
    named: list[tuple[str, nn.Module]] = list(model.named_modules())
    lists = [(name, each) for name, each in named if isinstance(each, nn.ModuleList)]
    if not lists:
        raise UnsupportedError("transformers' class has no list of layers")
    return max(lists, key=lambda each: sum(weight.numel() for weight in each[1].parameters()))


def hidden_states(output: Any) -> Tensor:
    """Of what a layer returns."""
    states: Tensor = output if isinstance(output, Tensor) else output[0]
    return states


def with_initializers(model: Any, owner: Any = None) -> Iterator[tuple[nn.Module, Any]]:
    """Each module with the rule that initialises it, in transformers' order: children first."""
    owner = model if isinstance(model, PreTrainedModel) else owner
    for child in model.children():
        yield from with_initializers(child, owner)
    yield model, owner._init_weights


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, last = name.rpartition(".")
    setattr(model.get_submodule(path), last, tensor)


def tied_names(model: nn.Module) -> dict[str, str]:
    """Each further name of a shared parameter, with its first."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in every if name != first[parameter]}


def tie(model: nn.Module, ties: dict[str, str]) -> None:
    """Restore what `tied_names` found. Whatever replaces parameters undoes it."""
    for name, first in ties.items():
        set_tensor(model, name, model.get_parameter(first))


@torch.no_grad()
def make_buffers(model: Any) -> dict[str, Tensor]:
    """Give the buffers, such as RoPE's frequencies, their values on the CPU, and return them.

    The parameters must still be on the meta device, where the model's rules leave them alone.
    """
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        set_tensor(model, name, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for module, initialize in with_initializers(model):
            if next(module.buffers(), None) is not None:
                initialize(module)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for name, buffer in buffers.items():
        # DeepSeek-V4's table of each token's experts starts as zeros, which would use only one.
        if name.endswith(".tid2eid"):
            experts = model.config.n_routed_experts
            buffer.copy_(torch.arange(buffer.numel()).view_as(buffer) % experts)
    return buffers
