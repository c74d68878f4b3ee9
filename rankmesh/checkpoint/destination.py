"""The folder that an export writes to. It never overwrites or hides a file that is not an unfinished export's."""

import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

import msgspec

from rankmesh.checkpoint.catalog import survey
from rankmesh.checkpoint.store import Chunks, Url, open_store
from rankmesh.spec.errors import CheckpointError

MARKER = ".rankmesh-unfinished-export"


class _Claim(msgspec.Struct, frozen=True):
    """Lies in the folder until the export is whole, and tells a retry which files it may replace."""

    token: str
    files: tuple[str, ...]  # the last one completes the export


class Destination:
    def __init__(self, url: Url, files: Sequence[str], conflicts: Collection[str]) -> None:
        """Claim the folder for `files`. `conflicts` are patterns of other names that a loader would also pick up."""
        self._store = store = open_store(url)
        self.url = store.url
        cure = "Export to a new folder."
        if found := survey(store):
            raise CheckpointError(f"{self.url} holds a checkpoint ({found[-1].url}). {cure}")
        present = self._present(files)
        leftovers = self._leftovers()
        for name in present:
            if name not in leftovers and (name in files or any(fnmatchcase(name, other) for other in conflicts)):
                raise CheckpointError(f"{self.url} already holds {name}, and an export replaces nothing. {cure}")
        for name in leftovers:
            store.remove(name)
        self._last = files[-1]
        self._claim = msgspec.json.encode(_Claim(uuid.uuid4().hex, tuple(files)))
        store.write(MARKER, self._claim)

    def write(self, name: str, chunks: Chunks) -> None:
        self._check_claim()
        self._store.write_stream(name, chunks)

    def finish(self, data: bytes) -> str:
        """Write the last file, by which loaders recognize the folder."""
        self._check_claim()
        if not self._store.create(self._last, data):
            raise CheckpointError(f"{self._last} appeared in {self.url} during the export. Export to a new folder.")
        with suppress(CheckpointError):  # beside the last file it claims nothing
            self._store.remove(MARKER)
        return self.url

    def _check_claim(self) -> None:
        if self._store.read(MARKER) != self._claim:
            raise CheckpointError(f"Another export has taken over {self.url}. Export to a new folder.")

    def _present(self, files: Collection[str]) -> list[str]:
        """The names here, and in the subfolders that `files` lie in."""
        entries = self._store.entries()
        folders = {name.rpartition("/")[0] for name in files} & entries.keys()
        inner = [f"{folder}/{name}" for folder in folders for name in self._store.child(folder).entries()]
        return sorted([*(entries.keys() - folders), *inner])

    def _leftovers(self) -> set[str]:
        try:
            files = msgspec.json.decode(self._store.read(MARKER) or b"", type=_Claim).files
        except ValueError:
            return set()
        present = set(self._present([name for name in files if not name.startswith(".")]))
        finished = not files or files[-1] in present
        return set() if finished else present.intersection(files)
