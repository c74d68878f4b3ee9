"""Printing that a user's data, locale or pipe cannot break."""

import io
import json
from typing import IO, Any

from rich.console import Console


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends the `tee` that a run's output goes to, and the run must still be saved."""
        self.quiet = True


def plain_console(stream: IO[str]) -> Console:
    """Prints text as it is: brackets are not markup, and long lines are not broken."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return _Console(file=stream, highlight=False, markup=False, emoji=False, soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
