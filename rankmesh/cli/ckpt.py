"""`rankmesh ckpt`: look at checkpoints without starting ranks."""

import math
from collections.abc import Sequence
from json import dumps
from typing import Any

import msgspec
from cyclopts import App, Parameter

from rankmesh.checkpoint.catalog import Found, survey
from rankmesh.checkpoint.manifest import Contents
from rankmesh.checkpoint.reader import Checkpoint
from rankmesh.checkpoint.store import open_store
from rankmesh.spec.errors import CheckpointError
from rankmesh.spec.lora import trainable_tensors
from rankmesh.spec.options import whole_number

app = App(name="ckpt", help="List, inspect and verify checkpoints.", default_parameter=Parameter(negative=()))


@app.command
def ls(url: str, /, *, depth: int = 3, json: bool = False) -> None:
    """List the checkpoints in a folder. Only manifests are read; `verify` checks the tensors.

    Parameters
    ----------
    url
        A checkpoint, a run folder, or a folder of runs.
    depth
        How many folders deep to look.
    json
        Print JSON.
    """
    store = open_store(url)
    found = survey(store, whole_number("--depth", depth, 0))
    rows = [_row(one) for one in found]
    if json:
        print(dumps(rows, indent=2))
    elif not found:
        print(f"There are no checkpoints in {store.url}.")
    else:
        _print_table([("STEP", "STATUS", "SIZE", "SAVED (UTC)", "URL"), *map(_cells, rows)])
        for one in found:
            if one.problem:
                print(_printable(one.problem))


@app.command
def show(url: str, /, *, tensors: bool = False, json: bool = False) -> None:
    """Show a checkpoint's settings, base model and signer.

    Parameters
    ----------
    url
        A checkpoint, or a run folder for its newest.
    tensors
        Also list the stored tensors.
    json
        Print JSON.
    """
    checkpoint = Checkpoint.open(url)
    contents = checkpoint.contents
    parameters = sum(map(math.prod, trainable_tensors(contents.base.shape, contents.lora).values()))
    if json:
        report = _summary(checkpoint) | msgspec.to_builtins(contents) | {"parameters": parameters}
        print(dumps(report | ({"tensors": contents.tensors()} if tensors else {}), indent=2))
        return
    base = contents.base
    _print_table(
        [
            ("url", checkpoint.url),
            ("step", str(checkpoint.step)),
            ("slot", f"{contents.slot}: {_kind(contents)}"),
            ("parameters", f"{parameters:,}"),
            ("optimizer", f"Adam, updates: {contents.updates}" if contents.updates else "no update yet"),
            ("base model", f"{base.name} at {base.revision}" if base.revision else base.name),
            ("identity", base.identity),
            ("trained with", f"{contents.topology}, {contents.dtype}"),
            ("saved (UTC)", _time(checkpoint.created)),
            ("size", _size(checkpoint.size_bytes)),
            ("signer", checkpoint.signer),
            ("extra", dumps(contents.extra, ensure_ascii=False)),
        ]
    )
    if tensors:
        print()
        _print_table([(name, str(list(shape))) for name, shape in contents.tensors().items()])


@app.command
def verify(url: str, /, *, json: bool = False) -> None:
    """Check a checkpoint's signature and every byte of it. The exit status is 1 if anything is wrong.

    Parameters
    ----------
    url
        A checkpoint, or a run folder for its newest.
    json
        Print JSON.
    """
    try:
        checkpoint = Checkpoint.open(url)
        checkpoint.verify()
    except CheckpointError as error:
        if json:
            print(dumps({"url": url, "ok": False, "problem": str(error)}, indent=2))
        raise
    if json:
        print(dumps(_summary(checkpoint) | {"ok": True, "problem": None}, indent=2))
    else:
        size = _size(checkpoint.size_bytes)
        print(_printable(f"{checkpoint.url} is ok: step {checkpoint.step}, {size}, signed by {checkpoint.signer}."))


def _summary(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: getattr(checkpoint, name) for name in ("url", "step", "size_bytes", "created", "signer")}


def _row(found: Found) -> dict[str, Any]:
    signed = found.signed
    return {
        "url": found.url,
        "step": found.step,
        "status": found.status,
        "size_bytes": signed and signed.manifest.size_bytes,
        "created": signed and signed.manifest.created,
        "signer": signed and signed.signer,
        "problem": found.problem,
    }


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    return (
        "-" if row["step"] is None else str(row["step"]),
        row["status"],
        "-" if row["size_bytes"] is None else _size(row["size_bytes"]),
        _time(row["created"] or "-"),
        row["url"],
    )


def _kind(contents: Contents) -> str:
    lora = contents.lora
    return (
        "every weight"
        if lora is None
        else f"LoRA of rank {lora.rank}, alpha {lora.alpha:g}, on {', '.join(lora.targets)}"
    )


def _time(created: str) -> str:
    return created[:19].replace("T", " ")


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _printable(text: str) -> str:
    """Names come from a store that others can write to, and must not carry commands for the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
