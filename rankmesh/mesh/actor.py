"""The actor in each rank's process. It holds the Engine and passes commands to it."""

import asyncio
import itertools
import os
import pickle
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from monarch.actor import Actor, concurrent_endpoint

from rankmesh.spec.errors import Error

PIECE_BYTES = 64 << 20  # Monarch breaks on a message of 10 GiB, and holds several copies of each


class Parked(msgspec.Struct, frozen=True):
    """A reply that is too large for one message."""

    number: int
    size: int


class Crash(msgspec.Struct, frozen=True):
    """A command failed where the other ranks cannot follow."""

    trace: str


class RankActor(Actor):
    """Messages are pickled by us and not by Monarch, so that one which cannot be read is an ordinary failure.

    Commands run on a thread of their own, and checkpoints are written on another, so the actor always answers.
    """

    def __init__(self) -> None:
        self._engine: Any = None
        self._commands, self._beside = ThreadPoolExecutor(1, "commands"), ThreadPoolExecutor(1, "checkpoints")
        self._parked: dict[int, bytes] = {}
        self._numbers = itertools.count()

    @concurrent_endpoint
    async def pid(self) -> int:
        return os.getpid()

    @concurrent_endpoint
    async def start(self, message: bytes) -> bytes | Parked:
        return await self._reply(self._commands, lambda: self._start(*pickle.loads(message)))

    @concurrent_endpoint
    async def call(self, message: bytes, beside: bool) -> bytes | Parked:
        def work() -> Any:
            command, arguments = pickle.loads(message)
            return command(self._engine, *arguments)

        return await self._reply(self._beside if beside else self._commands, work)

    @concurrent_endpoint
    async def piece(self, number: int, start: int) -> bytes:
        reply = self._parked[number]
        if start + PIECE_BYTES >= len(reply):
            del self._parked[number]
        return reply[start : start + PIECE_BYTES]

    async def _reply(self, thread: ThreadPoolExecutor, work: Callable[[], Any]) -> bytes | Parked:
        reply = await asyncio.wrap_future(thread.submit(_pickled_outcome, work))
        if len(reply) <= PIECE_BYTES:
            return reply
        self._parked[number := next(self._numbers)] = reply
        return Parked(number, len(reply))

    def _start(self, settings: Any, rank: int, rendezvous: str, threads: int) -> None:
        # Imported here, so that the actor reports its process id before the seconds that these take.
        import torch
        import torch.distributed as dist

        from rankmesh.trainer_rank.engine import Engine, rank_device

        torch.set_num_threads(threads)
        device, size = rank_device(settings, rank), settings.topology.ranks
        if size > 1:
            backend = "nccl" if settings.gpus else "gloo"
            dist.init_process_group(backend, store=dist.FileStore(rendezvous, size), rank=rank, world_size=size)
        self._engine = Engine(settings, rank, device)


def _pickled_outcome(work: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps(work(), pickle.HIGHEST_PROTOCOL)
    except Error as error:
        return pickle.dumps(error)
    except BaseException:
        return pickle.dumps(Crash(traceback.format_exc().rstrip()))
