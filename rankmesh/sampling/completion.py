import msgspec
from msgspec.structs import force_setattr

from rankmesh.sampling.protocol import FinishReason
from rankmesh.spec.errors import DataError
from rankmesh.spec.options import real_number
from rankmesh.spec.sample import Sample


class Completion(msgspec.Struct, frozen=True):
    text: str  # without the stop token or stop string; empty if the model has no tokenizer
    prompt_tokens: list[int]
    tokens: list[int]  # the stop token included
    logprobs: list[float]  # of each token, after temperature and before top-p
    finish_reason: FinishReason
    version: int  # the slot's step, for the weights that wrote it
    temperature: float = 1.0  # of `logprobs`

    def to_sample(self, advantage: object) -> Sample:
        """For the policy losses. `advantage` is a number, or one for each token."""
        return Sample.from_completion(
            self.prompt_tokens,
            self.tokens,
            advantages=advantage,
            old_logprobs=self.logprobs,
            temperature=self.temperature,
        )


class Trajectory(msgspec.Struct, frozen=True):
    """One episode: a completion for each of the model's turns, and its reward. Each of `metrics` is averaged a step."""

    completions: list[Completion]
    reward: float
    metrics: dict[str, float] = {}

    def __post_init__(self) -> None:
        turns = self.completions
        if not isinstance(turns, list | tuple) or not turns or not all(isinstance(one, Completion) for one in turns):
            raise DataError(f"A trajectory needs a list with a Completion for each turn, not {turns!r:.80}.")
        if not isinstance(self.metrics, dict) or not all(isinstance(name, str) for name in self.metrics):
            raise DataError(f"A trajectory's metrics must be a dict of numbers by name, not {self.metrics!r:.80}.")
        force_setattr(self, "completions", list({id(one): one for one in turns}.values()))  # each is scored once
        force_setattr(self, "reward", _number("the reward", self.reward))
        force_setattr(self, "metrics", {name: _number(name, value) for name, value in self.metrics.items()})


def _number(name: str, value: object) -> float:
    plain = value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value
    return real_number(name, int(plain) if isinstance(plain, bool) else plain, error=DataError)
