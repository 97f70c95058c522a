"""Base classes of everything that is read from or written to JSON."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Document(BaseModel):
    """Serialises to strict JSON: unknown values absent, non-finite numbers as strings."""

    model_config = ConfigDict(
        defer_build=True, ser_json_inf_nan="strings", use_attribute_docstrings=True
    )

    def to_json(self, indent: int | None = None) -> str:
        return self.model_dump_json(exclude_none=True, indent=indent)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class Spec(Document):
    """What a user asks for. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Record(Document):
    """What bench stores. Fields that a later release adds survive a read and a write."""

    model_config = ConfigDict(extra="allow")
