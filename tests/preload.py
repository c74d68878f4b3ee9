"""What the ranks of a `World` inherit."""

import rankmesh.trainer_rank.standalone  # noqa: F401
import tests.reference  # noqa: F401
