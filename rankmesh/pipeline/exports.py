"""`exports.json`: which of a run's checkpoints were exported, and how to know those exports again.

It lies in the run's folder, so that an export holds only what its loaders expect.
"""

import logging

import msgspec
from blake3 import blake3

from rankmesh.checkpoint.reader import Checkpoint
from rankmesh.checkpoint.store import Store
from rankmesh.spec.errors import CheckpointError

log = logging.getLogger(__name__)

EXPORTS = "exports.json"
_TAIL_BYTES = 1 << 20  # a file of weights ends in tensors, so its end tells two trainings apart without a download


class Export(msgspec.Struct, frozen=True):
    url: str  # where it was written; it is recognized by its files, so it may move
    step: int
    checkpoint_created: str  # a step's checkpoint may have been deleted and trained again
    files: dict[str, str]  # each one's fingerprint

    def is_of(self, checkpoint: Checkpoint) -> bool:
        return (self.step, self.checkpoint_created) == (checkpoint.step, checkpoint.created)


def record_export(out: Store, checkpoint_url: str, folder: Store) -> None:
    """A failure is only a warning: the export is whole, and a run may be exported from a read-only folder."""
    try:
        checkpoint = Checkpoint.open(checkpoint_url)
        export = Export(folder.url, checkpoint.step, checkpoint.created, _fingerprints(folder))
        out.write(EXPORTS, msgspec.json.encode([*_recorded(out), export]))
    except CheckpointError as error:
        log.warning("%s was not updated, so the same command again will refuse %s: %s", EXPORTS, folder.url, error)


def exports_in(out: Store, folder: Store) -> list[Export]:
    """The run's exports whose files are all in `folder`. Files that were added since make no difference."""
    recorded = _recorded(out)
    present = _fingerprints(folder) if recorded else {}
    return [export for export in recorded if export.files.items() <= present.items()]


def _recorded(out: Store) -> list[Export]:
    try:
        return msgspec.json.decode(out.read(EXPORTS) or b"[]", type=list[Export])
    except msgspec.DecodeError:  # then no export is recognized, and none is trusted
        return []


def _fingerprints(folder: Store) -> dict[str, str]:
    sizes = {name: size for name, size in folder.entries().items() if size}
    tails = folder.read_ranges([(name, max(0, size - _TAIL_BYTES), size) for name, size in sizes.items()])
    return {
        name: f"{size}:{blake3(tail or b'').hexdigest(16)}"
        for (name, size), tail in zip(sizes.items(), tails, strict=True)
    }
