"""The schemas and the docs' tables are what the code says, and real files fit the schemas."""

import json

import pytest
from jsonschema import Draft202012Validator

from tests.conftest import ROOT
from tools.generate import generated
from tools.tables import TABLES


def validator(name):
    schema = json.loads((ROOT / f"specs/schemas/{name}.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_nothing_has_drifted():
    files = generated()
    stale = [str(path) for path, text in files.items() if path.read_text() != text]
    assert not stale, "run `make generate`"
    for name in TABLES:
        assert any(f"<!-- generated: {name} -->" in text for text in files.values()), name


def test_a_stored_run_fits_the_schemas(toy):
    fault = ("--set", "bigram.fault=nan", "--set", "bigram.fault_after=5")
    result = toy.run("-f", "bigram", "--skip", 2, "--eval-every", 2, *fault, code=1)
    validator("result").validate(result)
    validator("workload").validate(result["workload"])
    for step in toy.steps(result):
        validator("step").validate(step)
    assert step["loss"] == "NaN"


@pytest.mark.parametrize(
    ("name", "document", "valid"),
    [
        ("workload", {"model": "gpt2", "skip": "3-5"}, True),
        ("workload", {"model": {"layers": 2}}, True),
        ("workload", {"stesp": 3}, False),
        ("step", {"step": 1, "loss": None}, False),
        ("step", {"step": 1, "loss": "high"}, False),
    ],
)
def test_what_the_schemas_admit(name, document, valid):
    assert validator(name).is_valid(document) == valid
