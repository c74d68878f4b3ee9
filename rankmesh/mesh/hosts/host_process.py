"""Monarch's process on a worker's host, which starts the ranks. Each run gets a new one, so none inherits any state.

Its arguments are the address to listen on, and the worker's process.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # the worker decides what these mean
        signal.signal(number, signal.SIG_IGN)
    # Monarch does the same for the ranks, so that a worker which is killed leaves nothing behind.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(sys.argv[2]):
        import monarch.actor

        # Despite its name, the argument leaves TLS on: the transport checks both sides against the cluster's authority.
        monarch.actor.run_worker_loop_forever(ca="trust_all_connections", address=sys.argv[1])
