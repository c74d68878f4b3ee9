"""Seconds, by what they are spent on and by the phase of a pass."""

import enum

import numpy as np


class Part(enum.IntEnum):
    """Traffic counts only as far as nothing hides it, so the parts add up to the time."""

    LINEAR = 0
    ATTENTION = enum.auto()
    DELTA_NET = enum.auto()
    EXPERTS = enum.auto()
    ELEMENTWISE = enum.auto()
    HEAD_AND_LOSS = enum.auto()
    RECOMPUTATION = enum.auto()
    HOST = enum.auto()
    TENSOR_TRAFFIC = enum.auto()
    CONTEXT_TRAFFIC = enum.auto()
    EXPERT_TRAFFIC = enum.auto()
    SHARDING_TRAFFIC = enum.auto()


Cost = np.ndarray  # [..., parts, 3]: forward, the input's gradient, the weights' gradient
Phases = np.ndarray  # [3]


def no_cost() -> Cost:
    return np.zeros((len(Part), 3))


def phases(forward: float = 0.0, input: float = 0.0, weight: float = 0.0) -> Phases:
    return np.array((forward, input, weight))
