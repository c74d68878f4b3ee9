"""For each operation, a small run of one of its forms, forward and backward. Every form is given the same numbers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rankmesh.packing.forest import build_forest
from rankmesh.packing.thd import PADDING
from rankmesh.spec.shape import DeltaNet, ModelShape
from rankmesh.trainer_rank.kernels.attention import TreeAttention
from rankmesh.trainer_rank.kernels.linear import Linear
from rankmesh.trainer_rank.kernels.matmul import Matmul, plain_matmul
from rankmesh.trainer_rank.kernels.vocabulary import Query
from rankmesh.trainer_rank.parallel.group import Group


class Sizes(NamedTuple):
    """What GPU kernels are compiled for. A check at the model's own sizes proves the very kernels that will run."""

    hidden: int = 1024
    heads: int = 4  # on one rank
    kv_heads: int = 2
    head_size: int = 128
    delta_net: DeltaNet | None = DeltaNet((), 2, 4, 128, 128, 4, False)
    has_experts: bool = True

    @classmethod
    def of(cls, shape: ModelShape, tp: int) -> "Sizes":
        heads, kv_heads = shape.heads // tp, max(shape.kv_heads // tp, 1)
        return cls(shape.hidden, heads, kv_heads, shape.head_size, shape.delta_net, shape.experts is not None)


class Setup(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    fp8: bool = False
    sizes: Sizes = Sizes()


class _Random:
    """Normal numbers that are the same on every device."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._generator = setup, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator) * scale
        return values.to(self._setup.device, dtype or self._setup.dtype)

    def linear(self, *stack: int, outputs: int, inputs: int, rank: int) -> Linear:
        shapes = [(outputs, inputs), (rank, inputs), (outputs, rank)][: 3 if rank else 1]
        return Linear(*(self(*stack, *shape, scale=shape[1] ** -0.5) for shape in shapes))

    def both_ways(self, run: Callable[[], Sequence[Tensor]], *inputs: Tensor | None) -> list[Tensor]:
        """The outputs of `run`, and the gradients of its `inputs`."""
        leaves = [tensor.requires_grad_() for tensor in inputs if tensor is not None]
        outputs = run()
        gradients = [self(*output.shape, dtype=output.dtype) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, gradients)]


def matmul(form: Matmul, setup: Setup) -> Sequence[Tensor]:
    random = _Random(setup)
    return [form(random(40, 48), random(56, 48).T), form(random(40, 48), random(48, 56), random(40, 56))]


def linears(form: Callable[..., Any], setup: Setup) -> Sequence[Tensor]:
    random = _Random(setup)
    x = random(75, 160)
    maps = [random.linear(outputs=outputs, inputs=160, rank=rank) for outputs, rank in ((256, 4), (6, 4), (144, 0))]
    return random.both_ways(lambda: form(x, maps, 0.5, plain_matmul), x, *(tensor for one in maps for tensor in one))


def norm(form: Callable[..., Tensor], setup: Setup) -> Sequence[Tensor]:
    random, hidden, head = _Random(setup), setup.sizes.hidden, setup.sizes.head_size
    x, weight, heads, head_weight = random(37, hidden), random(hidden), random(9, 3, head), random(head)

    def run() -> list[Tensor]:
        return [form(x, weight, 0.25, False), form(heads, head_weight, 0.25, True)]

    return random.both_ways(run, x, weight, heads, head_weight)


def gated(form: Callable[..., Tensor], setup: Setup) -> Sequence[Tensor]:
    random = _Random(setup)
    gate, up = random(7, 53, scale=4), random(7, 53)
    return random.both_ways(lambda: [form(gate, up)], gate, up)


def rotate(form: Callable[..., Tensor], setup: Setup) -> Sequence[Tensor]:
    """Heads whose last features are not turned."""
    random = _Random(setup)
    x, cos, sin = random(7, 3, 48), random(7, 1, 20), random(7, 1, 20)
    return random.both_ways(lambda: [form(x, torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2))], x)


def attention(form: TreeAttention, setup: Setup) -> Sequence[Tensor]:
    """A context rank's share of two trees. On a GPU they are long enough for full, partial and empty blocks."""
    random, sizes, unit = _Random(setup), setup.sizes, 2 if setup.device.type == "cpu" else 47
    paths = [[0] * 6 + [1] * 4, [0] * 6 + [2] * 3, [3] * 2]
    forest = build_forest([np.repeat(path, unit) for path in paths])
    rows = np.concatenate([np.arange(unit), np.arange(2 * unit, 13 * unit), [PADDING], np.arange(13 * unit, 14 * unit)])
    q = random(len(rows), sizes.heads, sizes.head_size)
    k, v = (random(len(forest.tokens), sizes.kv_heads, sizes.head_size) for _ in "kv")
    attend = form(forest, rows, setup.device)
    without_gradients = attend(q, k, v)  # for a compiler, another kernel
    return [without_gradients, *random.both_ways(lambda: [attend(q, k, v)], q, k, v)]


def gated_delta(form: Callable[..., Any], setup: Setup) -> Sequence[Tensor]:
    """Three nodes that start from states and leave states: one of a single token, and one longer than a chunk."""
    random, delta, edges = _Random(setup), setup.sizes.delta_net, torch.tensor([0, 70, 71, 90])
    assert delta
    heads = 2 * delta.value_heads // delta.key_heads
    q, k = (random(1, 90, 2, delta.key_size) for _ in "qk")
    g, beta = -0.1 * random(1, 90, heads, dtype=torch.float32).abs(), random(1, 90, heads).sigmoid()
    inputs = q, k, random(1, 90, heads, delta.value_size), g, beta
    state = random(3, heads, delta.key_size, delta.value_size, dtype=torch.float32)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    lengths = {"cu_seqlens": edges.to(setup.device), "cu_seqlens_cpu": edges}
    return random.both_ways(lambda: form(*inputs, initial_state=state, **options, **lengths), *inputs, state)


def experts(form: Callable[..., Tensor], setup: Setup) -> Sequence[Tensor]:
    """With idle experts first, between and last, whose gradients must be zeros, and a LoRA rank that is unaligned."""
    random, counts = _Random(setup), torch.tensor([0, 19, 0, 1, 33, 0], device=setup.device)
    x = random(53, 64)
    maps = [random.linear(6, outputs=outputs, inputs=96 - outputs, rank=3) for outputs in (32, 32, 64)]
    leaves = (tensor for one in maps for tensor in one)
    return random.both_ways(lambda: [form(x, counts, *maps, 0.5, plain_matmul)], x, *leaves)


def score(form: Callable[..., Any], setup: Setup) -> Sequence[Tensor]:
    """Each row has two logits far above the others, so that no rounding can change which are the top ones."""
    random, rows = _Random(setup), 5
    weight = random(5000, 64, scale=0.05)
    weight[-rows:] = random(rows, 64, scale=0.3)
    weight[:rows] = 0.7 * weight[-rows:]
    hidden = weight[-rows:] * (8 / weight[-rows:].square().sum(1, keepdim=True))
    indexes = [0, 0, 0, 2, 4], [7, 7, 4999, 4100, 4], [1, 4]
    target_rows, target_tokens, top_rows = (torch.tensor(values, device=setup.device) for values in indexes)

    def run() -> list[Tensor]:
        query = Query(target_rows, target_tokens, top_rows, top_k=2, entropy=True, first_token=0)
        scores = form(hidden, weight, query, Group(), plain_matmul)
        return [scores.logprobs_N, scores.top_logprobs_PK + scores.top_tokens_PK % 7, scores.entropy_R]

    return random.both_ways(run, hidden, weight)


def copy_in_tiles(form: Callable[[Tensor, int, int, Tensor], None], setup: Setup) -> list[Tensor]:
    values = torch.randn(2, 7, 90, generator=torch.Generator().manual_seed(0))
    out = torch.zeros(values.numel())
    form(values.to(setup.device), 4, 40, out)
    return [out]
