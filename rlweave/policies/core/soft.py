"""A squashed normal actor and its temperature, over twin Q-functions: what SAC's family shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.framework.errors import ConfigError
from rlweave.framework.options import NonNegative
from rlweave.framework.tree import Tree
from rlweave.policies.core.policy import Choice
from rlweave.policies.core.twin import TwinOptions, TwinQ
from rlweave.policies.nn.distributions import squashed_normal
from rlweave.policies.nn.losses import ExtraLoss, temperature_loss
from rlweave.policies.nn.noise import normal_noise


@dataclass(frozen=True, kw_only=True)
class SoftOptions(TwinOptions):
    temperature: NonNegative = 0.01
    """The weight of the entropy, or its first value if it is learned."""
    learn_temperature: bool = True
    """Tune the temperature so that the entropy meets its target."""
    target_entropy: float | None = None
    """By default, minus the number of action dimensions."""


SoftOpts = TypeVar("SoftOpts", bound=SoftOptions)


class _FixedTemperature(nn.Module):
    def __init__(self, policy: "SoftTwinQ[Any]") -> None:
        super().__init__()
        self.fixed = policy.dial("temperature", policy.options.temperature)

    def forward(self) -> Tensor:
        return self.fixed.tensor.clone()


class _LearnedTemperature(nn.Module):
    def __init__(self, policy: "SoftTwinQ[Any]") -> None:
        super().__init__()
        start, target = policy.options.temperature, policy.options.target_entropy
        if not start:
            raise ConfigError(
                "a learned temperature cannot start at 0; set learn_temperature=False"
            )
        self.target_entropy = -policy.layout.reals if target is None else target
        self.log = nn.Parameter(torch.tensor(math.log(start), device=policy.device))
        self.optimizer = policy.make_optimizer(self.log)

    def forward(self) -> Tensor:
        return self.log.detach().exp()


class SoftTwinQ(TwinQ[SoftOpts]):
    """`actor` gives the means, then the log-deviations. `temperature()` gives α."""

    def build_soft(
        self,
        encoder: nn.Module | None,
        actor: nn.Module | None,
        critic: nn.Module | Sequence[nn.Module] | None,
        extra_loss: ExtraLoss | None,
        extra_critic_loss: ExtraLoss | None,
        **critics: Any,
    ) -> None:
        """`build`, and the temperature."""
        parts = encoder, actor, critic, extra_loss, extra_critic_loss
        self.build(*parts, outputs_per_action=2, **critics)
        kind = _LearnedTemperature if self.options.learn_temperature else _FixedTemperature
        self.temperature = kind(self)

    def _normal(self, prepared: Tree) -> tuple[Tensor, Tensor]:
        output, reals = self.actor(prepared), self.noise_size
        return output[:, :reals], output[:, reals:].clamp(-20.0, 2.0)

    def sample(self, prepared: Tree, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1] and their log-densities, with gradients."""
        return squashed_normal(*self._normal(prepared), noise)

    def draw_noise(self, rng: np.random.Generator, rows: int) -> Any:
        return normal_noise(rng, (rows, self.noise_size))

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        mean, log_std = self._normal(self.prepare(obs))
        return self.layout.to_action(real=(mean + log_std.exp() * noise).tanh()), {}, None

    def update_temperature(self, log_prob: Tensor) -> None:
        """Move a learned temperature so that the entropy nears its target."""
        if self.options.learn_temperature:
            own: Any = self.temperature
            own.optimizer.minimize(temperature_loss(own.log, log_prob, own.target_entropy))
