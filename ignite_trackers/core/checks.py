"""Checks of arguments, so that a mistake raises where it is made and not hours into a run."""

import math
import numbers
import operator
from typing import Any


def as_step(step: Any, argument: str = "step") -> int:
    """Any integer type as an `int`. A float or a bool is a mistake, and is never rounded."""
    if type(step) is not int:
        is_bool = isinstance(step, bool) or str(getattr(step, "dtype", "")).endswith("bool")
        try:
            step = operator.index(None if is_bool else step)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(f"{argument} must be an integer, but is {step!r} ({type(step).__name__})") from None
    if not -(2**63) <= step < 2**63:
        raise ValueError(f"{argument} must fit in 64 bits, but is {step}")
    return int(step)


def check_name(name: object, argument: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a string, not {type(name).__name__}")
    if not name:
        raise ValueError(f"{argument} can't be empty")


def check_function(function: object, argument: str, optional: bool = True) -> None:
    if not callable(function) and not (optional and function is None):
        raise TypeError(f"{argument} must be a function, not {type(function).__name__}")


def check_seconds(seconds: object, argument: str) -> None:
    if not isinstance(seconds, numbers.Real):
        raise TypeError(f"{argument} must be a number of seconds, not {type(seconds).__name__}")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"{argument} must be a positive number of seconds, not {seconds}")
