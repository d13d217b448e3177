"""The memory that this process may use: the machine's, or less under a container's or a scheduler's limit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# The files of cgroups v2 and v1: the folder, the limit, the use, and the part of that which is only a cache.
_LAYOUTS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class Memory(NamedTuple):
    used: int
    limit: int

    @property
    def percent(self) -> float:
        return 100 * self.used / self.limit


def host_memory(root: Path = Path("/")) -> Memory:
    """Of all limits that apply, the one that is closest to being reached."""
    machine = psutil.virtual_memory()
    limits = [each for each in _cgroup_limits(root) if 0 < each.limit < machine.total]
    return max([Memory(machine.total - machine.available, machine.total), *limits], key=lambda each: each.percent)


def _cgroup_limits(root: Path) -> Iterator[Memory]:
    own = {}
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own.update(dict.fromkeys(controllers.split(","), Path(path.lstrip("/"))))
    for controller, limit, used, cache in _LAYOUTS:
        group = own.get(controller, Path())
        for folder in (root / "sys/fs/cgroup" / controller / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
                most = int((folder / limit).read_text())
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield Memory(int((folder / used).read_text()) - int(stats.get(cache, 0)), most)
