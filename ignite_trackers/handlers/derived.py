"""Values that are worked out from a window's means, such as a perplexity."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ignite_trackers.core.checks import check_function, check_name
from ignite_trackers.core.errors import SEE_THE_TRACEBACK, ErrorReporter, describe


class CurrentValues(NamedTuple):
    """Stands in for a window's `Means` where there is no reducer."""

    iteration: int
    losses: dict[str, float]
    metrics: dict[str, float]
    timings: dict[str, float]


class Derived:
    """The user's functions. Several handlers may share them, and each gets those whose keys its engine has."""

    def __init__(self, functions: Mapping[str, Callable[[Any], Any]]) -> None:
        if not isinstance(functions, Mapping):
            raise TypeError(f"derived must map names to functions, not be a {type(functions).__name__}")
        for name, function in functions.items():
            check_name(name, "a name in derived")
            check_function(function, f"derived[{name!r}]", optional=False)
        self._functions = dict(functions)
        self._lacking: dict[str, KeyError | None] = {}  # None once any engine has had the keys.

    def compute(self, means: Any, errors: ErrorReporter) -> dict[str, Any]:
        values = {}
        for name, function in self._functions.items():
            try:
                values[name] = function(means)
            except KeyError as error:
                self._lacking.setdefault(name, KeyError(*error.args))
                continue
            except OverflowError:  # As from math.exp of a loss that has diverged.
                values[name] = math.inf
            except Exception as error:
                errors.report(
                    ("derived", name), f"derived[{name!r}] failed: {describe(error)}. {SEE_THE_TRACEBACK}", error
                )
            self._lacking[name] = None
        return values

    def report_unused(self, errors: ErrorReporter) -> None:
        for name, error in self._lacking.items():
            if error is not None:
                message = f"derived[{name!r}] was never logged: no window had the key {error}."
                errors.report(("derived", name), f"{message} Use a name as the step gives it, without `loss-train/`.")
