"""The program that a rank's process runs: Monarch's own, deaf to signals, and writing to its host's watch.

Its arguments are the folder to work in, if this host has it, and Monarch's module.
"""

import faulthandler
import os
import runpy
import signal
import sys
from contextlib import suppress

from rankmesh.mesh.supervision.pulse import connect_to_watch

if __name__ == "__main__":
    # A scheduler that preempts a job signals all its processes. The ranks must live to write the last checkpoint.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with connect_to_watch("output") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    faulthandler.enable(all_threads=False)
    module, folder = sys.argv.pop(), sys.argv.pop()
    with suppress(OSError):
        os.chdir(folder)
    runpy.run_module(module, run_name="__main__")
