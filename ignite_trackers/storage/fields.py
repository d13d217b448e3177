"""Parses a stored line, and checks that each field has its type."""

import json
import math
from collections.abc import Callable
from typing import Any

from ignite_trackers.storage.run_format import FORMAT, Line

NOT_JSON = "it is no JSON object"
_decode = json.JSONDecoder().raw_decode  # For a short line, `json.loads` takes twice as long.

Check = Callable[[Any], Any]  # Gives the value in its proper type, or raises.


class WrongField(ValueError):
    """The message names the field."""


class NewerFormat(ValueError):
    """The message is the format's number."""


def _whole(value: Any) -> int:
    """Tools that know only floats write whole numbers as `1.0`."""
    if type(value) not in (int, float) or not -(2**63) <= value < 2**63 or value != int(value):
        raise ValueError("a whole number")
    return int(value)


def _number(value: Any) -> float:
    """NaN and infinity are stored as strings."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a number") from None


def _finite(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < math.inf:
        raise ValueError("a number")
    return float(value)


def _of_type(kind: type, description: str) -> Check:
    def check(value: Any) -> Any:
        if not isinstance(value, kind):
            raise ValueError(description)
        return value

    return check


_text = _of_type(str, "text")
_flag = _of_type(bool, "true or false")
_list = _of_type(list, "a list")
_mapping = _of_type(dict, "an object")


def _list_of(check: Check) -> Check:
    return lambda value: [check(item) for item in _list(value)]


def _object(required: dict[str, Check], optional: dict[str, Check]) -> Check:
    """An object of which a wrong field makes the whole useless. Fields that aren't listed stay as they are."""

    def check(value: Any) -> dict[str, Any]:
        for name in required:
            value[name] = _checked(name, required[name], _mapping(value).get(name))
        for name in optional:
            if _mapping(value).get(name) is not None:
                value[name] = _checked(name, optional[name], value[name])
        return dict(value)

    return check


def _checked(name: str, check: Check, value: Any) -> Any:
    try:
        return check(value)
    except ValueError as error:
        raise _named(name, error) from None


def _named(name: str, error: ValueError) -> WrongField:
    return WrongField(f"{name}/{error}" if isinstance(error, WrongField) else f"{name} is not {error}")


_BINS = {"edges": _list_of(_finite), "counts": _list_of(_whole), "min": _finite, "max": _finite}
_ANY_MEDIA = _object({"kind": _text}, {"path": _text, "caption": _text, "previous": _text})
_MEDIA = {
    "text": _object({"text": _text, "markdown": _flag}, {}),
    "image": _object({"path": _text, "height": _whole, "width": _whole}, {}),
    "audio": _object({"path": _text, "sample_rate": _whole}, {}),
    "histogram": _object(_BINS, {}),
}
_FINDING = _object({"kind": _text, "message": _text}, {"step": _whole, "key": _text, "rank": _whole})
_NOTES: dict[str, Check] = {
    "environment": _object({}, {"command": _text}),
    "seconds": lambda value: {name: _checked(name, _finite, seconds) for name, seconds in _mapping(value).items()},
    "findings": _list_of(_FINDING),
    "checked": _list_of(_text),
    "trial": _object({"name": _text, "config": _mapping}, {}),
    "stacks": _list_of(_object({"rank": _whole, "phase": _text, "line": _text, "stack": _text}, {})),
}
_START = _object({"run_id": _text}, {"name": _text, "resume_after": _finite, "replaces": _text})
_OPTIONAL: dict[str, Check] = {
    "time": _finite,
    "position": _finite,
    "phase": _text,
    "partial": _flag,
    "late": _flag,
    "config": _mapping,
    "scalars": _mapping,
    "media": _mapping,
    "notes": _mapping,
}


def _media_entry(value: Any) -> Any:
    entry = _ANY_MEDIA(value)
    return _MEDIA.get(entry["kind"], _mapping)(entry)


def parse(text: bytes) -> tuple[Line, list[str]]:
    """The line without the fields that are wrong, and what is wrong with those. It raises if nothing can be used."""
    stripped = text.decode(errors="replace").strip("\ufeff \t\r\n")
    line, end = _decode(stripped)
    if type(line) is not dict or end < len(stripped):
        raise ValueError(NOT_JSON)
    if line.get("format") != FORMAT and _checked("format", _whole, line.get("format")) > FORMAT:
        raise NewerFormat(int(line["format"]))
    if line.get("start") is not None:
        line["start"] = _checked("start", _START, line["start"])
    elif type(line.get("step")) is not int or abs(line["step"]) >= 2**63:
        line["step"] = _checked("step", _whole, line.get("step"))
    wrong: list[str] = []
    if None in line.values():
        line = {name: value for name, value in line.items() if value is not None}
    _keep_right(line, "", _OPTIONAL.get, wrong)
    try:
        line["scalars"] = {key: float(value) for key, value in line.get("scalars", {}).items()}
    except (TypeError, ValueError, OverflowError):
        _keep_right(line["scalars"], "scalars/", lambda _: _number, wrong)
    if "media" in line:
        _keep_right(line["media"], "media/", lambda _: _media_entry, wrong)
    if "notes" in line:
        _keep_right(line["notes"], "notes/", _NOTES.get, wrong)
    return line, wrong


def _keep_right(values: dict[str, Any], prefix: str, check_of: Callable[[str], Check | None], wrong: list[str]) -> None:
    for name in list(values):
        if check := check_of(name):
            try:
                values[name] = check(values[name])
            except ValueError as error:
                wrong.append(str(_named(prefix + name, error)))
                del values[name]
