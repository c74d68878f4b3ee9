"""A reinforcement-learning run, however many sets of ranks it takes."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Literal

from rankmesh.checkpoint.store import Url, open_store
from rankmesh.mesh.borrowed import Borrowed
from rankmesh.mesh.serving import open_publisher
from rankmesh.mesh.slot import Slot
from rankmesh.mesh.trainer import leaving_hosts
from rankmesh.pipeline.metrics import Metrics, read_metrics
from rankmesh.pipeline.pruning import Pruner
from rankmesh.pipeline.recovery import Recovery
from rankmesh.pipeline.rl.display import Display
from rankmesh.pipeline.rl.journal import Journal
from rankmesh.pipeline.rl.loop import Loop, Stage
from rankmesh.pipeline.rl.options import Advantages, Options, Rollout
from rankmesh.pipeline.rl.origin import Origin
from rankmesh.pipeline.rl.rollouts import Rollouts
from rankmesh.pipeline.rl.state import RunState
from rankmesh.pipeline.stop import StopRequest, as_exception
from rankmesh.pipeline.trackers import Trackers
from rankmesh.pipeline.wording import PROGRAM
from rankmesh.sampling.protocol import Sampler
from rankmesh.spec.adam import Adam
from rankmesh.spec.errors import ConfigError, MeshError
from rankmesh.spec.losses import CustomLoss

Ending = Literal["finished", "solved", "hopeless", "interrupted"]


class PipelineTrainer:
    """Trains `slot` on the groups that `rollout(policy, scenario)` returns. The same program resumes from `out`.

    `slot` stays usable through a resume or a restart of the ranks, and holds the last weights afterwards. Then `ending`
    says why `run` ended, and `restarts` how often it started new ranks.

    adam: or a function from the step, which counts from 1, to an `Adam`.
    max_staleness: by how many steps a completion's weights may be behind those that it trains.
    loss: "ppo", "cispo", "importance_sampling", or a function as for `forward_backward`.
    kl: the weight of the KL divergence from `reference`; by default, from the weights at the run's start.
    advantages: a function from a group's rewards to their advantages; by default, each less their mean.
    sampler: by default an `rm.LocalSampler()`.
    max_rollouts: how many run at once; by default, as many as the staleness allows.
    rollout_timeout: in seconds.
    patience: the run ends after this many groups in a row without variance; by default 16 steps' worth, at least 64.
    eval_scenarios: held out, and run through `eval_rollout` (`rollout`) every `eval_every` (`save_every`) steps.
    keep, keep_best: how many of the newest checkpoints stay (None: all), and how many of the best evaluated besides.
    max_restarts: of the ranks, in a row without a new checkpoint.
    tensorboard, wandb: a folder and a project that get the metrics too.
    """

    def __init__(
        self,
        slot: Slot,
        rollout: Rollout,
        scenarios: Sequence[Any],
        *,
        out: Url,
        steps: int,
        groups_per_step: int = 4,
        adam: Adam | Callable[[int], Adam] = Adam(lr=1e-5),  # noqa: B008 (it is frozen)
        max_staleness: int = 2,
        loss: str | CustomLoss = "ppo",
        loss_options: Mapping[str, float] | None = None,
        kl: float = 0.0,
        reference: Slot | None = None,
        advantages: Advantages | None = None,
        sampler: Sampler | None = None,
        seed: int = 0,
        max_rollouts: int | None = None,
        rollout_timeout: float = 600.0,
        patience: int | None = None,
        eval_scenarios: Sequence[Any] | None = None,
        eval_rollout: Rollout | None = None,
        eval_every: int | None = None,
        save_every: int = 10,
        keep: int | None = 3,
        keep_best: int = 1,
        max_restarts: int = 5,
        tensorboard: str | os.PathLike[str] | None = None,
        wandb: str | None = None,
        quiet: bool = False,
    ) -> None:
        tensorboard = os.fspath(tensorboard) if isinstance(tensorboard, os.PathLike) else tensorboard
        given = locals()
        self._options = Options(**{name: given[name] for name in Options.__dataclass_fields__})
        if not isinstance(slot, Slot) or not Borrowed(slot).is_trainable:
            raise ConfigError(f"PipelineTrainer needs a trainable slot of an rm.Trainer, not {slot!r:.80}.")
        if reference is not None and (not isinstance(reference, Slot) or reference is slot):
            raise ConfigError(f"reference must be another slot, such as trainer.base, not {reference!r:.80}.")
        if reference is not None and not kl:
            raise ConfigError("reference is for the KL term, so give kl a weight above 0.")
        self.slot, self._reference, self._quiet = slot, reference, quiet
        self._out = open_store(out)
        self.ending: Ending | None = None  # also after an error
        self.restarts = 0

    def run(self) -> list[Metrics]:
        """A dict for each step of the run, those before a resume too. After Ctrl-C it saves, and raises that."""
        self.ending, self.restarts = None, 0
        try:
            return self._run()
        except (KeyboardInterrupt, SystemExit):
            self.ending = "interrupted"
            raise

    def _run(self) -> list[Metrics]:
        policy, self._stop = Borrowed(self.slot), StopRequest(raising=True)
        policy.check_ready(self._out)
        with ExitStack() as stack:
            self._display = stack.enter_context(closing(Display(self._options.steps, self._quiet)))
            self._origin = stack.enter_context(closing(Origin(self._out, self._options, policy, self._reference)))
            checkpoint = self._origin.resumable()
            state = self._origin.begin(checkpoint)
            if checkpoint:
                self._display.say(f"Resuming from {checkpoint.url}")
            is_finished = self.slot.step - state.first_step >= self._options.steps
            self.ending = "finished" if is_finished else self._train(self._set_up(stack, policy, state), state)
        if self._stop.signal:
            raise as_exception(self._stop.signal)
        return read_metrics(self._out, self.slot.step - state.first_step)

    def _set_up(self, stack: ExitStack, policy: Borrowed, state: RunState) -> Stage:
        options, out, say = self._options, self._out, self._display.say
        pruner = stack.enter_context(closing(Pruner(out.url, None, say)))
        done, name = self.slot.step - state.first_step, out.url.rpartition("/")[2]
        config = {key: value for key, value in vars(options).items() if isinstance(value, int | float | str)}
        trackers = Trackers(options.tensorboard, options.wandb, done, state.run_id, name, config, PROGRAM)
        self._trackers = stack.enter_context(closing(trackers))
        recovery = Recovery(policy.cluster, out, options.restarts, 1, self._stop, say, PROGRAM)
        stack.callback(recovery.close)
        publisher, self._text = open_publisher(self.slot, options.sampler)
        stack.callback(publisher.close)
        rollouts = stack.enter_context(closing(Rollouts(publisher, self._text, options.rollout_timeout)))
        if threading.current_thread() is threading.main_thread():  # no other can handle signals
            stack.enter_context(self._stop)
        reference = self._origin.reference
        return Stage(options, out, policy, reference, publisher, rollouts, self._stop, recovery, say, pruner)

    def _train(self, stage: Stage, state: RunState) -> Ending:
        policy, recovery, first_step, plan = stage.policy, stage.recovery, state.first_step, None

        def catch_up() -> int:
            """Even after the last step there is work left, as the caller expects a slot with the last weights."""
            policy.drain()
            newest = self._origin.newest()
            return newest.step - first_step if newest else 0

        while True:
            try:
                if plan:
                    policy.restart(**plan.keywords())
                    state = self._origin.revive()
                done = self.slot.step - first_step
                journal = Journal(self._out, done, self._text, self._display, self._trackers)
                with policy.leaving_cores(stage.publisher.cores_taken if self._options.max_staleness else 0):
                    ending = Loop(stage, state, journal, self._origin.has_best()).run()
            except MeshError as error:
                plan = recovery.after_fault(error, catch_up)
            else:
                if ending != "moving":
                    return ending
                plan = recovery.after_move(leaving_hosts(policy.trainer), self.slot.step - first_step)
            self.restarts = recovery.restarts
            if not plan:
                return "interrupted"
