"""Real processes in one gloo group, reused by many tests, as if each were a torchrun job."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait

_CONTEXT = multiprocessing.get_context("forkserver")
# Imported once and shared by all ranks, which would each spend seconds on them.
_CONTEXT.set_forkserver_preload(["tests.preload"])


class World:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = rank, size, f"{self._folder.name}/store", dict(os.environ), theirs
            self._processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    @property
    def alive(self):
        return bool(self._processes)

    def run(self, program, *arguments, timeout=300):
        """Each rank's result of `program(*arguments)`, a function at the top of a module."""
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((program, arguments)))
        results, deadline = {}, time.monotonic() + timeout
        try:
            while pending := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(pending, deadline - time.monotonic())
                assert ready, f"ranks {[self._pipes.index(pipe) for pipe in pending]} hang"
                failure, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert not failure, f"rank {self._pipes.index(ready[0])}: {failure}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(rank, size, store, environment, pipe):
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    while True:
        program, arguments = pickle.loads(pipe.recv_bytes())
        try:
            reply = pickle.dumps((None, program(*arguments)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)
