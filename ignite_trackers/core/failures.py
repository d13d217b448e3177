"""An error that ended a run, as plain data, and the finding that says so."""

import contextlib
import re
import traceback
from collections.abc import Mapping
from typing import Any

import psutil

from ignite_trackers.core.formatting import storable
from ignite_trackers.core.libraries import if_imported
from ignite_trackers.core.secrets import SecretMasker
from ignite_trackers.core.system import host_memory

_LONGEST_TEXT = 20_000
_LONGEST_SUMMARY = 300
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can(no|')t allocate memory|ALLOC_FAILED", re.IGNORECASE)
_GIB = 2**30


def describe_failure(error: BaseException, rank: int, step: int | None, masker: SecretMasker) -> dict[str, Any]:
    def stored(text: str) -> str:
        half = _LONGEST_TEXT // 2
        masked = masker.text(text, "the traceback")
        return storable(masked if len(masked) <= _LONGEST_TEXT else f"{masked[:half]}\n...\n{masked[-half:]}")

    described = traceback.TracebackException.from_exception(error)
    failure: dict[str, Any] = {
        "type": type(error).__name__,
        "message": stored(str(described)),
        "traceback": stored("".join(described.format())),
        "rank": rank,
        "step": step,
    }
    if _OUT_OF_MEMORY.search(f"{failure['type']} {failure['message']}"):
        failure["memory"] = _memory_figures()
    masker.announce()
    return failure


def failure_message(error: Mapping[str, Any] | None) -> str:
    if not error:
        return "The program caught an error of the trainer. To keep its traceback, use the logger in a `with` block."
    place = "" if error.get("step") is None else f" at step {error['step']}"
    rank = f" on rank {error['rank']}" if error.get("rank") else ""
    summary = str(error.get("message") or "").strip().partition("\n")[0][:_LONGEST_SUMMARY]
    message = f"{error.get('type')}{place}{rank}" + (f": {summary}" if summary else "")
    if isinstance(memory := error.get("memory"), Mapping):
        figures = ", ".join(f"{name.removesuffix('_gib').replace('_', ' ')} {gib}" for name, gib in memory.items())
        message += f" (Out of memory. In GiB: {figures}. Try a smaller batch, or activation checkpointing.)"
    return message


def _memory_figures() -> dict[str, float]:
    """Those of the GPU come from torch's own books, since the device may no longer answer."""
    host = host_memory()
    figures = {"process": psutil.Process().memory_info().rss, "host_used": host.used, "host_limit": host.limit}
    cuda = if_imported("torch", "cuda")
    if cuda and cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # A pluggable allocator keeps none.
            figures.update(gpu_used=cuda.memory_allocated(), gpu_reserved=cuda.memory_reserved())
            figures.update(gpu_peak=cuda.max_memory_allocated())
    return {f"{name}_gib": round(size / _GIB, 2) for name, size in figures.items()}
