"""Range reads from the files that a manifest vouches for. No byte is used before its digest has matched."""

import bisect
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec
import numpy as np
from blake3 import blake3

from rankmesh.checkpoint import layout
from rankmesh.checkpoint.index import DIGEST_BYTES, ITEM_BYTES, IndexedTensor, Shard, StoredBox
from rankmesh.checkpoint.manifest import FileDigest, Manifest
from rankmesh.checkpoint.store import Range, open_store
from rankmesh.checkpoint.tiles import is_inside, tiles
from rankmesh.spec.boxes import Box
from rankmesh.spec.errors import CheckpointError

T = TypeVar("T")

_BATCH_BYTES = 64 << 20  # fetched at once
_RANGE_BYTES = 8 << 20  # neighbouring tiles are joined up to this size; an object store serves ranges in parallel


class _Piece(msgspec.Struct, frozen=True):
    """One stored tile."""

    rank: int
    offset: int
    size: int
    digest: bytes
    name: str
    box: Box


_Batch = dict[_Piece, list[tuple[Box, np.ndarray]]]  # each tile, and the arrays that wait for it


class ShardReader:
    def __init__(self, url: str, manifest: Manifest, advice: str) -> None:
        """`advice` ends each message about damage."""
        self._url, self._manifest, self._advice = url, manifest, advice
        self._folder = open_store(url).child(layout.attempt_folder(manifest.attempt))
        self._first_names = [index.first for index in manifest.indexes]
        self._indexes: dict[int, dict[str, msgspec.Raw]] = {}
        self._tensors: dict[str, IndexedTensor] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ShardReader, (self._url, self._manifest, self._advice)

    def tensor(self, name: str) -> IndexedTensor:
        """How a tensor is stored. Its boxes cover it exactly once."""
        if name not in self._tensors:
            number = bisect.bisect_right(self._first_names, name) - 1
            if number < 0 or name not in (index := self._index(number)):
                raise CheckpointError(f"{self._url} holds no tensor called {name}.")
            tensor = self._decode(index[name], IndexedTensor, layout.index_file(number))
            if problem := tensor.problem():
                raise self._damaged(f"in the index of {name}, {problem}")
            self._tensors[name] = tensor
        return self._tensors[name]

    def read(self, requests: Iterable[tuple[str, Box]]) -> Iterator[np.ndarray]:
        batch: _Batch = {}
        planned: list[np.ndarray] = []  # complete once the batch has been fetched
        held = 0
        for name, box in requests:
            tensor = self.tensor(name)
            if not is_inside(box, tensor.shape):
                raise CheckpointError(f"{name} in {self._url} has shape {list(tensor.shape)}, so it lacks {box}.")
            values = np.empty(box.shape, np.float32)
            for piece in _pieces(name, tensor.boxes, box):
                if held >= _BATCH_BYTES:
                    self._fill(batch)
                    yield from planned
                    batch, planned, held = {}, [], 0
                batch.setdefault(piece, []).append((box, values))
                held += piece.size
            planned.append(values)
        self._fill(batch)
        yield from planned

    def check_sizes(self) -> list[Shard]:
        """Check, with one listing, that every file is there and neither cut nor extended."""
        data = self._checked_file(layout.SHARD_LIST, self._manifest.shard_list)
        shards = self._decode(data, list[Shard], layout.SHARD_LIST)
        expected = {layout.shard_file(shard.rank): shard.size for shard in shards}
        expected |= {layout.index_file(number): index.file.size for number, index in enumerate(self._manifest.indexes)}
        sizes = self._folder.entries()
        for name, size in expected.items():
            if sizes.get(name) is None:
                raise self._damaged(f"{self._path(name)} is missing")
            if sizes[name] != size:
                raise self._damaged(f"{self._path(name)} has {sizes[name]} bytes, not {size}")
        return shards

    def check_headers(self) -> list[Shard]:
        """Check the sizes, and the bytes of each shard that belong to no tile."""
        shards = self.check_sizes()
        at_once = max(1, _BATCH_BYTES // max((shard.header.size for shard in shards), default=1))
        for first in range(0, len(shards), at_once):
            some = shards[first : first + at_once]
            ranges = [(layout.shard_file(shard.rank), 0, shard.header.size) for shard in some]
            for shard, data in zip(some, self._folder.read_ranges(ranges), strict=True):
                if data is None or not shard.header.matches(data):
                    raise self._damaged(f"the header of {self._path(layout.shard_file(shard.rank))} has changed")
        return shards

    def check_everything(self) -> None:
        shards = self.check_headers()
        expected = self._manifest.contents.tensors()
        names = [name for number in range(len(self._first_names)) for name in self._index(number)]
        if len(names) != len(expected) or {name: self.tensor(name).shape for name in names} != expected:
            raise self._damaged("its tensors are not those that its settings call for")
        boxes = [(name, stored) for name in names for stored in self.tensor(name).boxes]
        boxes.sort(key=lambda item: (item[1].rank, item[1].offset))
        ends = {shard.rank: shard.header.size for shard in shards}
        batch: _Batch = {}
        held = 0
        for name, stored in boxes:
            if ends.get(stored.rank) != stored.offset:
                raise self._damaged(f"its index leaves a gap or an overlap before {name}")
            ends[stored.rank] += stored.box.size * ITEM_BYTES
            for piece in _pieces(name, [stored], stored.box):
                batch[piece] = []
                held += piece.size
                if held >= _BATCH_BYTES:
                    self._fill(batch)
                    batch, held = {}, 0
        self._fill(batch)
        if ends != {shard.rank: shard.size for shard in shards}:
            raise self._damaged("a shard holds bytes that its index does not account for")

    def _fill(self, batch: _Batch) -> None:
        runs = _runs(batch)
        ranges: list[Range] = [
            (layout.shard_file(run[0].rank), run[0].offset, run[-1].offset + run[-1].size) for run in runs
        ]
        for run, (file, start, stop), data in zip(runs, ranges, self._folder.read_ranges(ranges), strict=True):
            if data is None or len(data) != stop - start:
                raise self._damaged(f"{self._path(file)} is {'missing' if data is None else 'cut short'}")
            for piece in run:
                raw = memoryview(data)[piece.offset - start :][: piece.size]
                if blake3(raw).digest() != piece.digest:
                    raise self._damaged(f"the values of {piece.name} in {self._path(file)} do not match their digest")
                tile = np.frombuffer(raw, "<f4").reshape(piece.box.shape)
                for box, values in batch[piece]:
                    if shared := box.overlap(piece.box):
                        values[shared.within(box).slices] = tile[shared.within(piece.box).slices]

    def _index(self, number: int) -> dict[str, msgspec.Raw]:
        if number not in self._indexes:
            name = layout.index_file(number)
            data = self._checked_file(name, self._manifest.indexes[number].file)
            self._indexes[number] = self._decode(data, dict[str, msgspec.Raw], name)
        return self._indexes[number]

    def _checked_file(self, name: str, digest: FileDigest) -> bytes:
        [data] = self._folder.read_ranges([(name, 0, digest.size + 1)])
        if data is None or not digest.matches(data):
            raise self._damaged(f"{self._path(name)} {'is missing' if data is None else 'does not match its digest'}")
        return data

    def _decode(self, data: bytes | msgspec.Raw, kind: type[T], name: str) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"{self._path(name)} cannot be understood ({error})") from None

    def _path(self, name: str) -> str:
        return f"{layout.attempt_folder(self._manifest.attempt)}/{name}"

    def _damaged(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._url} is damaged or has been altered: {what}. {self._advice}")


def _pieces(name: str, boxes: Iterable[StoredBox], wanted: Box) -> Iterator[_Piece]:
    for stored in boxes:
        for tile in tiles(stored.box, stored.tile, wanted):
            offset = stored.offset + tile.elements_before * ITEM_BYTES
            digest = stored.digests[tile.number * DIGEST_BYTES : (tile.number + 1) * DIGEST_BYTES]
            yield _Piece(stored.rank, offset, tile.box.size * ITEM_BYTES, digest, name, tile.box)


def _runs(pieces: Iterable[_Piece]) -> list[list[_Piece]]:
    """Groups of tiles that lie end to end in one file."""
    runs: list[list[_Piece]] = []
    for piece in sorted(pieces, key=lambda piece: (piece.rank, piece.offset)):
        last = runs[-1][-1] if runs else None
        follows = last is not None and (last.rank, last.offset + last.size) == (piece.rank, piece.offset)
        if follows and piece.offset - runs[-1][0].offset < _RANGE_BYTES:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs
