"""Blocking work that must not hold up an exit, as an executor's thread would."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(function: Callable[..., T], *arguments: Any) -> Future[T]:
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        with suppress(RuntimeError):  # the loop that awaited it has been closed
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

    Thread(target=run, name="rankmesh-hosts", daemon=True).start()
    return outcome
