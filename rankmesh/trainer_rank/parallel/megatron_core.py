import warnings
from importlib import import_module
from typing import Any


def megatron(module: str) -> Any:
    """A module of megatron-core, imported late: that takes seconds, which one rank need not pay."""
    with warnings.catch_warnings(action="ignore"):  # they are about optional parts that we do not use
        return import_module(f"megatron.core.{module}")
