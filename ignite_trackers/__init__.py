"""Logging for PyTorch-Ignite.

`__init__.pyi` lists the public names. Each is imported at its first use, so that reading runs never loads torch.
"""

import importlib
import pkgutil
import re
from typing import Any

__version__ = "0.3.0"  # setup.cfg takes it from here.

_STUB = (pkgutil.get_data(__name__, "__init__.pyi") or b"").decode()
_MODULE_OF = {name: module for module, name in re.findall(r"^from (\S+) import (\w+)", _STUB, re.MULTILINE)}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
