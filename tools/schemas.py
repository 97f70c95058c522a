"""The JSON Schemas of the files that bench reads and writes."""

import json
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from bench_specs import Result, Step, Workload


class _AbsentNotNull(GenerateJsonSchema):
    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        keys = super().default_schema(schema)
        return {key: value for key, value in keys.items() if value is not None}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _Stored(_AbsentNotNull):
    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), {"enum": ["NaN", "Infinity", "-Infinity"]}]}


def schemas() -> dict[str, str]:
    """Each file's name and text."""
    made = {
        "result": _schema(Result, _Stored),
        "step": _schema(Step, _Stored),
        "workload": _workload_file(),
    }
    return {f"{name}.schema.json": json.dumps(made[name], indent=2) + "\n" for name in made}


def _schema(model: type[BaseModel], generator: type[GenerateJsonSchema]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=generator)
    return {"$schema": generator.schema_dialect, **schema}


def _workload_file() -> dict[str, Any]:
    """A file need not be resolved: it may leave any key out, and give some as a text."""
    schema = _schema(Workload, _AbsentNotNull)
    del schema["required"], schema["$defs"]["ModelSpec"]["required"]
    for key in ("frameworks", "model", "skip", "tags"):
        strict = schema["properties"][key]
        description = strict.pop("description")
        schema["properties"][key] = {
            "anyOf": [{"type": "string"}, strict],
            "description": description,
        }
    return schema
