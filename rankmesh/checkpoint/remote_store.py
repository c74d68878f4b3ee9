"""Object stores, and whatever else fsspec opens."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any

import fsspec
from fsspec.spec import AbstractBufferedFile

from rankmesh.checkpoint.store import Chunks, FileInfo, Range, Store
from rankmesh.spec.errors import CheckpointError

# The protocols that have buckets, and the extra that installs each.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}

# fsspec's memory store is shared by the whole process, and it creates by looking first and writing then.
_MEMORY_LOCK = threading.Lock()


class RemoteStore(Store):
    is_local = False

    def __init__(self, url: str) -> None:
        protocol, _, rest = url.partition("://")
        super().__init__(f"{protocol}://{rest.rstrip('/')}")
        self._protocol = protocol.rpartition("::")[2]
        # A cached listing would hide what other ranks have just written.
        options = {self._protocol: {"use_listings_cache": False}} if self._protocol in _EXTRAS else {}
        with self._explained("open"):
            self._fs, self._root = fsspec.core.url_to_fs(self.url, **options.get(protocol, options))

    def child(self, name: str) -> "RemoteStore":
        # In a chained URL, the path is that of the first link that has one.
        protocol, _, rest = self.url.partition("://")
        path, separator, links = rest.partition("::")
        return RemoteStore(f"{protocol}://{f'{path}/' if path else ''}{name}{separator}{links}")

    def entries(self) -> dict[str, int | None]:
        with self._explained("list"):
            self._fs.invalidate_cache(self._root)
            try:
                listing = self._fs.ls(self._root, detail=True)
            except FileNotFoundError as error:
                if self._lacks_bucket(error):
                    raise CheckpointError(self._no_bucket()) from error
                return {}
        found: dict[str, int | None] = {}
        for entry in listing:
            is_folder = entry["type"] == "directory"
            if entry["name"].strip("/") != self._root.strip("/"):
                found[entry["name"].rstrip("/").rpartition("/")[2]] = None if is_folder else entry["size"] or 0
            elif not is_folder and not entry["name"].endswith("/"):  # with the slash, it marks a folder
                raise CheckpointError(f"{self.url} is a file. Give a folder.")
        return {name: size for name, size in found.items() if name not in ("", ".", "..")}

    def tree(self) -> dict[str, FileInfo]:
        with self._explained("list"):
            self._fs.invalidate_cache(self._root)
            listing = self._fs.find(self._root, detail=True)
        if not listing:
            self.entries()  # `find` takes a missing bucket for an empty one
        prefix = self._path("").lstrip("/")
        return {
            path.lstrip("/").removeprefix(prefix): FileInfo(entry["size"] or 0, _modified(entry))
            for path, entry in listing.items()
            if entry["type"] == "file" and path.lstrip("/").startswith(prefix) and not path.endswith("/")
        }

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes | None]:
        wanted = [(name, start, stop) for name, start, stop in ranges if start < stop]  # S3 has no empty range
        if not wanted:
            return [b""] * len(ranges)
        names, starts, stops = map(list, zip(*wanted, strict=True))
        with self._explained("read from"):
            replies = iter(self._fs.cat_ranges(list(map(self._path, names)), starts, stops, on_error="return"))
            return [_bytes_of(next(replies)) if start < stop else b"" for _, start, stop in ranges]

    def write(self, name: str, data: bytes) -> None:
        with self._explained("write", name):
            self._fs.pipe_file(self._prepared(name), data)

    def write_stream(self, name: str, chunks: Chunks) -> None:
        with self._explained("write", name):
            # Not a `with` block: leaving one by an exception publishes what was written so far.
            stream = self._fs.open(self._prepared(name), "wb")
            try:
                for chunk in chunks:
                    stream.write(chunk)
                stream.close()
            except BaseException:
                self._discard(stream, name)
                raise

    def create(self, name: str, data: bytes, copy_of: str | None = None) -> bool:
        if not data:
            raise ValueError("s3fs ignores the condition on an empty write")
        with self._explained("write", name):
            try:
                with _MEMORY_LOCK if self._protocol == "memory" else nullcontext():
                    self._fs.pipe_file(self._prepared(name), data, mode="create")
            except Exception as error:
                # Each store reports a lost race in its own way, and a lost reply can look like one. The file decides.
                [there] = self.read_ranges([(name, 0, len(data) + 1)])
                if there is None:
                    raise error
                return there == data
        return True

    def remove(self, name: str) -> None:
        with self._explained("delete", name), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def remove_all(self, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(self.remove, names))

    def abort_uploads(self) -> None:
        pass

    def remove_if_empty(self) -> None:
        if self._has_folders():
            with suppress(Exception):
                self._fs.rmdir(self._root)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if self._root else name

    def _has_folders(self) -> bool:
        """On an object store, making or removing a folder could make or remove the bucket."""
        return self._protocol not in _EXTRAS and self._protocol != "memory"

    def _prepared(self, name: str) -> str:
        path = self._path(name)
        if self._has_folders():
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _discard(self, stream: Any, name: str) -> None:
        with suppress(Exception):
            stream.discard()  # aborts a multipart upload, whose parts no listing shows
        if isinstance(stream, AbstractBufferedFile):
            stream.closed = True  # or it would be published when it is collected
        with suppress(CheckpointError):
            self.remove(name)

    def _lacks_bucket(self, error: FileNotFoundError) -> bool:
        if _EXTRAS.get(self._protocol) == "s3":
            return _s3_code(error) == "NoSuchBucket"
        return self._protocol in _EXTRAS and not self._fs.exists(self._root.partition("/")[0])

    def _no_bucket(self) -> str:
        return f"The bucket of {self.url} does not exist. Check its name and the endpoint, or create it."

    @contextmanager
    def _explained(self, action: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # each store's client has its own exceptions
            if _s3_code(error) == "NoSuchBucket":
                raise CheckpointError(self._no_bucket()) from error
            reason = str(error).strip().rstrip(".") or type(error).__name__
            where = f"{self.url}/{name}" if name else self.url
            raise CheckpointError(f"Cannot {action} {where}: {reason}. {self._cure(error)}") from error

    def _cure(self, error: Exception) -> str:
        if isinstance(error, ImportError):
            extra = _EXTRAS.get(self._protocol)
            return f"Run `pip install 'rankmesh[{extra}]'`." if extra else "Install that package on every host."
        if isinstance(error, PermissionError) or "credential" in f"{type(error).__name__} {error}".lower():
            return "Check the store's credentials on every host, and that they may list, read and write there."
        return "Check the URL, and that the store can be reached."


def _modified(entry: dict[str, Any]) -> float | None:
    for key in ("LastModified", "last_modified", "mtime", "created"):
        if isinstance(value := entry.get(key), datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return value
    return None


def _bytes_of(reply: bytes | Exception) -> bytes | None:
    if not isinstance(reply, Exception):
        return reply
    if _s3_code(reply) == "InvalidRange":  # the file ends before the range starts
        return b""
    if isinstance(reply, FileNotFoundError) and _s3_code(reply) != "NoSuchBucket":
        return None
    raise reply


def _s3_code(error: Exception) -> str | None:
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None
