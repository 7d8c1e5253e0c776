"""`Features`, and its JSON form: Hugging Face's, with dsio's own types added."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec
import pyarrow as pa

from dsio.errors import SchemaError
from dsio.features import types
from dsio.features.types import Audio, ClassLabel, Columns, Feature, File, Image, Json, List, Tensor, Value, Video

_CLASSES: dict[str, Any] = {
    kind.__name__: kind for kind in (Value, ClassLabel, File, Image, Audio, Video, Json, Tensor, *types.ARRAYS.values())
} | {"Pdf": File, "Nifti": File, "Mesh": File}
_SHORTHAND: dict[str, Feature] = {"image": Image(), "audio": Audio(), "video": Video(), "file": File(), "json": Json()}


def to_json(feature: Feature, evidence: bool) -> Any:
    if isinstance(feature, dict):
        return {name: to_json(inner, evidence) for name, inner in feature.items()}
    settings = {
        field.name: to_json(value, evidence) if field.name == "feature" else value
        for field in dataclasses.fields(feature)
        if (value := getattr(feature, field.name)) != field.default and (evidence or field.compare)
    }
    return {"_type": type(feature).__name__, **settings}


def from_json(described: Any) -> Feature:
    """Read dsio's form, that of any Hugging Face version, or a bare name such as "int64" or "image"."""
    if isinstance(described, str):
        return _SHORTHAND.get(described.lower()) or Value(described)
    if isinstance(described, list) and len(described) == 1:
        return List(from_json(described[0]))
    if not isinstance(described, Mapping):
        return types.checked(described)
    kind = described.get("_type")
    if not isinstance(kind, str):
        return types.checked({name: from_json(inner) for name, inner in described.items()})
    try:
        return _typed(kind, described)
    except (KeyError, TypeError):
        raise SchemaError(f"cannot read the feature {dict(described)}") from None


def _typed(kind: str, described: Mapping[str, Any]) -> Feature:
    if kind in ("List", "LargeList", "Sequence"):
        inner, length = from_json(described["feature"]), described.get("length", -1)
        if kind == "Sequence" and isinstance(inner, dict):
            return {name: List(field, length) for name, field in inner.items()}
        return List(inner, length)
    if kind == "Translation":
        return dict.fromkeys(sorted(described["languages"]), types.STRING)
    if kind == "TranslationVariableLanguages":
        return dict.fromkeys(("language", "translation"), List(types.STRING))
    if kind == "ClassLabel":
        return ClassLabel(described.get("names"), described.get("num_classes"))
    if kind.startswith("Array") and "string" in described["dtype"]:
        feature: Feature = Value(described["dtype"])
        for _ in described["shape"]:
            feature = List(feature)
        return feature
    settings = {
        field.name: described[field.name] for field in dataclasses.fields(_CLASSES[kind]) if field.name in described
    }
    return types.checked(_CLASSES[kind](**settings))


def dumps(features: Columns) -> str:
    return msgspec.json.encode(to_json(features, evidence=True)).decode()


def loads(text: str) -> Columns:
    return {name: from_json(described) for name, described in msgspec.json.decode(text).items()}


class Features(dict[str, Feature]):
    """The types of a dataset's columns, by name."""

    def __init__(self, columns: Any = (), /, **more: Any) -> None:
        if type(columns).__module__.startswith("datasets."):
            columns = columns.to_dict()
        super().__init__({name: from_json(feature) for name, feature in dict(columns, **more).items()})

    @classmethod
    def from_dict(cls, described: Mapping[str, Any]) -> "Features":
        return cls(described)

    def to_dict(self) -> dict[str, Any]:
        described: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(to_json(self, evidence=False)))
        return described

    @property
    def arrow_schema(self) -> pa.Schema:
        return types.arrow_schema(self)
