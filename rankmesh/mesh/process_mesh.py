"""The ranks as seen from the controller."""

import asyncio
import os
import pickle
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from rankmesh.mesh import processes
from rankmesh.mesh.actor import PIECE_BYTES, Crash, Parked, RankActor
from rankmesh.mesh.portable import Portable
from rankmesh.spec.errors import MeshError
from rankmesh.trainer_rank import machine
from rankmesh.trainer_rank.ranks import Job, results
from rankmesh.trainer_rank.settings import Settings
from rankmesh.trainer_rank.step import Work

T = TypeVar("T")

_WATCH_SECONDS = 0.1
_STOP_SECONDS = 10.0


class ProcessMesh:
    """Implements `Ranks`. Monarch is used from one event loop, on its own thread; any other thread may call in."""

    def __init__(self, settings: Settings) -> None:
        self.local_ranks = settings.topology.ranks
        self.fault: MeshError | None = None
        self._mesh: Any = None
        self._actors: list[Any] = []
        self._processes: list[psutil.Process] = []
        self._folder = tempfile.mkdtemp(prefix="rankmesh-")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rankmesh-mesh", daemon=True)
        self._thread.start()
        try:
            self._wait(self._start(settings))
        except BaseException:
            self.abort("The ranks were stopped while they were starting.")
            self.close()
            raise

    def call(self, command: Callable[..., T], *arguments: Any, each: Sequence[Any] | None = None) -> list[T]:
        if each is None:
            return self._send([pickle.dumps((command, arguments))] * self.local_ranks, beside=False)
        return self._send([pickle.dumps((command, (*arguments, own))) for own in each], beside=False)

    def call_beside(self, command: Callable[..., T], *arguments: Any) -> list[T]:
        return self._send([pickle.dumps((command, arguments))] * self.local_ranks, beside=True)

    def lead(self, work: Job[T]) -> T:
        return work()

    def portable(self, work: Work) -> Any:
        return Portable(work)

    def require_same(self, what: str, describe: Job[Any]) -> None:
        """There is only one controller."""

    def abort(self, reason: str) -> MeshError:
        """End the ranks now, since some may be stuck in a collective. Every call then fails with the first reason."""
        if self.fault is None:
            self.fault = MeshError(reason)
            processes.kill(self._processes)
        return self.fault

    def close(self) -> None:
        """Returns when the processes are gone."""
        if self._loop.is_closed():
            return
        # The ranks hold nothing that needs an orderly end, and unloading torch takes each of them a second.
        self.abort("The ranks have been stopped.")
        self._wait(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _send(self, messages: Sequence[bytes], beside: bool) -> list[Any]:
        if self.fault:
            raise self.fault
        return results(self._wait(self._ask_all(lambda rank: self._ask(rank, "call", messages[rank], beside))))

    async def _start(self, settings: Settings) -> None:
        given = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(given) if given.isdigit() and int(given) else max(machine.cores() // self.local_ranks, 1)
        self._mesh = processes.spawn(self.local_ranks, threads)
        actors = self._mesh.spawn(processes.ACTOR_NAME, RankActor)
        self._actors = [actors.slice(ranks=rank) for rank in range(self.local_ranks)]
        self._processes = list(map(psutil.Process, await self._ask_all(lambda rank: self._actors[rank].pid.call_one())))
        rendezvous = os.path.join(self._folder, "rendezvous")  # a file, so that nothing listens on a port
        results(
            await self._ask_all(
                lambda rank: self._ask(rank, "start", pickle.dumps((settings, rank, rendezvous, threads)))
            )
        )

    async def _stop(self) -> None:
        processes.kill(self._processes)
        with suppress(Exception):
            await asyncio.wait_for(self._mesh.stop(), _STOP_SECONDS)
        deadline = time.monotonic() + _STOP_SECONDS
        while any(process.is_running() for process in self._processes) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    async def _ask(self, rank: int, endpoint: str, *arguments: Any) -> Any:
        actor = self._actors[rank]
        reply = await getattr(actor, endpoint).call_one(*arguments)
        if isinstance(reply, Parked):
            parked, reply = reply, bytearray()
            for start in range(0, parked.size, PIECE_BYTES):
                reply += await actor.piece.call_one(parked.number, start)
        if isinstance(outcome := pickle.loads(reply), Crash):
            raise RuntimeError(outcome.trace)
        return outcome

    async def _ask_all(self, ask: Callable[[int], Awaitable[T]]) -> list[T]:
        """Stops at the first rank that breaks, since the others may be waiting for it in a collective."""
        tasks = [asyncio.ensure_future(ask(rank)) for rank in range(self.local_ranks)]
        try:
            while True:
                done, pending = await asyncio.wait(tasks, timeout=_WATCH_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
                errors = {
                    rank: task.exception() for rank, task in enumerate(tasks) if task in done and task.exception()
                }
                if not pending and not errors:
                    return [task.result() for task in tasks]
                if errors:  # a dying rank's peers may notice before the kernel has finished with it
                    await asyncio.sleep(_WATCH_SECONDS)
                dead = [rank for rank, process in enumerate(self._processes) if processes.has_ended(process)]
                if self.fault or dead or errors:
                    raise self.abort(self._diagnosis(dead, errors))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _diagnosis(self, dead: list[int], errors: dict[int, BaseException | None]) -> str:
        cure = "Call trainer.restart() and load the last checkpoint."
        host = socket.gethostname()
        if dead:
            return f"The process of rank {dead[0]} on {host} has died, perhaps killed for lack of memory. {cure}"
        details = "".join(f"\nRank {rank}: {error}" for rank, error in errors.items())
        return f"The mesh broke at rank {min(errors, default=0)} on {host}. {cure}{details}"
