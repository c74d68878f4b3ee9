"""The settings of a LoRA adapter, and the tensors that follow from them."""

from collections.abc import Iterable
from typing import Any

import msgspec

from rankmesh.spec.boxes import Shape
from rankmesh.spec.errors import ConfigError
from rankmesh.spec.options import real_number, whole_number
from rankmesh.spec.shape import ModelShape, Projection


class Lora(msgspec.Struct, frozen=True, omit_defaults=True):
    """Adds `alpha / rank * B @ A` to each projection whose module name is among `targets`."""

    rank: int
    alpha: float
    targets: tuple[str, ...]  # such as "q_proj", in the model's order
    without: tuple[str, ...] = ()  # kinds that an imported adapter leaves out, such as "mlp.experts.*.up_proj"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def projections(self, shape: ModelShape) -> list[Projection]:
        return [one for one in shape.all_projections() if one.target in self.targets and one.kind not in self.without]

    def tensors(self, shape: ModelShape) -> dict[str, Shape]:
        """The whole shape of every factor. Experts are stacked."""
        tensors: dict[str, Shape] = {}
        for projection in self.projections(shape):
            a, b = factor_names(projection.module)
            tensors[a] = (*projection.stack, self.rank, projection.inputs)
            tensors[b] = (*projection.stack, projection.outputs, self.rank)
        return tensors


def factor_names(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def trainable_tensors(shape: ModelShape, lora: Lora | None) -> dict[str, Shape]:
    """What a slot holds: an adapter's factors or, without one, every weight."""
    return shape.tensors() if lora is None else lora.tensors(shape)


def lora_for(shape: ModelShape, rank: Any, alpha: Any, targets: Iterable[str] | None) -> Lora:
    """Check a user's settings against the model. Without `targets`, every projection is adapted."""
    known = list(dict.fromkeys(projection.target for projection in shape.all_projections()))
    if targets is not None and not isinstance(targets, Iterable):
        raise ConfigError(f"targets must be a list of module names, not {targets!r}.")
    wanted = known if targets is None else [targets] if isinstance(targets, str) else list(targets)
    if not wanted:
        raise ConfigError(f"targets is empty, so nothing would be trained. Choose from {', '.join(known)}.")
    for target in wanted:
        if target not in known:
            raise ConfigError(f"LoRA cannot adapt {target!r} in this model. Choose from {', '.join(known)}.")
    return Lora(
        rank=whole_number("the LoRA rank", rank, 1),
        alpha=real_number("alpha", alpha, above=0),
        targets=tuple(target for target in known if target in wanted),
    )
