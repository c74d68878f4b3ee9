"""What this machine lets a process use, a container's limits included."""

import os
from pathlib import Path

import psutil


def memory_bytes() -> int:
    limits = [*_numbers("memory.max"), *_numbers("memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *limits])


def peak_resident_bytes() -> int:
    """Of this process. Not from getrusage, whose peak starts at that of the process that spawned it."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 if "VmHWM" in status else psutil.Process().memory_info().rss


def cores() -> int:
    """Physical cores: a second thread on a core does not make matrix products faster."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(allowed, psutil.cpu_count(logical=False) or allowed)
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    return max(min(count, quota[0] // quota[1]), 1) if len(quota) == 2 else count


def _numbers(cgroup_file: str) -> list[int]:
    """Empty where the file is missing or sets no limit."""
    try:
        words = Path("/sys/fs/cgroup", cgroup_file).read_text().split()
    except OSError:
        return []
    return list(map(int, words)) if all(word.isdigit() for word in words) else []
