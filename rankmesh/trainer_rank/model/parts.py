"""The pieces that layers are made of: a slot's weights on this rank, norms, and tensor-parallel projections.

Between blocks, the tensor-parallel ranks each hold a part of the tokens. Inside a block they hold all the tokens and a
part of the features.
"""

from collections.abc import Mapping, Sequence

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from rankmesh.spec.lora import factor_names
from rankmesh.spec.shape import ModelShape
from rankmesh.trainer_rank.kernels.linear import Linear, linears
from rankmesh.trainer_rank.kernels.selection import Kernels
from rankmesh.trainer_rank.parallel.autograd import gather, sum_and_scatter
from rankmesh.trainer_rank.parallel.grid import Grid


class Model(msgspec.Struct, frozen=True):
    shape: ModelShape
    grid: Grid
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    weights: Mapping[str, Tensor]  # this rank's parameters by name, an adapter's among them
    lora_scale: float = 0.0

    def norm(self, x: Tensor, module: str) -> Tensor:
        weight = self.weights[f"{module}.weight"]
        if self.shape.centered_norms:  # 1 + weight needs more digits than bfloat16 has
            return F.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), self.shape.norm_eps).to(x.dtype)
        return F.rms_norm(x, x.shape[-1:], weight, self.shape.norm_eps)

    def linear(self, module: str) -> Linear:
        return Linear(self.weights[f"{module}.weight"], *map(self.weights.get, factor_names(module)))

    def project(self, x: Tensor, *maps: Linear) -> tuple[Tensor, ...]:
        return linears(x, maps, self.lora_scale, self.kernels.matmul)

    def expand(self, x: Tensor, sizes: Sequence[int], parent: str, *names: str) -> list[Tensor]:
        """Enter a block: from this rank's tokens to its features of each projection, for all `sum(sizes)` tokens."""
        modules = [f"{parent}.{name}" for name in names]
        outputs = self.project(gather(x, self.grid.tp, sizes), *map(self.linear, modules))
        return [self._biased(output, module) for output, module in zip(outputs, modules, strict=True)]

    def contract(self, x: Tensor, sizes: Sequence[int], module: str) -> Tensor:
        """Leave a block: from this rank's features of all tokens to all features of its own tokens."""
        (partial,) = self.project(x, self.linear(module))
        return self._biased(sum_and_scatter(partial, self.grid.tp, sizes), module)

    def _biased(self, x: Tensor, module: str) -> Tensor:
        bias = self.weights.get(f"{module}.bias")
        return x if bias is None else x + bias
