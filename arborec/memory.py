"""The host memory limit of this process."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
lazy import resource

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")


def get_host_memory_limit() -> float:
    """Return the minimum of physical memory, cgroup limits and resource limits, in bytes."""
    if sys.platform == "win32":
        return math.inf
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical_bytes, *_read_cgroup_limits(), *_get_resource_limits())


def _read_cgroup_limits() -> Iterator[float]:
    """Yield the limits of the process's cgroup, as under SLURM, and of all its ancestors."""
    yield math.inf
    for line in (
        PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else ()
    ):
        cgroup = Path(line.split(":", 2)[2].lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            v2_file = CGROUP_ROOT / directory / "memory.max"
            v1_file = CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes"
            for file in filter(Path.exists, (v2_file, v1_file)):
                yield float(file.read_text().replace("max", "inf"))


def _get_resource_limits() -> Iterator[float]:
    """Yield the limits that `ulimit -v` and `ulimit -d` set."""
    for resource_type in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        limit = resource.getrlimit(resource_type)[0]
        yield math.inf if limit == resource.RLIM_INFINITY else limit
