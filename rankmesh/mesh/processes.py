"""Starts and ends the processes of a mesh on this machine."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

# Monarch reads this when it is imported. At its default level, its log in the temporary folder grows with every call.
os.environ.setdefault("MONARCH_FILE_LOG", "error")

import monarch.actor

log = logging.getLogger("rankmesh")
ACTOR_NAME = "rankmesh"


def spawn(count: int, threads: int) -> Any:
    """A Monarch process mesh. Monarch has the kernel kill its processes when this one ends."""
    if not isinstance(monarch.actor.unhandled_fault_hook, _FaultHook):
        monarch.actor.unhandled_fault_hook = _FaultHook(monarch.actor.unhandled_fault_hook)
    defaults = {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # By default glibc returns each large tensor to the kernel, and pays a page fault for every page of the next.
        "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
        "MALLOC_ARENA_MAX": "1",
    }
    # The ranks import what the controller can, and run in the folder that it is in now.
    environment = defaults | dict(os.environ) | {"OMP_NUM_THREADS": str(threads)}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = monarch.actor.default_bootstrap_cmd().with_env(environment)
    command.args = ["-P", "-m", "rankmesh.mesh.rank_process", command.args[-1]]
    return monarch.actor.this_host().spawn_procs({"ranks": count}, name=ACTOR_NAME, bootstrap_command=command)


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class _FaultHook:
    """Monarch ends the controller when a process dies. For our ranks, the calls to them report it instead."""

    def __init__(self, previous: Callable[[Any], None]) -> None:
        self._previous = previous

    def __call__(self, failure: Any) -> None:
        # Monarch adds a "logger" to each process. If that is in someone else's mesh, their own actors fail too.
        if str(failure.mesh_name).startswith((ACTOR_NAME, "logger")):
            log.debug("%s", failure)
        else:
            self._previous(failure)
