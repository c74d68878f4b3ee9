"""The end of a save: check the ranks' receipts, sign, and commit with one atomic create. Or clear the attempt.

Storage cannot tell a dead save from a slow one, so an attempt's fate is decided by who creates its fence first:
its finalizer, or whoever wants to clear it.
"""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import msgspec

from rankmesh import __version__
from rankmesh.checkpoint import keys, layout
from rankmesh.checkpoint.index import DTYPE, IndexedTensor, Shard, encode_indexes
from rankmesh.checkpoint.manifest import (
    MAX_MANIFEST_BYTES,
    Contents,
    FileDigest,
    IndexFile,
    Manifest,
    decode_manifest,
    encode_manifest,
)
from rankmesh.checkpoint.store import Store, open_store
from rankmesh.checkpoint.writer import Attempt, Receipt, already_there
from rankmesh.spec.errors import CheckpointError
from rankmesh.spec.results import CheckpointInfo

logger = logging.getLogger(__name__)

_COMMIT = b"commit\n"
_CLEAR = b"clear\n"


def finalize(attempt: Attempt, contents: Contents, receipts: Sequence[Receipt]) -> CheckpointInfo:
    """On the finalizer, with every rank's receipt. On return the checkpoint is committed and durable."""
    store, folder = open_store(attempt.url), attempt.folder()
    if _is_committed(attempt):  # so that a repeated call can neither rewrite nor clear it
        raise already_there(attempt.url)
    with _cleared_on_failure(attempt):
        key = keys.signing_key()
        shards = _shards(attempt, receipts)
        manifest, indexes = _describe(attempt, contents, shards, _tensors(attempt, contents, receipts))
        data = encode_manifest(manifest, key)
        decode_manifest(data, attempt.url)  # never publish what a reader would refuse
        if not folder.create(layout.FENCE, _COMMIT):
            raise CheckpointError(f"The save to {attempt.url} was given up for dead and cleared. Save again.")
        # Only behind the fence does a file that is seen stay.
        _check_visible(folder, shards)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(folder.write, indexes.keys(), indexes.values()))
    _publish(attempt, store, data)
    with suppress(CheckpointError):
        folder.remove(layout.FENCE)  # the manifest now protects the attempt
    return CheckpointInfo(attempt.url, contents.step, manifest.size_bytes, key.public)


def abandon(attempt: Attempt) -> None:
    """Clear an attempt that will not be finalized, once its ranks have stopped writing. Never raises.

    An attempt that is committed, or whose commit may still arrive, is left alone.
    """
    with _best_effort(attempt):
        folder = attempt.folder()
        if folder.entries() and not _fence_for_clearing(folder):
            return
        if _is_committed(attempt):
            folder.remove(layout.FENCE)
        else:
            _clear(attempt)


def _fence_for_clearing(folder: Store) -> bool:
    try:
        return folder.create(layout.FENCE, _CLEAR)
    except CheckpointError:
        # A full disk has no room for a fence, and needs the clearing most. The caller owns this attempt and starts
        # no finalizer after giving it up, so it is enough that none has been here.
        return folder.read(layout.FENCE) in (None, _CLEAR)


def _shards(attempt: Attempt, receipts: Sequence[Receipt]) -> list[Shard]:
    if any(receipt.attempt != attempt.id for receipt in receipts):
        raise CheckpointError(f"The save to {attempt.url} was given a receipt of another save.")
    shards = sorted((receipt.shard for receipt in receipts if receipt.shard), key=lambda shard: shard.rank)
    if len({shard.rank for shard in shards}) < len(shards):
        raise CheckpointError(f"The save to {attempt.url} was given two receipts of one rank.")
    return shards


def _tensors(attempt: Attempt, contents: Contents, receipts: Sequence[Receipt]) -> dict[str, IndexedTensor]:
    refused = f"Nothing was saved to {attempt.url}, because the ranks did not write each value exactly once"
    tensors = {name: IndexedTensor(DTYPE, shape, []) for name, shape in contents.tensors().items()}
    for receipt in receipts:
        for name, stored in receipt.boxes:
            if name not in tensors:
                raise CheckpointError(f"{refused}: rank {stored.rank} wrote {name}, which is not part of the slot.")
            tensors[name].boxes.append(stored)
    for name, tensor in tensors.items():
        if problem := tensor.problem():
            raise CheckpointError(f"{refused}: in {name}, {problem}.")
    return tensors


def _describe(
    attempt: Attempt, contents: Contents, shards: list[Shard], tensors: dict[str, IndexedTensor]
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and the index files by name."""
    files = {layout.SHARD_LIST: msgspec.json.encode(shards)}
    indexes = []
    for number, (first, data) in enumerate(encode_indexes(tensors)):
        files[layout.index_file(number)] = data
        indexes.append(IndexFile(first, FileDigest.of(data)))
    manifest = Manifest(
        contents=contents,
        created=datetime.now(UTC).isoformat(timespec="microseconds"),
        writer=__version__,
        attempt=attempt.id,
        size_bytes=sum(shard.size for shard in shards) + sum(map(len, files.values())),
        shard_list=FileDigest.of(files[layout.SHARD_LIST]),
        indexes=tuple(indexes),
    )
    return manifest, files


def _check_visible(folder: Store, shards: Sequence[Shard]) -> None:
    sizes = folder.entries()
    for shard in shards:
        if sizes.get(name := layout.shard_file(shard.rank)) != shard.size:
            raise CheckpointError(
                f"Rank {shard.rank} wrote {folder.child(name).url}, but that file is missing or incomplete here, so "
                "nothing was saved. Every rank must see the same folder: use a shared file system or an object store."
            )


def _publish(attempt: Attempt, store: Store, data: bytes) -> None:
    try:
        won = store.create(layout.MANIFEST, data)
    except CheckpointError:
        # A request to a remote store may still arrive, and must then find its shards.
        with _best_effort(attempt):
            if store.is_local and not _is_committed(attempt):
                _clear(attempt)
        raise
    if not won:
        with _best_effort(attempt):
            _clear(attempt)
        raise already_there(attempt.url)


def _is_committed(attempt: Attempt) -> bool:
    """Whether the manifest names this attempt. Its signature does not matter: when in doubt, keep the shards."""
    [data] = open_store(attempt.url).read_ranges([(layout.MANIFEST, 0, MAX_MANIFEST_BYTES)])
    return data is not None and attempt.id.encode() in data


def _clear(attempt: Attempt) -> None:
    store, folder = open_store(attempt.url), attempt.folder()
    # The fence goes last: a finalizer that wins it afterwards finds its shards gone, and fails.
    for name in sorted(folder.entries(), key=lambda name: name == layout.FENCE):
        folder.remove(name)
    folder.remove_if_empty()
    store.child(layout.SHARDS).remove_if_empty()
    if attempt.makes_folder:
        store.remove_if_empty()


@contextmanager
def _cleared_on_failure(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with _best_effort(attempt):
            _clear(attempt)
        raise


@contextmanager
def _best_effort(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning(f"The files of a failed save may remain in {attempt.url}; no load uses them. {error}")
