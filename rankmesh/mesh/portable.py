"""Users' functions and values on their way to the ranks."""

import inspect
import io
import marshal
import pickle
import site
import sysconfig
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rankmesh.spec.errors import DataError, StepError


class Portable:
    """Pickles a value now, and turns back into that value wherever it is itself unpickled."""

    def __init__(self, what: str, value: Any) -> None:
        self._what = what
        try:
            self._pickled = _dumps(value)
        except Exception as error:
            raise DataError(
                f"{what} cannot be sent to the ranks: {error}. It must not hold a trainer, a slot, a lock or a file."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._what, self._pickled)


def _arrive(what: str, pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except StepError:
        raise
    except (Exception, SystemExit) as error:
        raise StepError(f"{what} could not be unpickled on a rank: {error!r}") from None


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names of functions, which cloudpickle drops, so that a loss's traceback shows its source."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)

    @classmethod
    def dumps(cls, value: Any) -> bytes:
        with io.BytesIO() as buffer:
            cls(buffer).dump(value)
            return buffer.getvalue()


def _dumps(value: Any) -> bytes:
    """A function from the user's own code travels whole, with the globals that it reads as they are now.

    Sent by name, it would see those that a rank gets by importing its module afresh.
    """
    module = _users_module(value)
    if module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
        try:
            with suppress(TypeError, pickle.PicklingError):  # a global that cannot travel may still be importable
                return _Pickler.dumps(value)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    return _Pickler.dumps(value)


def _users_module(value: Any) -> ModuleType | None:
    while isinstance(value, partial):
        value = value.func
    module = inspect.getmodule(value) if callable(value) else None
    file = getattr(module, "__file__", None)
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return module if file and not file.startswith(installed) else None
