"""Batched simulators, whose data are tensors that stay on their device. It loads torch."""

from rlweave.envs.tensor.pure import PureSimulator

__all__ = ["PureSimulator"]
