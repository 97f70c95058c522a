import json

import pytest

from bench_specs import ModelSpec
from corecli.models.source import model_fields


@pytest.fixture
def spec(tmp_path):
    """`spec(source, **overrides)` is the model of a name, or of the keys of a `config.json`."""

    def read(source, **overrides):
        if isinstance(source, dict):
            (tmp_path / "config.json").write_text(json.dumps(source))
            source = tmp_path
        return ModelSpec(**model_fields(str(source)) | overrides)

    return read
