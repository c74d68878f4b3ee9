"""`metrics.jsonl`: one line for each step of a run, exactly once, on any store."""

import json
import logging
import os
import time
from typing import Any

import msgspec

from rankmesh.checkpoint.layout import METRICS
from rankmesh.checkpoint.store import Store
from rankmesh.spec.errors import CheckpointError

log = logging.getLogger(__name__)

Metrics = dict[str, Any]


def read_metrics(store: Store, last_step: int) -> list[Metrics]:
    """The steps up to `last_step`, in order. A line that a crash cut short is passed over."""
    steps: dict[int, Metrics] = {}
    for line in (store.read(METRICS) or b"").splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int) and 1 <= row["step"] <= last_step:
            steps[row["step"]] = row
    return [steps[step] for step in sorted(steps)]


def copy_history(source: Store, run: Store, last_step: int) -> None:
    """For a run that branches off another, so that its curve begins at step 1."""
    run.write(METRICS, msgspec.json.Encoder().encode_lines(read_metrics(source, last_step)))


class MetricsFile:
    """Opening it at a checkpoint's step drops the later steps, which are about to run again.

    Call `sync` before each save. Then whichever checkpoint a crash leaves, the file has all of its steps.
    """

    def __init__(self, store: Store, step: int, upload_seconds: float = 30.0) -> None:
        self.rows = read_metrics(store, step)
        self._store, self._upload_seconds = store, upload_seconds
        self._replace()

    def add(self, row: Metrics) -> None:
        self.rows.append(row)
        if self._store.is_local:
            self._append([row], durable=False)
        elif time.monotonic() - self._replaced >= self._upload_seconds:  # object stores cannot append
            try:
                self._replace()
            except CheckpointError as error:
                log.warning("%s was not updated, and will be tried again: %s", METRICS, error)

    def amend(self, step: int, values: Metrics) -> None:
        """For what is measured after its step's line was written."""
        next(row for row in reversed(self.rows) if row["step"] == step).update(values)
        self._replace()

    def sync(self) -> None:
        if self._store.is_local:
            self._append([], durable=True)
        else:
            self._replace()

    def _replace(self) -> None:
        self._replaced = time.monotonic()
        self._store.write(METRICS, msgspec.json.Encoder().encode_lines(self.rows))

    def _append(self, rows: list[Metrics], durable: bool) -> None:
        path = self._store.child(METRICS).url
        try:
            with open(path, "ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(rows))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise CheckpointError(f"Cannot write {path}: {error.strerror}.") from error
