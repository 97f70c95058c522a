"""The hook. Every `bench` command imports this module, so it imports no framework."""

from importlib.metadata import version
from typing import Any

import bench_specs as bench

BENCH_API = 1


class Transformers(bench.Framework[bench.FrameworkOptions]):
    name = "transformers"
    options = bench.FrameworkOptions
    requires = (
        bench.Package("transformers", ("transformers",), "5"),
        bench.Package("torch", ("torch",), "2.6"),
    )
    extra = "framework"

    def probe(self) -> bench.FrameworkInfo:
        return bench.FrameworkInfo(version=version("transformers"))

    def runtime(self, kind: str) -> bench.Runtime:
        from bench_specs.torch_support import TorchRuntime

        return TorchRuntime(kind)

    def trainer(self, context: bench.TrainerContext[Any]) -> bench.Trainer[Any]:
        from bench_transformers.trainer import Trainer

        return Trainer(context)


@bench.hookimpl
def bench_frameworks() -> list[Transformers]:
    return [Transformers()]
