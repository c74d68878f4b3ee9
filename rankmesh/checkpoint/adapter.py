"""PEFT's LoRA folders. They are unsigned, and hold weights only."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from rankmesh.checkpoint.manifest import GROUPS, BaseModel
from rankmesh.checkpoint.model_files import ADAPTER_CONFIG
from rankmesh.checkpoint.model_folder import some_of
from rankmesh.checkpoint.store import Range, Store, open_store
from rankmesh.checkpoint.tensor_file import FLOAT_DTYPES, BadTensorFile, StoredTensor, read_header
from rankmesh.checkpoint.tiles import is_inside
from rankmesh.spec.boxes import Box
from rankmesh.spec.errors import CheckpointError, ConfigError
from rankmesh.spec.lora import Lora, factor_names, lora_for
from rankmesh.spec.shape import ModelShape

logger = logging.getLogger(__name__)

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."

_MAX_CONFIG_BYTES = 16 << 20
_BATCH_BYTES = 64 << 20

# Any other key that is set is refused, so that a feature which PEFT gains later is never ignored.
_HARMLESS_KEYS = frozenset(
    {
        "auto_mapping",
        "base_model_name_or_path",
        "ensure_weight_tying",  # concerns adapted embeddings, which are refused
        "eva_config",
        "exclude_modules",  # the stored tensors say what is adapted
        "fan_in_fan_out",  # PEFT turns it off for linear layers
        "inference_mode",
        "layers_pattern",
        "megatron_core",
        "peft_version",
        "qalora_group_size",
        "revision",
        "runtime_config",
    }
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora")


class _Settings(msgspec.Struct):
    """The keys that are understood, with PEFT's defaults."""

    peft_type: str | None = None
    task_type: str | None = None
    r: Annotated[int, msgspec.Meta(gt=0)] = 8
    lora_alpha: float = 8
    lora_dropout: float | None = None
    use_rslora: bool | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True
    target_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None


class Adapter(msgspec.Struct, frozen=True):
    url: str
    lora: Lora
    stored: dict[str, StoredTensor]  # by the name that a checkpoint would use

    def read(self, requests: Sequence[tuple[str, Box]]) -> Iterator[np.ndarray]:
        """A fresh float32 array for each box of a tensor called `weights/<canonical name>`, in order."""
        batch: list[tuple[StoredTensor, Box]] = []
        held = 0
        for name, box in requests:
            if name not in self.stored or not is_inside(box, self.stored[name].shape):
                raise CheckpointError(f"The adapter {self.url} does not hold {box} of {name}.")
            batch.append((self.stored[name], box))
            held += self.stored[name].size
            if held >= _BATCH_BYTES:
                yield from self._fetch(batch)
                batch, held = [], 0
        yield from self._fetch(batch)

    def _fetch(self, batch: Sequence[tuple[StoredTensor, Box]]) -> Iterator[np.ndarray]:
        ranges = [_rows(tensor, box) for tensor, box in batch]
        replies = open_store(self.url).read_ranges(ranges)
        for (tensor, box), (_, start, stop), data in zip(batch, ranges, replies, strict=True):
            if data is None or len(data) != stop - start:
                raise CheckpointError(f"{ADAPTER_WEIGHTS} in {self.url} has been cut or deleted since it was opened.")
            rows = np.frombuffer(data, FLOAT_DTYPES[tensor.dtype]).reshape(box.shape[0], *tensor.shape[1:])
            yield rows[:, *box.slices[1:]].astype(np.float32, order="C")


def _rows(tensor: StoredTensor, box: Box) -> Range:
    row = tensor.size // tensor.shape[0]
    return tensor.file, tensor.offset + box.start[0] * row, tensor.offset + box.stop[0] * row


def adapter_config(base: BaseModel, lora: Lora) -> dict[str, Any]:
    """Only keys that every version of PEFT knows."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": list(lora.targets),
        "bias": "none",
        "fan_in_fan_out": False,
        "inference_mode": True,
    }


def open_adapter(store: Store, shape: ModelShape) -> Adapter:
    """The adapter in this folder, if rankmesh computes with it exactly what PEFT would."""
    try:
        settings = _read_settings(store, shape)
        stored = _read_tensors(store)
        lora = _match(settings, stored, shape)
    except ConfigError as error:
        raise CheckpointError(f"The PEFT adapter {store.url} cannot be loaded: {error}") from None
    if settings.lora_dropout:
        logger.warning(
            f"{store.url} sets lora_dropout={settings.lora_dropout}. Its outputs are unaffected, "
            "but rankmesh trains without dropout."
        )
    return Adapter(store.url, lora, {f"{GROUPS[0]}/{name}": tensor for name, tensor in stored.items()})


def _unsupported(what: str) -> ConfigError:
    return ConfigError(
        f"{what}, which rankmesh does not implement. Merge it into its base model with PEFT's merge_and_unload(), "
        "and train from the result."
    )


def _read_settings(store: Store, shape: ModelShape) -> _Settings:
    try:
        config = json.loads(store.read(ADAPTER_CONFIG, _MAX_CONFIG_BYTES) or b"")
        settings = msgspec.convert(config, _Settings)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{ADAPTER_CONFIG} is not valid ({error}).") from None
    layers = settings.layers_to_transform
    allowed = {
        "peft_type": settings.peft_type == "LORA",
        "task_type": settings.task_type in (None, "CAUSAL_LM"),
        "bias": settings.bias == "none",
        "init_lora_weights": settings.init_lora_weights in _INITS_THAT_KEEP_THE_BASE,
        "layers_to_transform": layers in (None, [])
        or set(layers if isinstance(layers, list) else [layers]) >= set(range(shape.layers)),
    }
    for key, value in config.items():
        if key not in _HARMLESS_KEYS and key not in _Settings.__struct_fields__:
            allowed[key] = not value
    for key, fine in allowed.items():
        if not fine:
            raise _unsupported(f"it sets {key}={config.get(key)!r:.80}")
    return settings


def _read_tensors(store: Store) -> dict[str, StoredTensor]:
    entries = store.entries()
    if (size := entries.get(ADAPTER_WEIGHTS)) is None:
        if "adapter_model.bin" in entries:
            raise ConfigError(
                "its weights are in adapter_model.bin, a pickle, and rankmesh reads only safetensors. "
                "Load it with PEFT and save it again."
            )
        raise ConfigError(f"{ADAPTER_WEIGHTS} is missing.")

    def read(start: int, stop: int) -> bytes:
        return store.read_ranges([(ADAPTER_WEIGHTS, start, stop)])[0] or b""

    try:
        tensors = read_header(ADAPTER_WEIGHTS, size, read)
    except BadTensorFile as error:
        raise ConfigError(f"{ADAPTER_WEIGHTS} {error}. Download or save it again.") from None
    return {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in tensors.items()}


def _match(settings: _Settings, stored: Mapping[str, StoredTensor], shape: ModelShape) -> Lora:
    """The targets follow from the tensors, since the config may hold a pattern or "all-linear"."""
    owners = {name: projection for projection in shape.all_projections() for name in factor_names(projection.module)}
    other_model = "It may have been trained on another base model."
    if not stored:
        raise ConfigError(f"{ADAPTER_WEIGHTS} holds no tensors.")
    if unknown := [name for name in stored if name not in owners]:
        if all(".layers." in name and name.endswith(factor_names("")) for name in unknown):
            raise ConfigError(f"it holds {some_of(unknown)}, for modules that this model lacks. {other_model}")
        raise _unsupported(f"it holds {some_of(unknown)}: training more than the layers' projections")
    alpha = settings.lora_alpha * (math.sqrt(settings.r) if settings.use_rslora else 1)
    lora = lora_for(shape, settings.r, alpha, {owners[name].target for name in stored})
    expected = lora.tensors(shape)
    for name, tensor in stored.items():
        if tensor.shape != expected[name]:
            raise ConfigError(
                f"{name} has shape {list(tensor.shape)}, but r={lora.rank} on this model needs "
                f"{list(expected[name])}. {other_model}"
            )
        if tensor.dtype not in FLOAT_DTYPES:
            raise ConfigError(f"{name} is stored as {tensor.dtype}, which is not a plain floating-point type.")
    if missing := [name for name in expected if name not in stored]:
        raise _unsupported(f"it lacks {some_of(missing)}: adapting only some layers")
    if isinstance(named := settings.target_modules, list):
        for projection in lora.projections(shape):
            if not f".{projection.module}".endswith(tuple(f".{target}" for target in named)):
                raise ConfigError(f"it holds factors for {projection.module}, which its target_modules leaves out.")
    return lora
