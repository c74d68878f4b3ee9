"""The flags that say where and how the ranks run."""

from dataclasses import dataclass
from typing import Any, Literal

from rankmesh.spec.errors import ConfigError
from rankmesh.spec.topology import Topology


@dataclass(frozen=True, kw_only=True)
class RankOptions:
    """Where and how the ranks run. A resumed run may change any of it.

    Args:
        dp: Data-parallel ranks. With no size given: one for each GPU, or one CPU rank.
        tp: Tensor-parallel ranks.
        pp: Pipeline stages.
        cp: Context-parallel ranks.
        ep: Expert-parallel ranks, carved out of the others.
        virtual_stages: Stages on each pipeline rank, for an interleaved schedule.
        devices: `cpu`, or the GPUs to use, such as 0,1.
        dtype: To compute in. `auto` is bfloat16 on a GPU and float32 on a CPU. `fp8` needs the `te` extra.
        max_tokens: Packed tokens in one micro-batch. Default: chosen from the memory.
        recompute: Whether to compute activations again in the backward pass, to save memory.
    """

    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    cp: int | None = None
    ep: int | None = None
    virtual_stages: int | None = None
    devices: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "fp8"] = "auto"
    max_tokens: int | None = None
    recompute: Literal["auto", "always", "never"] = "auto"

    def trainer_keywords(self) -> dict[str, Any]:
        sizes = {axis: size for axis in Topology.__struct_fields__ if (size := getattr(self, axis)) is not None}
        return {
            "topology": Topology(**sizes) if sizes else None,
            "devices": self._devices(),
            "dtype": self.dtype,
            "max_tokens": self.max_tokens,
            "recompute": self.recompute,
        }

    def _devices(self) -> str | list[int] | None:
        if self.devices in (None, "cpu"):
            return self.devices
        try:
            return [int(number) for number in str(self.devices).split(",")]
        except ValueError:
            raise ConfigError(f"--devices must be cpu, or GPU numbers such as 0,1, not {self.devices!r}.") from None
