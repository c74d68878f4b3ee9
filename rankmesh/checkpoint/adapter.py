"""Reads PEFT's LoRA folders. They are unsigned, and hold weights only."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import msgspec
import numpy as np

from rankmesh.checkpoint.manifest import GROUPS
from rankmesh.checkpoint.model_folder import some_of, text_only_name
from rankmesh.checkpoint.peft_config import Settings, read_settings, unsupported
from rankmesh.checkpoint.peft_experts import fused_modules, split_a, split_b
from rankmesh.checkpoint.store import Store, open_store
from rankmesh.checkpoint.tensor_file import FLOAT_BYTES, BadTensorFile, StoredTensor, numpy_dtype, read_header
from rankmesh.checkpoint.tiles import is_inside
from rankmesh.spec.boxes import Box, Shape
from rankmesh.spec.errors import CheckpointError, ConfigError
from rankmesh.spec.lora import Lora, factor_names, lora_for
from rankmesh.spec.shape import ModelShape, Projection
from rankmesh.spec.stacks import FUSED, STACKED, members

logger = logging.getLogger(__name__)

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."

_OTHER_MODEL = "It may have been trained on another base model."


class _Pair(msgspec.Struct, frozen=True):
    """Where the factors of one projection are stored: as they are, one for each expert, or in a fused pair."""

    projection: Projection
    a: tuple[StoredTensor, ...]
    b: tuple[StoredTensor, ...]
    scale: float
    ranks: tuple[int, int]  # its range among the stored ranks
    first_row: int | None = None  # of B, if the pair is fused

    @property
    def rank(self) -> int:
        return self.ranks[1] - self.ranks[0]

    def read(self, url: str, is_a: bool) -> np.ndarray:
        arrays = _fetch(url, self.a if is_a else self.b)
        stack, ranks = self.projection.stack, slice(*self.ranks)
        if self.first_row is None:
            return np.stack(arrays) if stack else arrays[0]
        if is_a:
            return split_a(arrays[0], stack[0])[:, ranks]
        return split_b(arrays[0], stack[0])[:, self.first_row : self.first_row + self.projection.outputs, ranks]


class Adapter(msgspec.Struct, frozen=True):
    url: str
    lora: Lora
    shapes: dict[str, Shape]  # both by the name that a checkpoint would use
    pairs: dict[str, _Pair]

    def read(self, requests: Sequence[tuple[str, Box]]) -> Iterator[np.ndarray]:
        """A fresh float32 array for each box of a tensor called `weights/<name>`, in order."""
        for name, group in groupby(requests, key=lambda request: request[0]):
            boxes = [box for _, box in group]
            if name not in self.shapes or not all(is_inside(box, self.shapes[name]) for box in boxes):
                raise CheckpointError(f"The adapter {self.url} does not hold {boxes[0]} of {name}.")
            pair, is_a = self.pairs[name], ".lora_A." in name
            factor = pair.read(self.url, is_a)
            whole = np.zeros(self.shapes[name], np.float32)  # ranks that this pair lacks stay zero, also in training
            whole[Box.whole(factor.shape).slices] = factor if is_a else factor * (pair.scale / self.lora.scale)
            yield from (whole[box.slices].copy() for box in boxes)


def open_adapter(store: Store, shape: ModelShape) -> Adapter:
    """The adapter in this folder, if rankmesh computes with it exactly what PEFT would."""
    try:
        settings = read_settings(store, shape)
        pairs = _find_pairs(store.url, settings, _read_tensors(store), shape)
        lora = _common_settings(settings, pairs, shape)
    except ConfigError as error:
        raise CheckpointError(f"The PEFT adapter {store.url} cannot be loaded: {error}") from None
    if settings.lora_dropout:
        logger.warning(
            f"{store.url} sets lora_dropout={settings.lora_dropout}. Its outputs are unaffected, "
            "but rankmesh trains without dropout."
        )
    if any(pair.rank != lora.rank or not math.isclose(pair.scale, lora.scale) for pair in pairs):
        logger.warning(
            f"The modules of {store.url} differ in rank or scale. It is loaded with the same outputs at rank "
            f"{lora.rank} and alpha {lora.alpha:g} throughout, so it will not train as it would in PEFT."
        )
    by_name = {f"{GROUPS[0]}/{name}": pair for pair in pairs for name in factor_names(pair.projection.module)}
    return Adapter(
        store.url, lora, {f"{GROUPS[0]}/{name}": size for name, size in lora.tensors(shape).items()}, by_name
    )


def _fetch(url: str, tensors: Sequence[StoredTensor]) -> list[np.ndarray]:
    replies = open_store(url).read_ranges([(one.file, one.offset, one.offset + one.size) for one in tensors])
    arrays = []
    for tensor, data in zip(tensors, replies, strict=True):
        if data is None or len(data) != tensor.size:
            raise CheckpointError(f"{ADAPTER_WEIGHTS} in {url} has been cut or deleted since it was opened.")
        arrays.append(np.frombuffer(data, numpy_dtype(tensor.dtype)).reshape(tensor.shape).astype(np.float32))
    return arrays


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
    return {text_only_name(name.removeprefix(PEFT_PREFIX)): tensor for name, tensor in tensors.items()}


def _find_pairs(url: str, settings: Settings, stored: Mapping[str, StoredTensor], shape: ModelShape) -> list[_Pair]:
    """What is adapted follows from the tensors, since the config may hold a pattern or "all-linear"."""
    if not stored:
        raise ConfigError(f"{ADAPTER_WEIGHTS} holds no tensors.")
    left = dict(stored)

    def take(name: str, expected: Shape, rank: int) -> tuple[StoredTensor, ...]:
        wanted = members(name, expected)
        if missing := [part for part in wanted if part not in left]:
            raise unsupported(f"it lacks {some_of(missing)}: adapting only some layers or experts")
        for part, size in wanted.items():
            if left[part].shape != size:
                found = list(left[part].shape)
                raise ConfigError(
                    f"{part} has shape {found}, but r={rank} on this model needs {list(size)}. {_OTHER_MODEL}"
                )
            if left[part].dtype not in FLOAT_BYTES:
                raise ConfigError(f"{part} is stored as {left[part].dtype}, which is not a plain floating-point type.")
        return tuple(left.pop(part) for part in wanted)

    pairs = []
    for one in shape.all_projections():
        a, b = factor_names(one.module)
        if any(part in left for name in (a, b) for part in members(name, one.stack)):
            rank = settings.rank(one.module)
            factors = take(a, (*one.stack, rank, one.inputs), rank), take(b, (*one.stack, one.outputs, rank), rank)
            pairs.append(_Pair(one, *factors, settings.scale(one.module, rank), (0, rank)))

    parameters = [name for name in FUSED if any(target.endswith(name) for target in settings.target_parameters or ())]
    for layer in shape.experts.layers if shape.experts else ():
        parent = f"model.layers.{layer}.mlp.experts"
        stacks = {one.target: one for one in shape.projections(layer) if STACKED in one.module}
        for parameter, module in fused_modules(parent, parameters).items():
            a, b = factor_names(module)
            if a in left or b in left:
                parts, rank = [stacks[target] for target in FUSED[parameter]], settings.rank(f"{parent}.{parameter}")
                joined, rows = rank * parts[0].stack[0], len(parts) * parts[0].outputs
                factors = take(a, (joined, parts[0].inputs), rank), take(b, (rows, joined), rank)
                scale = settings.scale(f"{parent}.{parameter}", rank)
                pairs += _unfuse(
                    url, [_Pair(one, *factors, scale, (0, rank), n * one.outputs) for n, one in enumerate(parts)]
                )

    if routers := [name for name in left if ".mlp.gate." in name or ".shared_expert_gate." in name]:
        raise unsupported(f"it holds {some_of(routers)}: adapting a router or the shared expert's gate")
    if left and all(".layers." in name and name.endswith(factor_names("")) for name in left):
        raise ConfigError(f"it holds {some_of(left)}, for modules that this model lacks. {_OTHER_MODEL}")
    if left:
        raise unsupported(f"it holds {some_of(left)}: training more than the layers' projections")
    return pairs


def _unfuse(url: str, halves: list[_Pair]) -> list[_Pair]:
    """If B is block-diagonal, gate and up each have half the ranks. Otherwise each gets a copy of them all."""
    if len(halves) == 1 or halves[0].rank % 2:
        return halves
    middle, (gate, up) = halves[0].rank // 2, halves
    if gate.read(url, is_a=False)[..., middle:].any() or up.read(url, is_a=False)[..., :middle].any():
        return halves
    return [msgspec.structs.replace(gate, ranks=(0, middle)), msgspec.structs.replace(up, ranks=(middle, up.rank))]


def _common_settings(settings: Settings, pairs: Sequence[_Pair], shape: ModelShape) -> Lora:
    rank, kinds = max(pair.rank for pair in pairs), {pair.projection.kind for pair in pairs}
    alpha = settings.lora_alpha * (math.sqrt(settings.r) if settings.use_rslora else 1) * (rank / settings.r)
    lora = lora_for(shape, rank, alpha, {pair.projection.target for pair in pairs})
    without = dict.fromkeys(one.kind for one in lora.projections(shape) if one.kind not in kinds)
    lora = msgspec.structs.replace(lora, without=tuple(without))
    found = {pair.projection.module for pair in pairs}
    if missing := [factor_names(one.module)[0] for one in lora.projections(shape) if one.module not in found]:
        raise unsupported(f"it lacks {some_of(missing)}: adapting only some layers")
    if isinstance(named := settings.target_modules, list):
        for one in lora.projections(shape):
            if not one.stack and not f".{one.module}".endswith(tuple(f".{target}" for target in named)):
                raise ConfigError(f"it holds factors for {one.module}, which its target_modules leaves out.")
    return lora
