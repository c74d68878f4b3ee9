"""A trainer's ranks and its queue of calls, from their start to their end."""

import atexit
import logging
import os
import threading

from rankmesh.mesh.calls import CallQueue
from rankmesh.mesh.process_mesh import ProcessMesh
from rankmesh.trainer_rank.driver import Driver
from rankmesh.trainer_rank.settings import Settings

log = logging.getLogger("rankmesh")


class Session:
    """It does not refer to its Trainer, so that one which is dropped without `close()` can be noticed."""

    def __init__(self, settings: Settings) -> None:
        self._start(settings)
        self.calls = CallQueue()
        self.closed = False
        self._pid, self._closing = os.getpid(), threading.Lock()
        atexit.register(self.close)  # after Monarch's own handler was, so that it runs before that

    def restart(self, settings: Settings) -> None:
        self.calls.drain()
        if self.mesh.fault:
            self.calls.mark_read(self.mesh.fault)
        self.driver.ended = "The ranks were restarted, which ended their slots. Get new ones from trainer.load()."
        self.mesh.close()
        self._start(settings)

    def close(self, interrupted: bool = False) -> BaseException | None:
        """Finish the pending calls and end the ranks. Returns the first failure that nobody has read."""
        if os.getpid() != self._pid:  # a forked child, such as a data loader's, does not own the ranks
            return None
        self.calls.refuse_own_thread()
        with self._closing:
            if self.closed:
                return None
            self.closed, self.driver.ended = True, "The trainer is closed."
            try:
                if interrupted and self.calls.pending:
                    log.warning("Finishing %d pending calls. Interrupt again to drop them.", self.calls.pending)
                return self.calls.close()
            finally:  # also on Ctrl-C during the wait
                self.mesh.close()
                atexit.unregister(self.close)

    def close_soon(self) -> None:
        """For the garbage collector, which may run on any thread, the session's own among them."""
        if not self.closed:
            threading.Thread(target=self.close, name="rankmesh-close", daemon=True).start()

    def _start(self, settings: Settings) -> None:
        self.mesh = ProcessMesh(settings)
        try:
            self.driver = Driver(settings, self.mesh)
        except BaseException:
            self.mesh.close()
            raise
