"""A call on one rank, from its arrival to its last try."""

from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

from rankmesh.spec.errors import MeshOutOfMemory
from rankmesh.trainer_rank import memory
from rankmesh.trainer_rank.model.parts import Model
from rankmesh.trainer_rank.reduction import Reduction
from rankmesh.trainer_rank.slot_state import SlotState
from rankmesh.trainer_rank.step import Cuts, Report, Step, Work, layers_run_alone

_COPY_SHARE = 0.25  # of the free host memory, the most that a copy of the pending gradients may take


class Readiness(NamedTuple):
    free_bytes: int
    can_repeat: bool


class HeldCall:
    def __init__(self, model: Model, trained: SlotState | None, work: Work, local_ranks: int) -> None:
        self._model, self._trained, self._work = model, trained, work
        self._has_run = False
        for bucket in trained.buckets if trained else ():
            bucket.make_resident()
        self._earlier: list[Tensor] = []  # the gradients of the calls before this one
        # Elsewhere only a user's loss is likely to run out where the ranks can agree, so a copy would be for nothing.
        if trained and trained.has_gradients and (layers_run_alone(model.grid.topology) or callable(work.loss)):
            self._earlier = _copied_gradients(trained, local_ranks)
        self.can_repeat = not (trained and trained.has_gradients and trained.buckets) or bool(self._earlier)

    def run(self, cuts: Cuts) -> Report:
        """Collective."""
        buckets = self._trained.buckets if self._trained else []
        if self._has_run:
            memory.release(self._model.device)
        if self._trained:
            if self._has_run:
                self._trained.reset_gradients(self._earlier)
            self._trained.has_gradients = True
        self._has_run = True
        for bucket in buckets:
            bucket.expect_gradients()
        before = memory.use(self._model.device)
        self._model.grid.stopwatch.start(self._model.device)
        recomputes = any(batch.recompute for batch in cuts.micro_batches)
        try:
            with memory.without_holes(self._model.device) if recomputes else nullcontext():
                report = Step(self._model, self._work, cuts, Reduction(buckets if cuts.sum_gradients else ())).run()
        except Exception as error:
            if self._model.grid.topology.ranks == 1 or not memory.is_out_of_memory(error):
                raise
            tokens = max((batch.tokens for batch in cuts.micro_batches), default=cuts.max_tokens)
            raise MeshOutOfMemory(
                f"Rank {self._model.grid.rank} ran out of memory where the other ranks cannot follow, on micro-batches "
                f"of up to {tokens:,} tokens. Start again with a lower max_tokens, with recompute='always' or with "
                f"more cp. {error!r}",
                tokens or cuts.max_tokens,
            ) from None
        report.compute_seconds = self._model.grid.stopwatch.stop()
        report.taken_bytes = memory.taken_since(before, self._model.device)
        return report


def _copied_gradients(state: SlotState, local_ranks: int) -> list[Tensor]:
    """Empty if there is no room for them."""
    size = 4 * sum(len(bucket.values) for bucket in state.buckets)
    if size <= _COPY_SHARE * memory.free_host_bytes(local_ranks):
        return [bucket.copy_gradient() for bucket in state.buckets]
    return []
