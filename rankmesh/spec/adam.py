import msgspec
from msgspec.structs import force_setattr

from rankmesh.spec.errors import ConfigError
from rankmesh.spec.options import real_number


class Adam(msgspec.Struct, frozen=True):
    """One step of `torch.optim.AdamW`. `clip` bounds the L2 norm of the whole gradient."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise ConfigError(f"betas must be a pair of numbers, not {self.betas!r}.")
        force_setattr(self, "lr", real_number("lr", self.lr, at_least=0))
        force_setattr(self, "betas", tuple(real_number("a beta", beta, at_least=0, below=1) for beta in self.betas))
        force_setattr(self, "eps", real_number("eps", self.eps, above=0))
        force_setattr(self, "weight_decay", real_number("weight_decay", self.weight_decay, at_least=0))
        if self.clip is not None:
            force_setattr(self, "clip", real_number("clip", self.clip, above=0))
