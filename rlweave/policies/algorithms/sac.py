"""Soft actor-critic (Haarnoja et al., ICML 2018; the learned temperature, arXiv:1812.05905)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import ConfigError, Count, NonNegative, Tree
from rlweave.policies.core import Choice, TwinOptions, TwinQ
from rlweave.policies.nn import (
    ExtraLoss,
    normal_noise,
    soft_actor_loss,
    squashed_normal,
    temperature_loss,
)


@dataclass(frozen=True, kw_only=True)
class SACOptions(TwinOptions):
    """The keywords of `SACPolicy`."""

    temperature: NonNegative = 1.0
    """The weight of the entropy, or its first value if it is learned."""
    learn_temperature: bool = True
    """Tune the temperature so that the entropy meets its target."""
    target_entropy: float | None = None
    """By default, minus the number of action dimensions."""
    target_period: Count = 1
    """Updates between two changes of the target critics."""


class _FixedTemperature(nn.Module):
    def __init__(self, policy: "SACPolicy") -> None:
        super().__init__()
        self.fixed = policy.dial("temperature", policy.options.temperature)

    def forward(self) -> Tensor:
        return self.fixed.tensor.clone()

    def update(self, log_prob: Tensor) -> None:
        pass


class _LearnedTemperature(nn.Module):
    def __init__(self, policy: "SACPolicy") -> None:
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

    def update(self, log_prob: Tensor) -> None:
        self.optimizer.minimize(temperature_loss(self.log, log_prob, self.target_entropy))


class SACPolicy(TwinQ[SACOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `SACOptions` as keywords.

    `actor` gives the means, then the log-deviations. `extra_loss` is added to the actor's loss,
    and `extra_critic_loss` to the critics'.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: nn.Module | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | Sequence[nn.Module] | None = None,
        critic_encoder: nn.Module | None = None,
        extra_loss: ExtraLoss | None = None,
        extra_critic_loss: ExtraLoss | None = None,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, SACOptions(), **options)
        parts = encoder, actor, critic, extra_loss, extra_critic_loss
        self.build(*parts, outputs_per_action=2, critic_encoder=critic_encoder)
        kind = _LearnedTemperature if self.options.learn_temperature else _FixedTemperature
        self.temperature = kind(self)

    def _normal(self, prepared: Tree) -> tuple[Tensor, Tensor]:
        output, reals = self.actor(prepared), self.noise_size
        return output[:, :reals], output[:, reals:].clamp(-20.0, 2.0)

    def draw_noise(self, rng: np.random.Generator, rows: int) -> Any:
        return normal_noise(rng, (rows, self.noise_size))

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        mean, log_std = self._normal(self.prepare(obs))
        return self.layout.to_action(real=(mean + log_std.exp() * noise).tanh()), {}, None

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        self.target_critic.rate.set(self.options.tau * self.is_due(self.options.target_period))
        return self.normal(rows, self.noise_size), self.normal(rows, self.noise_size)

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        next_noise, noise = inputs
        obs, next_obs = self.prepare(batch["obs"]), self.prepare(batch["next_obs"])
        temperature = self.temperature()
        with torch.no_grad():
            next_action, next_log_prob = squashed_normal(*self._normal(next_obs), next_noise)
            next_q = torch.minimum(*self.target_critic(next_obs, next_action))
        output = self.update_critics(batch, obs, next_q - temperature * next_log_prob)

        action, log_prob = squashed_normal(*self._normal(obs), noise)
        q = torch.minimum(*self.critic(obs, action))
        output.update(self.update_actor(batch, soft_actor_loss(q, log_prob, temperature)))

        self.temperature.update(log_prob)
        self.target_critic.follow()
        return {**output, "temperature": temperature, "entropy": -log_prob.detach().mean()}
