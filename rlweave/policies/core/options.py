"""The options that every stock policy has."""

from dataclasses import dataclass
from typing import Literal

from rlweave.framework.options import Count, Fraction, NonNegative, Options, Positive

Activation = Literal["relu", "tanh", "elu", "silu"]


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(Options):
    """For anything that trains networks, such as a policy's wrapper."""

    learning_rate: NonNegative = 3e-4
    """The optimiser's step size, unless a schedule gives one."""
    hidden_sizes: tuple[Count, ...] = (256, 256)
    """Widths of the hidden layers."""
    activation: Activation = "relu"
    """What follows each hidden layer."""
    optimizer: Literal["adam", "radam"] = "adam"
    """Adam, or its rectified form."""
    adam_epsilon: Positive = 1e-8
    """Added to the optimiser's denominator."""
    max_grad_norm: Positive | None = None
    """Scale the gradient down to this norm."""
    max_grad_value: Positive | None = None
    """Clip each element of the gradient to this size, before the norm is clipped."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """For products between hidden layers, in updates. Not all processors gain by bfloat16."""


@dataclass(frozen=True, kw_only=True)
class PolicyOptions(NetworkOptions):
    """The keywords of every stock policy."""

    gamma: Fraction = 0.99
    """The discount."""
    normalize_observations: bool = False
    """Standardise Box observations, other than images, by their running moments."""
