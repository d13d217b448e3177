"""Parses a stored line or a launch's status, and checks that each field has its type."""

import json
import operator
import sys
from collections.abc import Callable
from typing import Any

import orjson

from ignite_trackers.core.keys import MAX_DEPTH
from ignite_trackers.storage.run_format import FORMAT, Line

NOT_JSON = "it is no JSON object"
_decode = json.JSONDecoder().raw_decode  # For a short line, `json.loads` takes twice as long.
_PLAIN_FIELDS = frozenset(("format", "step", "time", "position", "phase", "partial", "late", "scalars"))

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
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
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


def _settings(value: Any) -> Any:
    """An object of bounded depth, since the code that shows settings is recursive."""
    level = [_mapping(value)]
    for _ in range(2 * MAX_DEPTH):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if isinstance(item, (dict, list))]):
            return value
    raise ValueError(f"nested {2 * MAX_DEPTH} levels deep at most")


def _place(value: Any) -> Any:
    """A position in training, which is a step or half of one."""
    if abs(_finite(value)) >= 2**63:
        raise ValueError("a step")
    return value


def _list_of(check: Check) -> Check:
    return lambda value: [check(item) for item in _list(value)]


def _pair(value: Any) -> list[int]:
    if len(_list(value)) != 2:
        raise ValueError("a list of pairs")
    return list(map(_whole, value))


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
    "environment": lambda value: _object({}, {"command": _text})(_settings(value)),
    "seconds": lambda value: {name: _checked(name, _finite, seconds) for name, seconds in _mapping(value).items()},
    "findings": _list_of(_FINDING),
    "checked": _list_of(_text),
    "ignored": _list_of(_text),
    "output": _text,
    "model": _list_of(_object({"module": _text, "state": _text, "parameters": _whole}, {})),
    "trial": _object({"name": _text, "config": _settings}, {}),
    "stacks": _list_of(_object({"rank": _whole, "phase": _text, "line": _text, "stack": _text}, {})),
}
_START = _object({"run_id": _text}, {"name": _text, "resume_after": _place, "replaces": _text})
_OPTIONAL: dict[str, Check] = {
    "time": _finite,
    "position": _place,
    "phase": _text,
    "partial": _flag,
    "late": _flag,
    "config": _settings,
    "scalars": _mapping,
    "media": _mapping,
    "notes": _mapping,
}
_ERROR = _object({}, {"type": _text, "message": _text, "traceback": _text, "step": _whole, "rank": _whole})
_LAUNCH: dict[str, Check] = {
    "time": _finite,
    "seen": _finite,
    "host": _text,
    "pid": _whole,
    "process": _text,
    "slurm_job": _text,
    "step": _whole,
    "total": _whole,
    "epochs": _list_of(_pair),
    "resumed_after": _place,
    "only_adds": _flag,
    "status": _text,
    "error": lambda value: _ERROR(_settings(value)),
}


def parse_launch(stored: Any, wrong: list[str]) -> dict[str, Any]:
    """With all fields. One that is missing or wrong is None, and `wrong` gets what is wrong with it."""
    given = _checked("a launch", _mapping, stored)
    launch = {name: given.get(name) for name in _LAUNCH if given.get(name) is not None or name in ("time", "seen")}
    _keep_right(launch, "", _LAUNCH.get, wrong)
    return {name: launch.get(name) for name in _LAUNCH}


def _media_entry(value: Any) -> Any:
    entry = _ANY_MEDIA(value)
    return _MEDIA.get(entry["kind"], _mapping)(entry)


def _decoded(text: bytes) -> Line:
    """orjson is five times as quick as json, which has the last word wherever the two could differ.

    orjson refuses NaN, lone surrogates and bytes that are no UTF-8. And it makes a float of an integer beyond 64 bits,
    which is harmless only in the fields of a plain record.
    """
    try:
        line = orjson.loads(text)
    except ValueError:
        line = None
    if type(line) is dict and line.keys() <= _PLAIN_FIELDS:
        is_exact = type(line.get("format")) is int and type(line.get("step")) is int
        if is_exact:
            return line
    stripped = text.decode(errors="replace").strip("\ufeff \t\r\n")
    line, end = _decode(stripped)
    if type(line) is not dict or end < len(stripped):
        raise ValueError(NOT_JSON)
    return line


def parse(text: bytes) -> tuple[Line, list[str]]:
    """The line without the fields that are wrong, and what is wrong with those. It raises if nothing can be used."""
    line = _decoded(text)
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
    scalars = line.setdefault("scalars", {})
    if operator.countOf(map(type, scalars.values()), float) < len(scalars):
        try:
            line["scalars"] = {key: float(value) for key, value in scalars.items()}
        except (TypeError, ValueError, OverflowError):
            _keep_right(scalars, "scalars/", lambda _: _number, wrong)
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
