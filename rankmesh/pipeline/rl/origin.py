"""Where a run starts or resumes from, at first and after each fault."""

import logging
from contextlib import suppress

from rankmesh.checkpoint.catalog import survey
from rankmesh.checkpoint.layout import FIRST_WEIGHTS, MANIFEST
from rankmesh.checkpoint.reader import Checkpoint, contents_of
from rankmesh.checkpoint.retention import metrics_of
from rankmesh.checkpoint.store import Store, open_store
from rankmesh.mesh.borrowed import Borrowed
from rankmesh.mesh.slot import Slot
from rankmesh.pipeline.rl.options import Options
from rankmesh.pipeline.rl.state import RunState
from rankmesh.spec.errors import CheckpointError, CheckpointNotFound, ConfigError

log = logging.getLogger("rankmesh")


class Origin:
    """A fault takes every slot with it, so the first weights and a given reference are saved too.

    They lie one folder down, where neither `trainer.load(out)` nor retention sees them.
    """

    def __init__(self, out: Store, options: Options, policy: Borrowed, reference: Slot | None) -> None:
        self._out, self._options, self._policy = out, options, policy
        self._start, self._kept_reference = out.child(FIRST_WEIGHTS), out.child("origin/reference")
        self._given = None if reference is None else Borrowed(reference)
        self._own: Borrowed | None = None
        self._shares_ranks = self._given is not None and self._given.trainer is policy.trainer

    @property
    def reference(self) -> Borrowed | None:
        return self._given or self._own

    def newest(self) -> Checkpoint | None:
        try:
            checkpoint = Checkpoint.open(self._out.url)
        except CheckpointNotFound:
            return None
        if checkpoint.url == self._out.url:
            raise ConfigError(f"out={self._out.url} is one checkpoint. Give the run's folder, which holds it.")
        return checkpoint

    def has_best(self) -> bool:
        """Whether a checkpoint of the run holds an evaluation."""
        saved = (one.signed.manifest.contents for one in survey(self._out) if one.status == "ok" and one.signed)
        return any("eval_reward" in metrics_of(contents) for contents in saved)

    def resumable(self) -> Checkpoint | None:
        """A run that ended before its first step has nothing to keep, so the next may differ in any way."""
        checkpoint = self.newest()
        if checkpoint and RunState.of(checkpoint).first_step == checkpoint.step:
            _clear(open_store(checkpoint.url))
            return None
        return checkpoint

    def begin(self, checkpoint: Checkpoint | None) -> RunState:
        slot, options = self._policy.slot, self._options
        if checkpoint:
            self._refuse_changes(checkpoint, state := RunState.of(checkpoint))
            if options.kl and not self._given:
                self._require_start(state)
            if state.scenarios != len(options.scenarios):
                log.warning("There are %d scenarios, not %d as before.", len(options.scenarios), state.scenarios)
            self._policy.reload(checkpoint.url)
        else:
            state = RunState(slot.step, len(options.scenarios), options.seed)
            _clear(self._start)
            slot.save(self._start.url, state.as_extra({})).result()
        if self._given and self._shares_ranks and not self._given.is_base:
            _clear(self._kept_reference)
            self._given.slot.save(self._kept_reference.url).result()
        if options.kl and not self._given and checkpoint is None:
            self._own = Borrowed(slot.snapshot(f"reference-{state.run_id}").result())
        elif options.kl and not self._given:
            self._own = Borrowed(self._policy.trainer.load(self._start.url, f"reference-{state.run_id}", True, False))
        return state

    def revive(self) -> RunState:
        """On new ranks."""
        checkpoint = self.newest() or Checkpoint.open(self._start.url)
        self._policy.reload(checkpoint.url)
        if self._own:
            self._own.reload(self._start.url)
        if self._given and self._shares_ranks:
            self._given.reload(None if self._given.is_base else self._kept_reference.url)
        return RunState.of(checkpoint)

    def close(self) -> None:
        if self._own:
            self._own.close_soon()

    def _require_start(self, state: RunState) -> None:
        """CheckpointNotFound must not escape: it says that a run may start afresh."""
        with suppress(CheckpointNotFound):
            if RunState.of(Checkpoint.open(self._start.url)).run_id == state.run_id:
                return
        raise CheckpointError(
            f"The KL term needs this run's first weights, which are not in {self._start.url}. "
            "Copy them there, or name a slot as `reference`."
        )

    def _refuse_changes(self, checkpoint: Checkpoint, state: RunState) -> None:
        saved, options = contents_of(checkpoint), self._options
        compared = {
            "the base model's weights": (saved.base.identity, self._policy.base.identity),
            "the slot's settings": (saved.lora or "a full slot", self._policy.lora or "a full slot"),
            "seed": (state.seed, options.seed),
        }
        if changes := "".join(f"\n  {what}: {old}, now {new}" for what, (old, new) in compared.items() if old != new):
            raise ConfigError(
                f"Cannot resume {checkpoint.url}, because the run has changed:{changes}\n"
                "Nothing was touched. To resume, go back to the earlier values; for a new run, give another `out`."
            )


def _clear(folder: Store) -> None:
    if files := folder.tree():
        folder.remove(MANIFEST)  # first, so that what a kill leaves is no checkpoint
        folder.remove_all(files)
