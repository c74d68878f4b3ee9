"""Opening a checkpoint, or the newest one of a run."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rankmesh.checkpoint import model_files
from rankmesh.checkpoint.catalog import Found, survey
from rankmesh.checkpoint.manifest import Contents, Signed
from rankmesh.checkpoint.shard_reader import ShardReader
from rankmesh.checkpoint.store import Store, Url, open_store
from rankmesh.spec.boxes import Box
from rankmesh.spec.errors import CheckpointError, CheckpointNotFound


class Checkpoint:
    """A committed checkpoint with a trusted signature. Get one from `Checkpoint.open`.

    It can be pickled to ranks, which hold no keys: it carries the digests by which they check what they read.
    """

    def __init__(self, url: str, signed: Signed, shards: ShardReader) -> None:
        self.url = url
        self.contents: Contents = signed.manifest.contents
        self.signer = signed.signer  # the public key
        self.created = signed.manifest.created  # UTC, in ISO 8601
        self.size_bytes = signed.manifest.size_bytes
        self._shards = shards

    @staticmethod
    def open(url: Url) -> "Checkpoint":
        """Open a checkpoint, or the newest committed one in a run folder. No tensor is downloaded."""
        store = open_store(url)
        return newest(store, survey(store))

    @property
    def step(self) -> int:
        return self.contents.step

    @property
    def extra(self) -> dict[str, Any]:
        return self.contents.extra

    def read(self, requests: Sequence[tuple[str, Box]]) -> Iterator[np.ndarray]:
        """A fresh float32 array for each box of a stored tensor, such as `weights/model.norm.weight`, in order.

        Pass all requests in one call: their ranges are fetched together, in batches of bounded size.
        """
        return self._shards.read(requests)

    def verify(self) -> None:
        """Check every byte of every file, or raise CheckpointError."""
        self._shards.check_everything()

    def __repr__(self) -> str:
        return f"Checkpoint({self.url!r}, step={self.step})"


def newest(store: Store, found: Sequence[Found], check_headers: bool = False) -> Checkpoint:
    """The checkpoint that a survey of `store` leads to. A bad one is an error, never a reason to take an older one."""
    committed = sorted((one for one in found if one.status != "incomplete"), key=lambda one: one.age_order)
    if not committed:
        raise _nothing_to_open(store, found)
    *older, chosen = committed
    choices = "" if chosen.url == store.url else _choices(store, older)
    if chosen.status != "ok" or chosen.signed is None:
        raise CheckpointError(f"{chosen.problem} {choices}".strip())
    shards = ShardReader(chosen.url, chosen.signed.manifest, choices or "Restore it from a copy, or load another.")
    if check_headers:
        shards.check_headers()
    else:
        shards.check_sizes()
    return Checkpoint(chosen.url, chosen.signed, shards)


def _choices(run: Store, older: Sequence[Found]) -> str:
    lead = f"It is the newest checkpoint in {run.url}, so it is not passed over."
    if good := [one for one in older if one.status == "ok"]:
        return (
            f"{lead} Put that right, or load {good[-1].url} by its own URL, "
            f"or move the newest out of the run folder to resume from step {good[-1].step}."
        )
    return f"{lead} No older one can be used. Put that right, or move it out of the run folder to start afresh."


def _nothing_to_open(store: Store, unfinished: Sequence[Found]) -> CheckpointError:
    entries = store.entries()
    if model_files.ADAPTER_CONFIG in entries:
        if unfinished:
            return CheckpointError(
                f"{unfinished[-1].problem} The unsigned PEFT adapter in {store.url} is never loaded in place of a "
                "checkpoint; to use it, move it to a folder of its own."
            )
        return CheckpointError(f"{store.url} holds a PEFT adapter, not a checkpoint. trainer.load() can load it.")
    if model_files.WEIGHTS in entries or model_files.WEIGHTS_INDEX in entries:
        return CheckpointError(f"{store.url} holds a Hugging Face model, not a checkpoint. Give it as the base model.")
    detail = f" {unfinished[-1].problem}" if unfinished else ""
    return CheckpointNotFound(f"There is no committed checkpoint in {store.url}.{detail}")
