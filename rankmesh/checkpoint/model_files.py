"""Which files make a Hugging Face model folder, and how they are fetched from the Hub."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rankmesh.spec.errors import ConfigError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
ADAPTER_CONFIG = "adapter_config.json"


def read_json(path: Path) -> dict[str, Any]:
    # Python's parser, as transformers uses: published configs hold Infinity and NaN.
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as JSON ({error}). Download or save the model again.") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} does not hold a JSON object. Download or save the model again.")
    return value


def weight_files(folder: Path) -> list[str]:
    """The files that transformers would load: the single file if it is there, else those that the index names."""
    if (folder / WEIGHTS).exists() or not (folder / WEIGHTS_INDEX).exists():
        return [WEIGHTS]
    try:
        names = msgspec.convert(read_json(folder / WEIGHTS_INDEX).get("weight_map"), dict[str, str]).values()
    except msgspec.ValidationError as error:
        raise ConfigError(f"{folder / WEIGHTS_INDEX} has no usable weight_map ({error}).") from None
    files = sorted(set(names))
    if outside := [name for name in files if os.path.basename(name) != name]:
        raise ConfigError(f"{folder / WEIGHTS_INDEX} names {outside[0]!r}, which is not a file of that folder.")
    return files


def download_config(name: str, revision: str | None) -> Path:
    """The cache folder of the commit that `revision` names, holding at least the config. Its name is the commit."""
    from huggingface_hub import errors, hf_hub_download

    with _explained(name, revision):
        try:
            return Path(hf_hub_download(name, CONFIG, revision=revision, tqdm_class=_no_bar())).parent
        except errors.RemoteEntryNotFoundError:
            raise ConfigError(
                f"{name} has no {CONFIG} on the Hugging Face Hub. If it is a PEFT adapter, give its base model "
                "here, and pass the adapter's downloaded folder to trainer.load()."
            ) from None


def download_small(name: str, snapshot: Path) -> None:
    """Add all but the weights to a folder from `download_config`."""
    small = (*TOKENIZER_FILES, CHAT_TEMPLATE, f"{MORE_TEMPLATES}/*.jinja", GENERATION_CONFIG, WEIGHTS_INDEX)
    _download(name, snapshot.name, small, quiet=True)


def download_rest(name: str, snapshot: Path) -> None:
    """Complete a folder from `download_config`. Other formats of the same weights are left on the Hub."""
    download_small(name, snapshot)
    if missing := [file for file in weight_files(snapshot) if not (snapshot / file).exists()]:
        _download(name, snapshot.name, missing, quiet=False)


def _download(name: str, commit: str, patterns: Sequence[str], quiet: bool) -> None:
    from huggingface_hub import errors, snapshot_download

    with _explained(name, commit):
        try:
            snapshot_download(
                name, revision=commit, allow_patterns=list(patterns), tqdm_class=_no_bar() if quiet else None
            )
        except errors.IncompleteSnapshotError:
            # Offline, a cache that transformers filled lacks the tokenizer files that it did not need.
            if not quiet:
                raise


def _no_bar() -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return NoBar


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ConfigError:
        raise
    except errors.HFValidationError:
        raise ConfigError(f"{name!r} is neither a folder nor a Hugging Face model name.") from None
    except errors.GatedRepoError:
        raise ConfigError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except errors.RepositoryNotFoundError:
        raise ConfigError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{name} has no revision {revision!r}. Give a branch, a tag or a commit.") from None
    except Exception as error:  # the Hub's client also lets the errors of its HTTP library through
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"{name} is not a folder, is not wholly in the cache, and could not be downloaded ({reason}). "
            "Check the name and the connection, or give a local folder."
        ) from error
