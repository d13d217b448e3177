"""Logging for PyTorch-Ignite.

`__init__.pyi` lists the public names. Each is imported at its first use, so that reading runs never loads torch.
"""

import importlib
import re
from importlib.resources import files
from typing import Any

_STUB = files(__name__).joinpath("__init__.pyi").read_text(encoding="utf-8")
_MODULE_OF = {name: module for module, name in re.findall(r"^from (\S+) import (\w+)", _STUB, re.MULTILINE)}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
