"""A rank's experts on tokens that are sorted by expert. N: tokens, H: hidden size, E: this rank's experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rankmesh.trainer_rank.kernels.linear import Linear, linears
from rankmesh.trainer_rank.kernels.matmul import Matmul


def expert_by_expert(
    x_NH: Tensor, counts_E: Tensor, gate: Linear, up: Linear, down: Linear, scale: float, matmul: Matmul
) -> Tensor:
    """Every tensor of the three maps is a stack, with the experts first."""
    counts = counts_E.tolist()

    def each(stacks: Linear) -> list[Linear]:
        return list(map(Linear, *([None] * len(counts) if stack is None else stack.unbind() for stack in stacks)))

    gates, ups, downs, parts = each(gate), each(up), each(down), x_NH.split(counts)
    answers: list[Tensor] = []
    # A rank without tokens still runs an expert on none. Fresh zeros would drop its backward all-to-all.
    for expert in [expert for expert, count in enumerate(counts) if count] or [0]:
        gated, raised = linears(parts[expert], [gates[expert], ups[expert]], scale, matmul)
        answers += linears(F.silu(gated) * raised, [downs[expert]], scale, matmul)
    return torch.cat(answers)
