"""Reinforcement learning: rollouts, training and evaluation at the same time."""
