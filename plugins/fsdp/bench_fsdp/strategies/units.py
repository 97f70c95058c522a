"""Which modules FSDP gathers as units of their own. The rest stays with the root."""

from torch import nn

from bench_fsdp.model import Transformer
from bench_fsdp.options import FsdpOptions


def choose_units(model: Transformer, options: FsdpOptions) -> list[nn.Module]:
    """Inner units come before those that hold them, and otherwise in the forward pass's order."""
    # A tied weight has two users, so it can only live in the root.
    ends = [model.tok_embeddings, model.lm_head]
    candidates = [ends[0], *model.layers.values(), ends[1]]
    modules = [m for m in candidates if m is not None and not (model.tied and m in ends)]
    if options.wrap == "layer":
        return modules
    units: list[nn.Module] = []

    def unclaimed(module: nn.Module) -> int:
        """The module's parameters that are in no unit, once it has been made one if it is due."""
        count = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        count += sum(unclaimed(child) for child in module.children())
        if count < options.min_params:
            return count
        units.append(module)
        return 0

    for module in modules:
        unclaimed(module)
    return units
