"""The docs' reference tables, from the code that they describe."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from pydantic import BaseModel

from bench_specs import (
    FEATURES,
    MODES,
    LoraSpec,
    ModelSpec,
    OptimizerSpec,
    Support,
    Workload,
    hooks,
)
from bench_specs.fp8 import Fp8Spec
from bench_specs.model import Experts
from bench_specs.precision import PRECISIONS
from corecli.plugins.catalog import field_entries
from corecli.plugins.manager import first_party_frameworks, get_plugins
from corecli.same_work.tolerances import curve_limits

_SHARED_MODES = {
    "sharded": "optimizer state sharded over dp",
    "sharded_gradients": "gradients sharded too",
    "sharded_parameters": "weights sharded too",
    "sequence_parallel": "sequence parallel",
    "overlap": "overlap that can be switched on",
    "cpu_offload": "CPU offload",
    "compile": "compilation",
    "fsdp1_cpu_offload": "CPU offload under FSDP1",
    "transformer_engine": "Transformer Engine",
}


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _keys(model: type[BaseModel], prefix: str = "") -> str:
    rows = []
    for entry in field_entries(model, prefix):
        if entry.meaning:
            # A default that depends on other keys is given in words, at the end of the meaning.
            meaning, _, in_words = entry.meaning.partition(" Default: ")
            default = in_words.removesuffix(".") or entry.default_text
            rows.append((f"`{entry.key}`", entry.type, default, meaning))
    return _table(("Key", "Type", "Default", "Meaning"), rows)


def _modes() -> str:
    """Modes that every framework supports alike share a row."""
    frameworks = [get_plugins().framework(name) for name in first_party_frameworks()]
    labels = MODES | FEATURES | _SHARED_MODES
    for framework in frameworks:
        labels |= {m: m.replace("_", " ") for m in framework.modes if m not in labels}
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for mode, label in labels.items():
        alike[tuple(_where(framework.modes.get(mode)) for framework in frameworks)].append(label)
    rows = (("; ".join(names), *support) for support, names in alike.items())
    return _table(("Modes", *(framework.name for framework in frameworks)), rows)


def _where(support: Support | None) -> str:
    if support is None or (support.no_cpu and support.no_gpu):
        return "no"
    return "GPU" if support.no_cpu else "CPU" if support.no_gpu else "yes"


def _tolerances() -> str:
    def limit(first: float, power: float) -> str:
        return f"{first:g}" + {0: "", 0.5: " × √n", 1: " × n", 2: " × n²"}.get(
            power, f" × n^{power}"
        )

    kinds = (kind for precision in PRECISIONS for kind in curve_limits(precision).items())
    rows = ((kind, *(limit(*each) for each in limits)) for kind, limits in kinds)
    return _table(("Precision and model", "Loss", "Gradient norm", "Parameter norm"), rows)


def _sample_limits() -> str:
    kinds = {}
    for name, arithmetic in PRECISIONS.items():
        kinds[name] = arithmetic.limits.seeded_samples
        kinds[f"{name}, pretrained"] = arithmetic.limits.pretrained_samples
    rows = ((kind, *(f"{each:g}" for each in limits)) for kind, limits in kinds.items())
    headers = ("Precision", "Output", "Median", "Tensor", "Size", "Norm", "Flips", "Widening")
    return _table(headers, rows)


def _hooks() -> str:
    return _table(
        ("Hook", "What it gives"),
        (
            (f"`{name}({', '.join(inspect.signature(hook).parameters)})`", _summary(hook.__doc__))
            for name, hook in vars(hooks).items()
            if name.startswith("bench_")
        ),
    )


def _summary(text: str) -> str:
    """The first sentence."""
    return re.split(r"(?<=\.) ", " ".join(text.split()))[0]


TABLES: dict[str, Callable[[], str]] = {
    "workload keys": lambda: _keys(Workload),
    "optimizer keys": lambda: _keys(OptimizerSpec, "optimizer."),
    "fp8 keys": lambda: _keys(Fp8Spec, "fp8."),
    "lora keys": lambda: _keys(LoraSpec, "lora."),
    "model keys": lambda: _keys(ModelSpec, "model."),
    "expert keys": lambda: _keys(Experts, "model.experts."),
    "modes": _modes,
    "hooks": _hooks,
    "tolerances": _tolerances,
    "sample-limits": _sample_limits,
}
