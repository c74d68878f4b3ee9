"""A folder on any store, with the few operations that checkpoints need. Every failure is a CheckpointError."""

import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from rankmesh.spec.errors import CheckpointError, ConfigError

Url = str | os.PathLike[str]
Range = tuple[str, int, int]  # a file's name, the first byte, and one past the last
Chunks = Iterable[bytes | memoryview]


class FileInfo(NamedTuple):
    size: int
    modified: float | None  # in seconds since 1970 by the store's clock, if it says


class Store(ABC):
    """Names are relative to the folder and may hold slashes. Safe to share between threads, and to pickle."""

    is_local: bool

    def __init__(self, url: str) -> None:
        self.url = url  # absolute, without a trailing slash

    def __repr__(self) -> str:
        return f"Store({self.url!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return open_store, (self.url,)

    @abstractmethod
    def child(self, name: str) -> "Store":
        """A folder inside this one. It need not exist."""

    @abstractmethod
    def entries(self) -> dict[str, int | None]:
        """The size of each file here, and None for each folder. Empty only if the store says that nothing is here."""

    @abstractmethod
    def tree(self) -> dict[str, FileInfo]:
        """Every file at any depth, by its relative name. One request a thousand files; links are not followed."""

    @abstractmethod
    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes | None]:
        """None where the file is missing, and fewer bytes than asked for where it ends early."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Create or replace a small file, atomically and durably."""

    @abstractmethod
    def write_stream(self, name: str, chunks: Chunks) -> None:
        """Write a new file of any size, durably. After a failure, no part of it is there."""

    @abstractmethod
    def create(self, name: str, data: bytes, copy_of: str | None = None) -> bool:
        """Atomically create a file if it is absent. True if it now holds `data`, which must not be empty.

        `copy_of` is the URL of a file that may hold `data` already. A disk then links to it, even when it is full.
        """

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file durably, if it is there."""

    @abstractmethod
    def remove_all(self, names: Iterable[str]) -> None:
        """Delete those of these files that are there, in any order."""

    @abstractmethod
    def abort_uploads(self) -> None:
        """Free what killed uploads into this folder have left, which no listing shows."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Delete this folder if nothing is in it, on stores that have folders."""

    def sync(self) -> None:  # noqa: B027 (what an object store shows is durable)
        """Make the names in this folder durable, whoever created them."""

    def read(self, name: str, limit: int = 1 << 30) -> bytes | None:
        """A whole file, or None if it is missing. A file longer than `limit` bytes is an error."""
        [data] = self.read_ranges([(name, 0, limit + 1)])
        if data is not None and len(data) > limit:
            raise CheckpointError(f"{self.child(name).url} is larger than the {limit} bytes that it may have.")
        return data

    def check_writable(self) -> None:
        """Fail now if a save here would, by creating and deleting a small file."""
        self.entries()
        name = f".write-check-{uuid.uuid4().hex}"
        self.create(name, b"rankmesh\n")
        with suppress(CheckpointError):  # saving needs no permission to delete
            self.remove(name)


def open_store(url: Url) -> Store:
    """The folder at an fsspec URL or a local path. The store itself is not asked anything yet."""
    if not isinstance(url, str | os.PathLike) or not (text := os.fsdecode(url)).strip() or "\0" in text:
        raise ConfigError(f"Expected a folder or a URL such as s3://bucket/run, not {url!r:.80}.")
    text = re.sub(r"^(file|local)://", "", text)
    if re.match(r"(\w+::)*[A-Za-z][\w+.-]*://", text):
        from rankmesh.checkpoint.remote_store import RemoteStore  # importing fsspec takes time

        return RemoteStore(text)
    if re.match(r"(s3|gs|gcs|az|abfs|memory):/", text):
        raise ConfigError(f"{text} has one slash after the colon, not two. Give a URL as a string, not as a Path.")
    from rankmesh.checkpoint.local_store import LocalStore

    return LocalStore(os.path.abspath(os.path.expanduser(text)))
