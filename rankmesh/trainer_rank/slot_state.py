"""One slot on one rank: its weights, its gradients and its share of the optimizer."""

import math
from collections.abc import Collection, Sequence
from itertools import zip_longest

import torch

from rankmesh.checkpoint.manifest import GROUPS
from rankmesh.spec.adam import Adam
from rankmesh.spec.boxes import Part
from rankmesh.spec.lora import Lora
from rankmesh.spec.placement import Placement
from rankmesh.spec.results import OptimResult
from rankmesh.trainer_rank.allocation import flat_zeros
from rankmesh.trainer_rank.bucket import Bucket, in_buckets
from rankmesh.trainer_rank.model.parts import Model
from rankmesh.trainer_rank.sources import Source
from rankmesh.trainer_rank.staging import Capture, Staging

_CHUNK = 1 << 22  # elements updated at once, which bounds the temporaries
WEIGHTS, *MOMENTS = GROUPS


class SlotState:
    def __init__(self, model: Model, lora: Lora | None, table: Sequence[Placement], trainable: bool) -> None:
        self.lora, self.table, self._model = lora, table, model
        self.buckets = [
            Bucket(members, group, model.device, model.dtype, trainable)
            for holders, group in model.grid.holders.items()
            for members in in_buckets([placement for placement in table if placement.holders is holders], group)
        ]
        self.parameters = {name: tensor for bucket in self.buckets for name, tensor in bucket.parameters.items()}
        self._staging = Staging(model.kernels.copy_in_tiles)
        self.has_gradients = False

    def load(self, source: Source, with_moments: bool) -> None:
        """Reads this rank's own boxes. The slot is usable once every bucket has been published."""
        for bucket in self.buckets:
            bucket.fill(bucket.master, source, WEIGHTS)
            if with_moments:
                for group_name, moment in zip(MOMENTS, _moments(bucket), strict=True):
                    bucket.fill(moment, source, group_name)

    def frozen_copy(self) -> "SlotState":
        copy = SlotState(self._model, self.lora, self.table, trainable=False)
        for new, old in zip(copy.buckets, self.buckets, strict=True):
            new.values.copy_(old.values)
            new.master.copy_(old.master)
        return copy

    def weights(self, names: Collection[str]) -> list[Part]:
        return [part for bucket in self.buckets for part in bucket.parts(bucket.master, names=names)]

    def gradients(self, names: Collection[str]) -> list[Part]:
        """Collective."""
        return [part for bucket in self.buckets for part in bucket.parts(bucket.summed_gradient(), names=names)]

    def capture(self) -> Capture:
        """A copy of all that this rank contributes to a checkpoint."""
        parts = [
            part
            for bucket in self.buckets
            for group_name, span in zip(GROUPS, (bucket.master, *(bucket.moments or ())), strict=False)
            for part in bucket.views(span, group_name)
        ]
        return self._staging.capture(parts)

    def optim_step(self, adam: Adam, grad_scale: float, update: int) -> OptimResult:
        """`update` numbers the steps not skipped. An element has one owner, so the norm counts it once. Collective."""
        squares = torch.zeros(1, dtype=torch.float64, device=self._model.device)
        for bucket in self.buckets:
            for chunk in bucket.summed_gradient().mul_(grad_scale).split(_CHUNK):
                squares += torch.linalg.vector_norm(chunk, dtype=torch.float64).square()
        norm = math.sqrt(self._model.grid.world.sum_(squares).item())
        skipped = not math.isfinite(norm)
        for bucket in self.buckets:
            if not skipped:
                _adamw(bucket, adam, update, 1.0 if adam.clip is None else min(adam.clip / (norm + 1e-6), 1.0))
                bucket.publish()
        self.reset_gradients()
        return OptimResult(norm, skipped)

    def reset_gradients(self, copies: Sequence[torch.Tensor] = ()) -> None:
        """To zero, or to `copies` of each bucket's."""
        for bucket, copy in zip_longest(self.buckets, copies):
            bucket.reset_gradient(copy)
        self.has_gradients = bool(copies)


def _moments(bucket: Bucket) -> tuple[torch.Tensor, torch.Tensor]:
    if bucket.moments is None:
        mean, square = (flat_zeros(len(bucket.master), torch.float32, bucket.master.device) for _ in MOMENTS)
        bucket.moments = mean, square
    return bucket.moments


def _adamw(bucket: Bucket, adam: Adam, update: int, clip_factor: float) -> None:
    beta1, beta2 = adam.betas
    spans = bucket.master, bucket.summed_gradient(), *_moments(bucket)
    for weight, gradient, mean, square in zip(*(span.split(_CHUNK) for span in spans), strict=True):
        gradient.mul_(clip_factor)
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = square.sqrt().div_(math.sqrt(1 - beta2**update)).add_(adam.eps)
        weight.mul_(1 - adam.lr * adam.weight_decay).addcdiv_(mean, spread, value=-adam.lr / (1 - beta1**update))
