"""How much of this machine the process may use, container limits included."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from stoker.protocol.errors import StokerError

_ROOT = Path("/")


def check_platform() -> None:
    """Before any import that Windows lacks, such as fcntl."""
    if sys.platform == "win32":
        raise StokerError(
            "Windows is not supported; run Stoker under WSL 2 or in a Linux container"
        )


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the cgroup's CPU quota.

    A fractional quota rounds down: a step waits for its slowest thread, so one throttled thread
    costs more than it adds.
    """
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
    else:
        cpus = set(range(os.cpu_count() or 1))
    topology = root / "sys/devices/system/cpu"
    cores = len(
        {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    )
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, math.floor(int(quota) / int(period)))
    return max(cores, 1)


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be allocated without swapping or meeting a cgroup's limit."""
    available_kib = _table(root / "proc/meminfo").get("MemAvailable")
    if available_kib is None:  # not Linux: assume that other programs hold half
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    free = available_kib * 1024
    for group in _cgroups(root, "memory"):
        # Past memory.high the kernel slows the process to a crawl, which is no better than a kill.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [int(text) for name in names if (text := _read(group / name)).isdigit()]
        usage = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limits and usage.isdigit():
            # Usage counts the page cache (the checkpoint, mostly), which the kernel gives back.
            stat = _table(group / "memory.stat")
            reclaimable = sum(
                stat.get(f"total_{key}", stat.get(key, 0))
                for key in ("active_file", "inactive_file")
            )
            free = min(free, min(limits) - int(usage) + reclaimable)
    return max(free, 0)


def numa_nodes(root: Path = _ROOT) -> list[list[int]]:
    """The CPUs that this process may use, for each NUMA node that has some. None outside Linux."""
    nodes = (
        sorted({int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} & os.sched_getaffinity(0))
        for node in sorted((root / "sys/devices/system/node").glob("node[0-9]*"))
    )
    return [cpus for cpus in nodes if cpus]


def cpu_flags(root: Path = _ROOT) -> set[str]:
    """The x86 features that Linux reports; none elsewhere."""
    for line in _read(root / "proc/cpuinfo").splitlines():
        if line.startswith("flags"):
            return set(line.partition(":")[2].split())
    return set()


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folder and its ancestors, in either cgroup version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _table(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
