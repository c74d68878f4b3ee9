"""The start of a save, and each rank's part of it. Nothing here counts until `finalize` publishes the manifest."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, product

import msgspec
import numpy as np
from blake3 import blake3

from rankmesh.checkpoint import keys, layout
from rankmesh.checkpoint.commit import (
    already_there,
    blaming_a_rival,
    clear_unless_committed,
    is_open,
    open_attempt,
    refuse_hiding,
)
from rankmesh.checkpoint.disk_writes import ALIGNMENT, CHUNKS_HELD, aligned_bytes
from rankmesh.checkpoint.index import DTYPE, ITEM_BYTES, Shard, StoredBox
from rankmesh.checkpoint.manifest import FileDigest
from rankmesh.checkpoint.store import Store, Url, open_store
from rankmesh.checkpoint.tensor_file import encode_header
from rankmesh.checkpoint.tiles import LARGEST_TILE, tile_shape
from rankmesh.spec.boxes import Box, Part, Shape
from rankmesh.spec.errors import CheckpointError

_CHUNK_BYTES = 16 << 20  # with less in flight, a fast disk waits while the writing threads wake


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
    try:
        with blaming_a_rival(store.url):
            open_attempt(store, attempt.id)
    except CheckpointError:
        store.retry_seconds = 0
        with suppress(CheckpointError):
            clear_unless_committed(store, attempt.id)
        if attempt.makes_folder:
            store.remove_if_empty()
        raise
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
    header = encode_header((entry for part in parts for entry in _entries(part)), DTYPE)
    digests: list[bytes] = []
    with blaming_a_rival(attempt.url):
        if not is_open(open_store(attempt.url), attempt.id):
            raise CheckpointError(
                f"Rank {rank} does not see the save that has begun in {attempt.url}, so nothing was saved. Unless it "
                "was just cleared, every rank must see the same folder: use a shared file system or an object store."
            )
        attempt.folder().write_stream(layout.shard_file(rank), partial(_chunks, header, parts, digests))
    boxes, offset = [], len(header)
    for part, of_part in zip(parts, digests, strict=True):
        boxes.append((part.name, StoredBox(part.box, rank, offset, tile_shape(part.box.shape), of_part)))
        offset += part.box.size * ITEM_BYTES
    return Receipt(attempt.id, Shard(rank, offset, FileDigest.of(header)), boxes)


def _cuts(box: Box) -> list[list[slice]]:
    """Where the tiles lie on each axis, counted from the box's corner. Their product is in storage order."""
    return [
        [slice(first, min(first + edge, length)) for first in range(0, length, edge)]
        for length, edge in zip(box.shape, tile_shape(box.shape), strict=True)
    ]


def _entries(part: Part) -> Iterator[tuple[str, Shape]]:
    cuts = _cuts(part.box)
    spans = [
        [f"{at + cut.start}:{at + cut.stop}" for cut in axis] for at, axis in zip(part.box.start, cuts, strict=True)
    ]
    lengths = [[cut.stop - cut.start for cut in axis] for axis in cuts]
    return zip((f"{part.name}[{','.join(place)}]" for place in product(*spans)), product(*lengths), strict=True)


def _chunks(header: bytes, parts: Sequence[Part], digests: list[bytes]) -> Iterator[memoryview]:
    """The shard's bytes, in aligned chunks. It sets `digests` to those of each part's tiles, as they go by."""
    digests.clear()
    size = max(len(header), _CHUNK_BYTES + LARGEST_TILE * ITEM_BYTES)
    buffers = cycle(aligned_bytes(size) for _ in range(CHUNKS_HELD + 1))
    chunk, filled = next(buffers), len(header)
    chunk.data[:filled] = header
    for part in parts:
        of_part = []
        for place in product(*_cuts(part.box)):
            if filled >= _CHUNK_BYTES:
                rest = chunk[filled - filled % ALIGNMENT : filled]
                yield chunk.data[: filled - len(rest)]
                chunk, filled = next(buffers), len(rest)
                chunk[:filled] = rest
            tile = part.values[place]
            np.ndarray(tile.shape, "<f4", chunk, filled)[...] = tile
            start, filled = filled, filled + tile.size * ITEM_BYTES
            of_part.append(blake3(chunk.data[start:filled]).digest())
        digests.append(b"".join(of_part))
    yield chunk.data[:filled]
