"""Our own plugins, through the kit that any author uses."""

import pytest

from bench_specs.testing import conformance

pytestmark = pytest.mark.full

test_core = conformance("core")
test_megatron = conformance("megatron")
test_paddle = conformance("paddle")
test_fsdp = conformance("fsdp")
