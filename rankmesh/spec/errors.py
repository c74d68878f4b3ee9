"""Every error that rankmesh raises. A message says what is wrong, where, and what to do."""


class Error(Exception):
    """The base of all rankmesh errors."""


class ConfigError(Error, ValueError):
    """A model, topology or option that cannot work."""


class DataError(Error, ValueError):
    """A bad sample or data row. Nothing has changed."""


class StepError(Error):
    """A call failed on a rank. The ranks are fine; after a training call, the slot needs `zero_grad()`."""


class CheckpointError(Error):
    """A checkpoint is altered, untrusted, for another base model or already there, or its store failed."""


class CheckpointNotFound(CheckpointError):
    """The store answered and holds no committed checkpoint, so it is safe to start afresh."""


class MeshError(Error):
    """A rank died or hangs. Every pending call fails, and the trainer needs `restart()`."""


class DivergenceError(Error):
    """A training loop's numbers are no longer finite. Only the command line shows it."""
