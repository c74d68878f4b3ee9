"""The program that a rank's process runs: Monarch's own, whose module is the last argument, deaf to signals."""

import runpy
import signal
import sys

if __name__ == "__main__":
    # A scheduler that preempts a job signals all its processes. The ranks must live to write the last checkpoint.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    runpy.run_module(sys.argv.pop(), run_name="__main__")
