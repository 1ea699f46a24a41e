"""Soft actor-critic (Haarnoja et al., ICML 2018; the learned temperature, arXiv:1812.05905)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import Count
from rlweave.policies.core import SoftOptions, SoftTwinQ
from rlweave.policies.nn import ExtraLoss, soft_actor_loss


@dataclass(frozen=True, kw_only=True)
class SACOptions(SoftOptions):
    """The keywords of `SACPolicy`."""

    target_period: Count = 1
    """Updates between two changes of the target critics."""


class SACPolicy(SoftTwinQ[SACOptions]):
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
        self.build_soft(*parts, critic_encoder=critic_encoder)

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        self.target_critic.rate.set(self.options.tau * self.is_due(self.options.target_period))
        return self.normal(rows, self.noise_size), self.normal(rows, self.noise_size)

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        next_noise, noise = inputs
        obs, next_obs = self.prepare(batch["obs"]), self.prepare(batch["next_obs"])
        temperature = self.temperature()
        with torch.no_grad():
            next_action, next_log_prob = self.sample(next_obs, next_noise)
            next_q = torch.minimum(*self.target_critic(next_obs, next_action))
        output = self.update_critics(batch, obs, next_q - temperature * next_log_prob)

        action, log_prob = self.sample(obs, noise)
        q = torch.minimum(*self.critic(obs, action))
        output.update(self.update_actor(batch, soft_actor_loss(q, log_prob, temperature)))

        self.update_temperature(log_prob)
        self.target_critic.follow()
        return {**output, "temperature": temperature, "entropy": -log_prob.detach().mean()}
