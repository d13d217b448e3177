"""A hook on the user's model, optimizer or tensor that only observes."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class Hook:
    """It returns nothing, so it changes nothing. It does nothing in compiled code, or on a copy of the model."""

    def __init__(self, action: Callable[..., object]) -> None:
        self.is_on = True
        self.has_run = False
        self._action = action

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self.is_on:
            self.has_run = True
            self._action(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (do_nothing,)


def do_nothing(*_: Any) -> None:
    """A model that was pickled with one of our hooks names this function."""
