"""What a supervised run keeps in its checkpoints, and whether a command continues that run."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from rankmesh.checkpoint.identity import whole_identity
from rankmesh.checkpoint.manifest import BaseModel
from rankmesh.checkpoint.model_folder import ModelFolder
from rankmesh.checkpoint.reader import Checkpoint
from rankmesh.checkpoint.store import Store
from rankmesh.pipeline.data_options import DataOptions
from rankmesh.pipeline.dataset import Dataset
from rankmesh.pipeline.recipe import flag
from rankmesh.spec.errors import CheckpointNotFound, ConfigError

_KEY = "supervised"
# What a run may change when it branches off another. The rest decides the order of the data, or the tensors.
OPTIMIZER_FLAGS = tuple(map(flag, ("lr", "warmup_steps", "decay", "weight_decay", "clip", "adam_betas", "adam_eps")))


class DataStamp(msgspec.Struct, frozen=True):
    """Only `digest` decides whether data is the same. The rest helps to say what changed."""

    digest: str
    url: str
    rows: int
    tokens: int
    options: dict[str, Any]  # by flag

    @classmethod
    def of(cls, dataset: Dataset, options: DataOptions) -> "DataStamp":
        tokens = sum(len(sample.tokens) for sample in dataset.samples)
        given = {flag(name): value for name, value in vars(options).items()}
        return cls(dataset.digest(), dataset.url, len(dataset.rows), tokens, given)

    def __str__(self) -> str:
        return f"{self.url} ({self.rows:,} rows, {self.tokens:,} tokens, digest {self.digest[:8]})"


class RunState(msgspec.Struct, frozen=True):
    """The place in the data and the learning rate are not here: both follow from this and the step."""

    started: datetime  # for templates that print the date, so that tomorrow's samples are today's
    settings: dict[str, Any]  # by flag
    data: DataStamp
    last_step: int
    command: list[str] = []  # the arguments that resume it, but for --out

    def as_extra(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: metrics[name] for name in ("loss", "eval_loss") if math.isfinite(metrics.get(name, math.nan))}
        return {_KEY: msgspec.to_builtins(self), "metrics": kept}


def find_run(out: Store) -> tuple[Checkpoint, RunState] | None:
    """The newest checkpoint in `out`, or None if it is safe to start afresh."""
    try:
        checkpoint = Checkpoint.open(out.url)
    except CheckpointNotFound:
        return None
    if checkpoint.url == out.url:
        raise ConfigError(f"--out {out.url} is one checkpoint. Give the run's folder, which holds it.")
    return checkpoint, _state_of(checkpoint, "Give another --out.")


def find_origin(url: str) -> tuple[Checkpoint, RunState]:
    """The checkpoint at `url`, or the newest of the run there."""
    try:
        checkpoint = Checkpoint.open(url)
    except CheckpointNotFound as error:
        raise ConfigError(f"--resume-from: {error}") from None
    return checkpoint, _state_of(checkpoint, "Load it with trainer.load() in a program of your own.")


def _state_of(checkpoint: Checkpoint, cure: str) -> RunState:
    try:
        return msgspec.convert(checkpoint.extra.get(_KEY), RunState)
    except msgspec.ValidationError:
        raise ConfigError(
            f"{checkpoint.url} was not written by `rankmesh train`, so it cannot be resumed. {cure}"
        ) from None


def model_changes(before: BaseModel, now: ModelFolder) -> list[str]:
    """Models are compared by their weights, so a folder may move."""
    if before.revision is not None and (before.name, before.revision) == (now.name, now.revision):
        return []
    if before.identity == whole_identity(now):
        return []
    was, new = (model.name + (f" at --revision {model.revision}" if model.revision else "") for model in (before, now))
    return [f"--model was {was}, and " + ("now has other weights" if was == new else f"is now {new}")]


def setting_changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{name} was {_shown(before[name])}, and is now {_shown(value)}"
        for name, value in now.items()
        if name in before and before[name] != value
    ]


def data_changes(before: DataStamp, now: DataStamp) -> list[str]:
    if before.digest == now.digest:
        return []
    return [f"--data was {before}, and is now {now}", *setting_changes(before.options, now.options)]


def refuse_changes(checkpoint: Checkpoint, changes: list[str]) -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise ConfigError(
            f"cannot resume {checkpoint.url}, because the run has changed:{listed}\n"
            "Nothing was touched. To resume, go back to the earlier values; to start a new run, give another --out."
        )


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None else str(value)
