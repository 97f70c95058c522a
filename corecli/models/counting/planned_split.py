"""A layer's matrices as transformers' tp plan splits them, and what the ranks then exchange."""

from dataclasses import replace

from bench_specs import ModelSpec, TensorInfo

_OUTPUTS, _INPUTS = 0, 1
_PLAIN_STYLES = {_OUTPUTS: "colwise", _INPUTS: "rowwise"}
"""The plans of bench's own architectures have only these."""
_SUM = 2
"""A sum over the ranks sends as much as two gathers do."""


def split_by_plan(
    model: ModelSpec, layer: int, tensors: list[TensorInfo]
) -> tuple[list[TensorInfo], tuple[float, float]]:
    """The tensors with the plan's `tp_dim`, and a token's gathered values, forward and backward."""
    split = model.trace.layer(layer).split if model.trace else None
    prefix = f"{model.trace.layer_list}.{layer}." if model.trace else ""
    styles = {prefix + name: style for name, style in split.styles} if split else {}
    planned = []
    forward = backward = 0
    for tensor in tensors:
        if len(tensor.shape) != 2 or tensor.expert is not None:
            planned.append(tensor)
            continue
        style = styles.get(tensor.module, "")
        if split is None and tensor.tp_dim is not None:
            style = _PLAIN_STYLES[tensor.tp_dim]
        outputs, inputs = tensor.shape
        tp_dim = None
        if style.startswith("colwise"):
            tp_dim = _OUTPUTS
            forward += outputs * (style == "colwise_gather_output")
            backward += _SUM * inputs
        elif style.startswith("rowwise"):
            tp_dim = _INPUTS
            forward += _SUM * outputs
            backward += inputs * (style == "rowwise_split_input")
        planned.append(replace(tensor, tp_dim=tp_dim))
    return planned, (forward, backward)
