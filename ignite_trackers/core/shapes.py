"""Recognises named values by their general shape, whichever library made them."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def named_values(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a mapping, a named tuple, a dataclass, a namespace or a wrapper of one. None for all else."""
    if isinstance(value, Mapping):
        return value
    kind = type(value)
    if isinstance(value, type) or hasattr(kind, "shape"):  # An array or a data frame is one value.
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return dict(zip(value._fields, value, strict=True)) if hasattr(value, "_fields") else None
    if hasattr(kind, "__getitem__") and callable(getattr(value, "keys", None)):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118  It may not be iterable itself.
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name, None) for field in kind.__attrs_attrs__}
    if "Namespace" in kind.__name__ or hasattr(kind, "model_fields"):  # The second is a pydantic model.
        return public_attributes(value)
    return None


def public_attributes(value: Any) -> dict[str, Any]:
    """Those of the object and its classes, also in slots, without methods and properties."""
    found: dict[str, Any] = {}
    for kind in reversed(type(value).__mro__[:-1]):
        found.update(vars(kind))
        slots = vars(kind).get("__slots__", ())
        found.update({name: getattr(value, name) for name in slots if hasattr(value, name)})
    if hasattr(type(value), "model_fields"):  # Its class holds the library's own settings.
        found = {}
    found.update(getattr(value, "__dict__", {}))
    return {name: item for name, item in found.items() if not name.startswith("_") and not hasattr(item, "__get__")}
