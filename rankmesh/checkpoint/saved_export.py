"""Exporting a saved checkpoint without ranks. The files are those that the slot itself would have written."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from rankmesh.checkpoint import model_files
from rankmesh.checkpoint.export import ModelExport, export_adapter, merged
from rankmesh.checkpoint.identity import whole_identity
from rankmesh.checkpoint.manifest import GROUPS, BaseModel
from rankmesh.checkpoint.model_folder import ModelFolder, open_model, open_model_text
from rankmesh.checkpoint.store import Url
from rankmesh.checkpoint.tensors import Tensors
from rankmesh.spec.boxes import Box
from rankmesh.spec.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

_WITH_MULTIMODAL_FOLDERS = ("qwen3_5", "qwen3_5_moe")


def export_saved(saved: Tensors, url: Url, merge: bool, model: str | os.PathLike[str] | None) -> str:
    base, lora = saved.contents.base, saved.contents.lora
    adapter = _weights(saved, lora.tensors(base.shape)) if lora else {}
    if lora and not merge and model is None:
        return export_adapter(url, base, lora, adapter, _may_be_multimodal(base))
    folder = _base_folder(saved, model)
    if lora and not merge:
        base = msgspec.structs.replace(base, name=folder.name, revision=folder.revision)
        return export_adapter(url, base, lora, adapter, folder.is_multimodal())
    export = ModelExport(
        url, folder, base.chat_template, "float32" if saved.contents.dtype == "float32" else "bfloat16"
    )
    for index, names in enumerate(export.files):
        export.write(index, merged(folder, lora, adapter, names) if lora else _weights(saved, names))
    return export.finish()


def _weights(saved: Tensors, names: Iterable[str]) -> dict[str, np.ndarray]:
    stored = {name: f"{GROUPS[0]}/{name}" for name in names}
    values = saved.shards.read([(name, Box.whole(saved.shapes[name])) for name in stored.values()])
    return dict(zip(stored, values, strict=True))


def _base_folder(saved: Tensors, model: str | os.PathLike[str] | None) -> ModelFolder:
    base = saved.contents.base
    cure = "Say where the model that it was trained from is, with --model (in Python, model=)."
    if model is not None:
        folder = open_model(model, base.revision if model == base.name else None)
    else:
        try:
            folder = open_model(base.name, base.revision)
        except ConfigError as error:
            raise ConfigError(f"This export of {saved.url} needs its base model. {error} {cure}") from None
    if base.identity != whole_identity(folder):
        raise CheckpointError(
            f"{saved.url} was trained on another base model: the weights or the config of {folder.name} differ from "
            f"those of {base.name} at the time. {cure}"
        )
    return folder


def _may_be_multimodal(base: BaseModel) -> bool:
    """An adapter for a multimodal folder also loads on a text-only one, so that is the safe answer when in doubt."""
    if base.shape.family not in _WITH_MULTIMODAL_FOLDERS:
        return False
    try:
        folder, _ = open_model_text(base.name, base.revision)
        return "text_config" in model_files.read_json(Path(folder, model_files.CONFIG))
    except ConfigError:
        logger.warning(
            f"The base model {base.name} cannot be read, so each factor is written under both its text-only and its "
            "multimodal name. PEFT will warn of the half that it does not use."
        )
        return True
