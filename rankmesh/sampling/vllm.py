"""A client for vLLM's OpenAI-compatible server. It follows vLLM's source, and has not met a live server."""

import http.client
import json
import logging
import os
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

import msgspec

from rankmesh.sampling.protocol import FinishReason, Generated, Request, SamplerError, Served, settle
from rankmesh.spec.errors import ConfigError, DataError, StepError
from rankmesh.spec.options import real_number

log = logging.getLogger("rankmesh")

_MOST_REQUESTS = 256  # open connections; the others wait here
_ANSWER_SECONDS = 3600.0
_PASSING = (408, 429, 502, 503, 504)
_LORA_FLAGS = "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, --enable-lora and a large enough --max-lora-rank."


class _Refusal(SamplerError):
    def __init__(self, url: str, status: int, body: bytes) -> None:
        try:
            said = json.loads(body)
            message = said.get("error", said)["message"]
        except (ValueError, KeyError, TypeError, AttributeError):
            message = body.decode(errors="replace")[:500]
        super().__init__(f"{url} answered {status}: {str(message).rstrip('.')}.")
        self.status = status


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]


class _Choice(msgspec.Struct):
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: FinishReason


class _Answer(msgspec.Struct):
    choices: list[_Choice]


class _Card(msgspec.Struct):
    id: str
    parent: str | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


class VllmSampler:
    """Samples on a running `vllm serve` of the trainer's base model, loading and unloading adapters there.

    url: the server, such as "http://node2:8000".
    folder: where adapters are written. The server must see it under the same path; the default suits this machine.
    api_key: the server's --api-key.
    patience: for how many seconds a server that does not answer is tried again.
    """

    def __init__(
        self,
        url: str,
        *,
        folder: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        patience: float = 300.0,
    ) -> None:
        if not isinstance(url, str) or not url.startswith(("http://", "https://")) or not urlsplit(url).netloc:
            raise ConfigError(f"url must be the server's address, such as 'http://localhost:8000', not {url!r}.")
        if folder is not None and "://" in os.fspath(folder):
            raise ConfigError(f"folder must be a path that this machine and the server share, not {folder}.")
        self.folder = None if folder is None else os.path.expanduser(folder)
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        self._api_key, self._patience = api_key, real_number("patience", patience, at_least=0)
        self._paths: dict[str, str] = {}
        self._room, self._loading = threading.Semaphore(_MOST_REQUESTS), threading.Lock()
        self._open = False

    def start(self, model: Served) -> None:
        if self._open:
            raise ConfigError("This sampler serves another policy. Close that one, or make another sampler.")
        if model.is_full:
            raise ConfigError("vLLM can swap only adapters. For a full slot, use the built-in sampler.")
        try:
            cards = msgspec.json.decode(self._ask("models", None, 0), type=_Cards).data
            self._base = next(card.id for card in cards if card.parent is None)
            # With one token to choose from, its log-probability is 0 only if the server reports the processed ones.
            probe = Request(None, (0,), 1, 1, 1.0, 1.0, (), (), 0)
            self._processed = self._complete(probe, 0, top_k=1)[0].logprobs[0] == 0
        except (msgspec.DecodeError, StopIteration):
            raise ConfigError(f"{self._url} does not list a model as vLLM does. Check the address.") from None
        except SamplerError as error:
            raise ConfigError(f"vLLM cannot be used: {error}") from None
        self._open = True

    def load(self, name: str, path: str) -> None:
        try:
            self._ask("load_lora_adapter", {"lora_name": name, "lora_path": path}, self._patience)
        except _Refusal as error:
            if "already been loaded" not in str(error):  # by an attempt whose answer was lost
                raise SamplerError(f"{error} {_LORA_FLAGS} It must be able to read {path}.") from None
        self._paths[name] = path

    def unload(self, name: str) -> None:
        with self._loading:
            del self._paths[name]
        try:
            self._ask("unload_lora_adapter", {"lora_name": name}, 0)
        except _Refusal as error:
            if error.status != 404:
                raise

    def generate(self, request: Request) -> Future[list[Generated]]:
        if self._processed and request.temperature and request.top_p < 1:
            raise ConfigError(
                "This vLLM reports log-probabilities after top-p, which training cannot use. Set top_p=1."
            )
        if not self._processed and request.temperature not in (0, 1):
            raise ConfigError(
                "This vLLM reports log-probabilities before temperature, which training cannot use. "
                "Set temperature=1, or start it with --logprobs-mode processed_logprobs."
            )
        future: Future[list[Generated]] = Future()
        threading.Thread(target=self._serve, args=(request, future), name="rankmesh-vllm", daemon=True).start()
        return future

    def close(self) -> None:
        self._open = False

    def _serve(self, request: Request, future: Future[list[Generated]]) -> None:
        with self._room:
            try:
                if not future.cancelled():
                    settle(future, self._complete_or_reload(request))
            except _Refusal as error:  # unless it is the server as a whole, that costs only this request
                kind = DataError if error.status == 400 else StepError if error.status == 500 else SamplerError
                settle(future, kind(str(error)))
            except BaseException as error:
                settle(future, error)

    def _complete_or_reload(self, request: Request) -> list[Generated]:
        try:
            return self._complete(request, self._patience)
        except _Refusal as error:
            with self._loading:
                if error.status != 404 or request.weights is None or request.weights not in self._paths:
                    raise
                self.load(request.weights, self._paths[request.weights])  # a restarted server has forgotten it
        return self._complete(request, self._patience)

    def _complete(self, request: Request, patience: float, top_k: int = 0) -> list[Generated]:
        body = {
            "model": request.weights or self._base,
            "prompt": request.prompt,
            "n": request.n if request.temperature else 1,  # vLLM refuses several greedy completions
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "stop": request.stop,
            "stop_token_ids": request.stop_tokens,
            "seed": request.seed,
            "logprobs": 0,
            "return_token_ids": True,
            "skip_special_tokens": False,
            # What is left out, vLLM takes from the model's generation config, and would sample another distribution.
            "top_k": top_k,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }
        try:
            choices = msgspec.json.decode(self._ask("completions", body, patience), type=_Answer).choices
        except msgspec.DecodeError as error:
            kind = StepError if "finish_reason" in str(error) else SamplerError
            raise kind(f"{self._url} gave no completion with token ids, as a recent vLLM does: {error}") from None
        made = [Generated(one.token_ids, one.logprobs.token_logprobs, one.finish_reason) for one in choices]
        if len(made) != body["n"] or not all(0 < len(one.tokens) == len(one.logprobs) for one in made):
            raise StepError(f"{self._url} left out a completion, or the log-probability of a token.")
        return made if request.temperature else made * request.n

    def _ask(self, route: str, body: dict[str, Any] | None, patience: float) -> bytes:
        url, deadline = f"{self._url}/{route}", None
        request = urllib.request.Request(url, body and msgspec.json.encode(body), self._headers)  # type: ignore[arg-type]
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        while True:
            try:
                with urllib.request.urlopen(request, timeout=_ANSWER_SECONDS if patience else 60) as answer:
                    return answer.read()
            except urllib.error.HTTPError as error:
                with error:
                    failure: SamplerError = _Refusal(url, error.code, error.read())
                if error.code not in _PASSING:
                    raise failure from None
            except (OSError, http.client.HTTPException) as error:
                failure = SamplerError(f"{url} does not answer: {getattr(error, 'reason', error)}.")
            if deadline is None:
                deadline = time.monotonic() + patience
                if patience and route != "completions":
                    log.warning("%s Trying again for %g s.", failure, patience)
            if time.monotonic() >= deadline or not self._open:
                raise failure
            time.sleep(0.25)
