"""Checks of arguments, so that a mistake raises where it is made and not hours into a run."""

import math
import numbers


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
