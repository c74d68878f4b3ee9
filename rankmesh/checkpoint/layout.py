"""The names of the files in a checkpoint's folder."""

import re

MANIFEST = "manifest.json"
SHARDS = "shards"

# Inside an attempt's folder:
SHARD_LIST = "index-shards.json"
FENCE = "fence"


def attempt_folder(attempt: str) -> str:
    return f"{SHARDS}/{attempt}"


def shard_file(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def index_file(number: int) -> str:
    return f"index-{number:05d}.json"


def step_folder(step: int) -> str:
    """What a run calls its checkpoint of this step."""
    return f"step-{step:06d}"


def step_in_name(folder: str) -> int | None:
    match = re.fullmatch(r"step[-_]([0-9]{1,18})", folder)
    return int(match[1]) if match else None
