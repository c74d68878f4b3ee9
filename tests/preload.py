"""What the ranks of a `World` inherit."""

import warnings

import rankmesh.trainer_rank.standalone  # noqa: F401
import tests.reference  # noqa: F401

with warnings.catch_warnings(action="ignore"):
    import megatron.core.hyper_comm_grid  # noqa: F401
