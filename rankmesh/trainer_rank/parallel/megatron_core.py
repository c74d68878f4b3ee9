import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


def megatron(module: str) -> Any:
    """A module of megatron-core, imported late: that takes seconds, which one rank need not pay."""
    name = f"megatron.core.{module}"
    if name in sys.modules:
        return import_module(name)
    # Its warnings are about optional parts that we do not use.
    with warnings.catch_warnings(action="ignore"), _absent_if_broken("transformer_engine"):
        return import_module(name)


@contextmanager
def _absent_if_broken(package: str) -> Iterator[None]:
    """megatron-core does without a package that is missing, but not without one whose import fails in another way.

    The check of the kernels meets the same failure later, and reports it.
    """
    hidden = {}
    try:
        import_module(package)
    except Exception:
        hidden = {} if package in sys.modules else {package: None}
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
