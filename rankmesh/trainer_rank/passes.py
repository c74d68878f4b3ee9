"""From a caller's samples to each replica's Work, and from the ranks' Reports back to the caller's order."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from blake3 import blake3

from rankmesh.packing.budget import Capacity
from rankmesh.packing.cost import Cost
from rankmesh.packing.forest import shared_tokens
from rankmesh.packing.lineup import Lineup
from rankmesh.packing.scheduler import replica_costs, schedule
from rankmesh.spec.batch import Item, checked_batch
from rankmesh.spec.errors import DataError
from rankmesh.spec.losses import CustomLoss, NamedLoss
from rankmesh.spec.placement import Coordinates
from rankmesh.spec.results import Output, StepResult
from rankmesh.spec.sample import ARRAY_FIELDS, Sample, scored_count
from rankmesh.spec.shape import ModelShape
from rankmesh.trainer_rank import machine
from rankmesh.trainer_rank.engine import Engine
from rankmesh.trainer_rank.metrics import imbalance, reported_metrics
from rankmesh.trainer_rank.ranks import Ranks
from rankmesh.trainer_rank.settings import Settings
from rankmesh.trainer_rank.step import Work

log = logging.getLogger("rankmesh")

_COPIES_IN_TRANSIT = 4  # a result exists on a rank, pickled, received and unpickled


class Pass:
    """One call of `forward` (without a loss), `evaluate` or `forward_backward`, checked and planned."""

    def __init__(
        self,
        ranks: Ranks,
        settings: Settings,
        capacity: Capacity,
        samples: Any,
        loss: NamedLoss | CustomLoss | None,
        train: bool,
    ) -> None:
        started = time.perf_counter()
        shape, topology = settings.folder.shape, settings.topology
        self._ranks, self._topology, self._train = ranks, topology, train
        self._items = items = [_trimmed(item, loss) for item in checked_batch(samples, shape, loss)]
        lineup = Lineup([item.samples for item in items], Cost.of(shape))
        largest, tokens = items[lineup.order[lineup.tokens.argmax()]], int(lineup.tokens.max())
        _check_length(largest, tokens, settings, capacity)
        budget = settings.max_tokens or capacity.budget(tokens, settings.recompute)
        indexes = schedule(lineup, topology, budget)
        plan = [[[items[index] for index in batch] for batch in replica] for replica in indexes]
        batches = [batch for replica in plan for batch in replica if batch]
        for held in [items] if loss is None else batches:
            _check_output_size(held, shape)

        recompute = settings.recompute
        if recompute is None:
            recompute = budget > capacity.plain and any(_packed(batch) > capacity.plain for batch in batches)
        works = [ranks.portable(Work(share, budget, recompute, loss, train)) for share in plan]
        self._works = [works[Coordinates.of(topology, rank).dp] for rank in range(topology.ranks)]
        self._metrics = {
            "micro_batches": float(len(batches)),
            "replica_imbalance": imbalance(replica_costs(lineup, indexes)),
            "plan_seconds": time.perf_counter() - started,
        }

    def run(self, slot: int | None) -> StepResult:
        started = time.perf_counter()
        self._ranks.require_same("batch", self._digest)
        reports = self._ranks.call(Engine.run, slot, each=self._works)
        if self._train and not any(report.has_gradient for report in reports):
            log.warning("The loss has no gradient for any sample. Does it detach its outputs, or call .item()?")
        arrays = {index: outputs for report in reports for index, outputs in report.outputs.items()}
        samples = [sample for item in self._items for sample in item.samples]
        timing = {"run_seconds": time.perf_counter() - started}
        return StepResult(
            loss=sum(report.loss for report in reports),
            outputs=[item.nest([_output(fields) for fields in arrays[item.index]]) for item in self._items],
            tokens=sum(len(sample.tokens) for sample in samples),
            scored_tokens=sum(map(scored_count, samples)),
            packed_tokens=sum(report.packed_tokens for report in reports),
            metrics=self._metrics | timing | reported_metrics(reports, self._topology),
        )

    def _digest(self) -> str:
        hasher = blake3()
        for item in self._items:
            for sample in item.samples:
                asked = sample.top_k, sample.logits, sample.hidden, sample.entropy, sample.temperature
                hasher.update(repr((item.index, asked)).encode())
                for field in ARRAY_FIELDS:
                    hasher.update(b"-" if (array := getattr(sample, field)) is None else array.tobytes())
        return hasher.hexdigest()


def _output(fields: Mapping[str, Any]) -> Output:
    return Output(**{name: torch.from_numpy(array) for name, array in fields.items()})


def _trimmed(item: Item, loss: NamedLoss | CustomLoss | None) -> Item:
    """Without what only a custom loss would read."""
    if callable(loss):
        return item

    def trim(sample: Sample) -> Sample:
        if loss is not None and (sample.top_k or sample.logits or sample.hidden):
            return sample.replace(top_k=0, logits=False, hidden=False, meta=None)
        return sample if sample.meta is None else sample.replace(meta=None)

    return msgspec.structs.replace(item, samples=tuple(map(trim, item.samples)))


def _packed(items: list[Item]) -> int:
    return shared_tokens([sample.tokens for item in items for sample in item.samples])


def _check_length(item: Item, tokens: int, settings: Settings, capacity: Capacity) -> None:
    size = f"is a group of {tokens:,} tokens after sharing" if item.grouped else f"has {tokens:,} tokens"
    if settings.max_tokens is not None:
        if tokens > settings.max_tokens:
            raise DataError(
                f"{item} {size}, but max_tokens is {settings.max_tokens:,}. Raise it, or shorten the sample."
            )
        return
    keeps_all = settings.recompute is False and capacity.plain < capacity.recomputing
    if tokens > (limit := capacity.plain if keeps_all else capacity.recomputing):
        cure = (
            "recompute='auto'"
            if keeps_all
            else f"cp={settings.topology.cp * math.ceil(tokens / limit)} on more devices"
        )
        raise DataError(
            f"{item} {size}, but only about {limit:,} fit in memory. Use {cure}, or set max_tokens to try all the same."
        )


def _check_output_size(items: list[Item], shape: ModelShape) -> None:
    samples = [sample for item in items for sample in item.samples]
    top_k = max(sample.top_k for sample in samples)  # all who ask for any get as many, at first
    size = sum(
        len(sample.tokens)
        * (4 * shape.vocab * sample.logits + 4 * shape.hidden * sample.hidden + 12 * top_k * (sample.top_k > 0))
        for sample in samples
    )
    if size and too_large_to_hold(size):
        raise DataError(
            f"The outputs asked for take {size / 2**30:,.1f} GiB at once, too much for this machine's memory. "
            "Ask for top_k instead of logits, send fewer samples in a call or, under a loss, lower max_tokens."
        )


def too_large_to_hold(size: int, copies: int = _COPIES_IN_TRANSIT) -> bool:
    return size * copies > machine.memory_bytes()
