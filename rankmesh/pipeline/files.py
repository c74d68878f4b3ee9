"""Data files from any fsspec URL, as records. What a file is follows from its bytes where they say so."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import Any

import fsspec

from rankmesh.pipeline.records import Record, csv_records, json_records
from rankmesh.spec.errors import ConfigError, DataError

FORMATS = "JSON Lines, a JSON array, CSV or Parquet"

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_DECOMPRESSORS = {rb"\x1f\x8b": gzip.decompress, rb"BZh\d1AY": bz2.decompress, rb"\xfd7zXZ": lzma.decompress}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}


def read_records(url: str, encoding: str | None = None) -> Iterator[Record]:
    """The rows of a file, or of all files that match a `*` in the order of their names."""
    for name, content in _contents(url):
        content = _decompress(name, content)
        for magic, kind in _OTHER_FORMATS.items():
            if content.startswith(magic):
                raise DataError(f"{name} is {kind}. Give {FORMATS}.")
        if content.startswith(b"PAR1"):
            yield from _parquet_records(name, content)
            continue
        text = decode_text(name, content, encoding)
        suffix = re.sub(r"\.(gz|bz2|xz)$", "", name.lower()).rpartition(".")[2]
        is_json = suffix in ("json", "jsonl", "ndjson") or (
            suffix not in ("csv", "tsv") and re.match(r"\s*[\[{]", text)
        )
        yield from (json_records if is_json else csv_records)(name, text)


def decode_text(name: str, content: bytes, encoding: str | None = None) -> str:
    """The text, with `\\n` for every line end. A byte that cannot be decoded becomes a lone surrogate."""
    marked = next((codec for mark, codec in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), None)
    # All these formats begin with ASCII, which UTF-16 pads with a zero byte.
    unmarked = "utf-16-be" if content[:1] == b"\0" else "utf-16-le" if content[1:2] == b"\0" else "utf-8"
    codec = marked or encoding or unmarked
    try:
        text = content.decode(codec, errors="surrogateescape")
    except LookupError:
        raise ConfigError(f"--encoding {encoding} is unknown. Examples: utf-8, cp1252, shift_jis.") from None
    except UnicodeError as error:
        raise DataError(f"{name} is not valid {codec}: {error}. Name its encoding with --encoding.") from None
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(url: str) -> bytes:
    """Raises OSError, also for a protocol that is unknown or whose package is missing."""
    try:
        filesystem, path = fsspec.url_to_fs(url)
        return filesystem.cat_file(path)
    except OSError:
        raise
    except Exception as error:  # every store's client has errors of its own
        raise OSError(str(error) or type(error).__name__) from error


def _contents(url: str) -> Iterator[tuple[str, bytes]]:
    for name in _matches(url) if "*" in url else [url]:
        try:
            yield name, read_bytes(name)
        except FileNotFoundError:
            raise DataError(f"{name} does not exist.") from None
        except IsADirectoryError:
            raise DataError(f"{name} is a folder. Name a file, or several as '{name.rstrip('/')}/*.jsonl'.") from None
        except OSError as error:
            raise DataError(f"{name} cannot be read: {error}") from None


def _matches(pattern: str) -> list[str]:
    try:
        filesystem, path = fsspec.url_to_fs(pattern)
        paths = sorted(filesystem.glob(path))
    except Exception as error:
        raise DataError(f"{pattern} cannot be listed: {error}") from None
    if not paths:
        raise DataError(f"no file matches {pattern}.")
    return [filesystem.unstrip_protocol(path).removeprefix("file://") for path in paths]


def _decompress(name: str, content: bytes) -> bytes:
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, content):
            try:
                return decompress(content)
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
                raise DataError(f"{name} is damaged or cut short: {error}") from None
    return content


def _parquet_records(name: str, content: bytes) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(io.BytesIO(content)).iter_batches(batch_size=256)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, 1):
            yield Record(f"{name} row {number}", _without_nulls(row))
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise DataError(f"{name} is damaged or cut short: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all others, so a tool call would gain every other tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
