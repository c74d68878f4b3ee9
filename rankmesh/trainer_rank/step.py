"""Runs one replica's micro-batches through this rank's stages, forward and backward, by the schedule's table."""

from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from rankmesh.packing.forest import build_forest
from rankmesh.packing.pipeline import Action, forwards_only, one_forward_one_backward, ticks
from rankmesh.packing.thd import PADDING
from rankmesh.spec.batch import Item
from rankmesh.spec.errors import StepError
from rankmesh.spec.losses import CustomLoss, NamedLoss
from rankmesh.spec.placement import stage_layers
from rankmesh.spec.results import Output
from rankmesh.trainer_rank.heads import Heads, Joined, split_outputs
from rankmesh.trainer_rank.losses import custom_loss, loss_failure, named_loss
from rankmesh.trainer_rank.model.decoder import embed, final_hidden, run_layers
from rankmesh.trainer_rank.model.parts import Model
from rankmesh.trainer_rank.model.rank_batch import RankBatch
from rankmesh.trainer_rank.parallel.stage_links import StageLinks

Arrays = dict[str, np.ndarray]  # the fields of an Output that were asked for


class Work(msgspec.Struct, frozen=True):
    """One replica's share of a call."""

    micro_batches: list[list[Item]]
    max_tokens: int
    recompute: bool
    loss: NamedLoss | CustomLoss | None
    train: bool


class Report(msgspec.Struct):
    """What a rank made of its Work. The loss runs on one rank of each replica, and only that one reports results."""

    loss: float = 0.0
    has_gradient: bool = False
    outputs: dict[int, list[Arrays]] = {}  # by the item's index
    packed_tokens: int = 0
    metrics: Counter[str] = msgspec.field(default_factory=Counter)
    # From every rank:
    padding_tokens: int = 0
    attention_pairs: int = 0  # in one layer, for one head
    expert_loads: dict[int, np.ndarray] = {}  # by layer: this rank's tokens for each expert


class _Pending(NamedTuple):
    """A forward pass that waits for its backward pass."""

    received: Tensor | None
    results: list[Tensor]
    gradients: list[Tensor] | None  # from the loss; None where they come from the next stage


class Step:
    def __init__(self, model: Model, work: Work) -> None:
        self._model, self._work = model, work
        topology, at = model.grid.topology, model.grid.at
        self._stages = topology.pp * topology.virtual_stages
        self._runs_loss = at.tp == at.cp == 0
        self._samples = [[sample for item in items for sample in item.samples] for items in work.micro_batches]
        self._batches = {
            index: RankBatch(model, build_forest([sample.tokens for sample in samples], work.max_tokens))
            for index, samples in enumerate(self._samples)
        }
        self._links = StageLinks(model.grid.pp, self._stages, self._buffer)
        self._pending: dict[tuple[int, int], _Pending] = {}
        self._report = Report()
        self._failure: StepError | None = None

    def run(self) -> Report:
        """A failed loss is raised only at the end, so that no other rank is left waiting in a collective."""
        topology = self._model.grid.topology
        table = one_forward_one_backward(topology.pp, topology.virtual_stages, len(self._batches))
        table = table if self._work.train else forwards_only(table)
        last_actions = {action.micro_batch: action for action in table[self._model.grid.pp.index]}
        for tick in ticks(table, self._stages):
            result = None
            if action := tick[self._model.grid.pp.index]:
                with torch.inference_mode(False), torch.set_grad_enabled(self._work.train):
                    result = self._backward(action) if action.backward else self._forward(action)
                if action == last_actions[action.micro_batch]:
                    self._record_work(self._batches.pop(action.micro_batch))
            self._links.post(tick, result)
        self._links.finish()
        if self._failure:
            raise self._failure
        return self._report

    def _record_work(self, batch: RankBatch) -> None:
        report, real = self._report, batch.forest_rows[batch.forest_rows != PADDING]
        report.padding_tokens += batch.length - len(real)
        report.attention_pairs += int((batch.forest.positions[real] + 1).sum())
        for layer, load in batch.expert_loads.items():
            report.expert_loads[layer] = report.expert_loads.get(layer, 0) + load.cpu().numpy()

    def _buffer(self, micro_batch: int) -> Tensor:
        model = self._model
        rows = self._batches[micro_batch].shard_length
        return torch.empty(rows, model.shape.hidden, dtype=model.dtype, device=model.device)

    def _forward(self, action: Action) -> Tensor | None:
        model, batch = self._model, self._batches[action.micro_batch]
        received = self._links.receive(action).requires_grad_(self._work.train) if action.stage else None
        heads = Heads(model, batch, self._samples[action.micro_batch]) if action.stage == self._stages - 1 else None
        x = embed(model, batch) if received is None else received
        layers = stage_layers(model.shape, model.grid.topology, action.stage)
        x = run_layers(model, layers, x, batch, heads.wanted if heads else batch.all_rows, self._work.recompute)
        pending = _Pending(received, [x], None)
        if heads:
            joined = heads(final_hidden(model, x, heads.wanted))
            pending = _Pending(received, list(joined), self._loss_gradients(joined, action.micro_batch))
        if self._work.train:
            self._pending[action.stage, action.micro_batch] = pending
        return None if heads else x.detach()

    def _backward(self, action: Action) -> Tensor | None:
        received, results, gradients = self._pending.pop((action.stage, action.micro_batch))
        pairs = zip(results, gradients or [self._links.receive(action)], strict=True)
        # Under LoRA, a first stage may have nothing trainable.
        if live := [(result, gradient) for result, gradient in pairs if result.requires_grad]:
            torch.autograd.backward([result for result, _ in live], [gradient for _, gradient in live])
        return None if received is None else received.grad

    def _loss_gradients(self, joined: Joined, micro_batch: int) -> list[Tensor]:
        """The loss gets a graph of its own. Whatever it does, every output then has a gradient, if only zeros."""
        leaves = Joined(*(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in joined))
        if self._runs_loss and self._samples[micro_batch] and not self._failure:
            self._report.packed_tokens += len(self._batches[micro_batch].forest.tokens)
            self._record_outputs(leaves, micro_batch)
            try:
                self._apply_loss(leaves, micro_batch)
            except StepError as failure:
                self._failure = failure
        return [leaf.new_zeros(()).expand(leaf.shape) if leaf.grad is None else leaf.grad for leaf in leaves]

    def _record_outputs(self, joined: Joined, micro_batch: int) -> None:
        fields = Output.__struct_fields__ if self._work.loss is None else ("logprobs", "entropy")
        with torch.no_grad():
            outputs = iter(split_outputs(joined, self._samples[micro_batch]))
            for item in self._work.micro_batches[micro_batch]:
                self._report.outputs[item.index] = [_arrays(next(outputs), fields) for _ in item.samples]

    def _apply_loss(self, leaves: Joined, micro_batch: int) -> None:
        loss = self._work.loss
        if loss is None:
            return
        if isinstance(loss, NamedLoss):
            total = named_loss(loss, self._samples[micro_batch], leaves.logprobs)
        else:
            total = custom_loss(loss, self._work.micro_batches[micro_batch], leaves, self._report.metrics)
        self._report.loss += total.item()
        if self._work.train and total.requires_grad:
            self._report.has_gradient = True
            try:
                total.backward()
            except Exception as error:
                raise loss_failure("The loss failed in its backward pass", error) from None


def _arrays(output: Output, fields: tuple[str, ...]) -> Arrays:
    tensors = {field: getattr(output, field) for field in fields}
    return {
        field: tensor.detach().to("cpu", copy=True).numpy() for field, tensor in tensors.items() if tensor is not None
    }
