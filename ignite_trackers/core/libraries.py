"""Libraries that are optional, or too slow to import before they are needed."""

import functools
import gc
import importlib
import importlib.util
import sys
from typing import Any


def if_imported(module: str, name: str) -> Any:
    """None unless the module has been imported, and has got that far: another thread may be in the middle of it."""
    return getattr(sys.modules.get(module), name, None)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without importing the module. If it has not been imported, no instance can exist."""
    return isinstance(value, if_imported(module, name) or ())


@functools.cache
def import_pillow() -> None:
    """Import it on the training thread: a loader's worker that forks during a background import gets half of it."""
    importlib.import_module("PIL.Image").preinit()


def require_extra(package: str, extra: str) -> None:
    """Name the extra that brings an optional library, if it is missing. Does not import it."""
    if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
        message = f"This needs {package}, which comes with the '{extra}' extra: ignite-trackers[{extra}]"
        raise ModuleNotFoundError(message, name=package)


def import_extra(module: str, extra: str) -> Any:
    require_extra(module.partition(".")[0], extra)
    return importlib.import_module(module)


def instances_of(kind: type) -> list[Any]:
    """All that exist, also of its subclasses. It goes through the whole heap, so it is for rare questions."""
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
