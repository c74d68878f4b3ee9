"""The start of a save, and each rank's part of it. Nothing here counts until `finalize` publishes the manifest."""

import os
import uuid
from collections.abc import Iterator, Sequence

import msgspec
from blake3 import blake3

from rankmesh.checkpoint import keys, layout
from rankmesh.checkpoint.commit import already_there, is_open, open_attempt, refuse_hiding
from rankmesh.checkpoint.index import DTYPE, ITEM_BYTES, Shard, StoredBox
from rankmesh.checkpoint.manifest import FileDigest
from rankmesh.checkpoint.store import Store, Url, open_store
from rankmesh.checkpoint.tensor_file import encode_header, raw_bytes
from rankmesh.checkpoint.tiles import tile_shape, tiles
from rankmesh.spec.boxes import Box, Part
from rankmesh.spec.errors import CheckpointError


class Attempt(msgspec.Struct, frozen=True):
    """One try at saving to `url`. It has a folder of its own, so no save overwrites another's bytes."""

    url: str
    id: str
    makes_folder: bool = False  # `url` did not exist before, so a failure removes it again

    def folder(self) -> Store:
        return open_store(self.url).child(layout.attempt_folder(self.id))


class Receipt(msgspec.Struct, frozen=True):
    """What one rank has made durable."""

    attempt: str
    shard: Shard | None  # None if it had nothing to write
    boxes: list[tuple[str, StoredBox]]


def begin_save(url: Url) -> Attempt:
    """On the finalizer, before any rank writes: fail now if the save could not be published."""
    store = open_store(url)
    entries = store.entries()
    if layout.MANIFEST in entries:
        raise already_there(store.url)
    refuse_hiding(store, entries)
    key = keys.signing_key()
    if not store.is_local:
        keys.remind_to_keep(key)
    attempt = Attempt(store.url, uuid.uuid4().hex, makes_folder=store.is_local and not os.path.exists(store.url))
    open_attempt(store, attempt.id)
    return attempt


def write_shard(attempt: Attempt, rank: int, parts: Sequence[Part]) -> Receipt:
    """On each rank. The values must not change until this returns; the shard is durable when it does."""
    for part in parts:
        if part.values.shape != part.box.shape:
            raise CheckpointError(
                f"Rank {rank} gave values of shape {part.values.shape} for {part.box} of {part.name}."
            )
    parts = [part for part in parts if part.box.size]
    if not parts:
        return Receipt(attempt.id, None, [])
    if not is_open(open_store(attempt.url), attempt.id):
        raise CheckpointError(
            f"Rank {rank} does not see the save that has begun in {attempt.url}, so nothing was saved. Unless that "
            "save was just cleared, every rank must see the same folder: use a shared file system or an object store."
        )
    edges = [tile_shape(part.box.shape) for part in parts]
    cuts = [[tile.box for tile in tiles(part.box, edge)] for part, edge in zip(parts, edges, strict=True)]
    header = encode_header(
        ((_entry_name(part.name, box), box.shape) for part, cut in zip(parts, cuts, strict=True) for box in cut), DTYPE
    )
    boxes: list[tuple[str, StoredBox]] = []

    def chunks() -> Iterator[bytes | memoryview]:
        yield header
        offset = len(header)
        for part, edge, cut in zip(parts, edges, cuts, strict=True):
            digests = []
            for box in cut:
                data = raw_bytes(part.values[box.within(part.box).slices], DTYPE)
                digests.append(blake3(data).digest())
                yield data
            boxes.append((part.name, StoredBox(part.box, rank, offset, edge, b"".join(digests))))
            offset += part.box.size * ITEM_BYTES

    attempt.folder().write_stream(layout.shard_file(rank), chunks())
    size = len(header) + ITEM_BYTES * sum(part.box.size for part in parts)
    return Receipt(attempt.id, Shard(rank, size, FileDigest.of(header)), boxes)


def _entry_name(name: str, box: Box) -> str:
    return f"{name}[{','.join(f'{start}:{stop}' for start, stop in zip(box.start, box.stop, strict=True))}]"
