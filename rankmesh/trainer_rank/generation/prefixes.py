"""Prompts that were read lately, so that a system prompt or an episode's history is not read again."""

from collections.abc import Iterable

from rankmesh.sampling.protocol import Request
from rankmesh.trainer_rank.generation.decoding import Cache

_MOST_ENTRIES = 64
_MOST_BYTES = 1 << 30
_WORTH_SHARING = 8  # tokens


class Prefixes:
    def __init__(self) -> None:
        self._caches: dict[tuple[str | None, tuple[int, ...]], tuple[Cache, int]] = {}  # the least recently used first

    def add(self, request: Request, cache: Cache) -> None:
        size = sum(part.nbytes for pair in (*cache.prompt.values(), *cache.own.values()) for part in pair)
        self._caches[request.weights, request.prompt[: cache.length]] = cache.copy(), size
        while len(self._caches) > _MOST_ENTRIES or sum(size for _, size in self._caches.values()) > _MOST_BYTES:
            del self._caches[next(iter(self._caches))]

    def longest(self, request: Request) -> Cache:
        """It lacks at least the prompt's last token, whose logits are needed."""
        keys = [
            (weights, tokens)
            for weights, tokens in self._caches
            if weights == request.weights and request.prompt[:-1][: len(tokens)] == tokens
        ]
        if not keys:
            return Cache()
        key = max(keys, key=lambda key: len(key[1]))
        self._caches[key] = self._caches.pop(key)
        return self._caches[key][0].copy()

    def fork(self, request: Request, known: int, others: Iterable[Request]) -> int | None:
        """The first place after `known` tokens where the prompt parts from another, and which is worth a pause."""
        prompts = [tokens for weights, tokens in self._caches if weights == request.weights]
        prompts += [other.prompt for other in others if other.weights == request.weights]
        lengths = (shared_length(request.prompt[:-1], prompt) for prompt in prompts)
        return min((length for length in lengths if length >= known + _WORTH_SHARING), default=None)

    def keep_only(self, names: Iterable[str | None]) -> None:
        kept = set(names)
        self._caches = {key: held for key, held in self._caches.items() if key[0] in kept}


def shared_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
