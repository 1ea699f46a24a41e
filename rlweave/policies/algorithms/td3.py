"""Twin delayed DDPG (Fujimoto et al., ICML 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import Count, NonNegative, Tree
from rlweave.policies.core import Choice, Target, TwinOptions, TwinQ
from rlweave.policies.nn import ExtraLoss, normal_noise


@dataclass(frozen=True, kw_only=True)
class TD3Options(TwinOptions):
    """The keywords of `TD3Policy`."""

    exploration_noise: NonNegative = 0.1
    """The deviation of the noise on collected actions, where their range is [-1, 1]."""
    target_noise: NonNegative = 0.2
    """The deviation of the noise on the target's actions."""
    target_noise_clip: NonNegative = 0.5
    """The largest size of that noise."""
    actor_period: Count = 2
    """Updates between two changes of the actor and the targets."""


class TD3Policy(TwinQ[TD3Options]):
    """Takes `seed`, `device`, `compile` and the fields of `TD3Options` as keywords.

    `extra_loss` is added to the actor's loss, and `extra_critic_loss` to the critics'.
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
        super().__init__(observation_space, action_space, TD3Options(), **options)
        parts = encoder, actor, critic, extra_loss, extra_critic_loss
        self.build(*parts, outputs_per_action=1, critic_encoder=critic_encoder)
        self.target_actor = Target(self.actor, self.device)

    def draw_noise(
        self, rng: np.random.Generator, rows: int, exploration_noise: float | None = None
    ) -> Any:
        scale = self.options.exploration_noise if exploration_noise is None else exploration_noise
        return normal_noise(rng, (rows, self.noise_size)) * float(scale)

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        return self.layout.to_action(real=self.actor(self.prepare(obs)).tanh() + noise), {}, None

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        period = self.options.actor_period
        for target in (self.target_actor, self.target_critic):
            target.rate.set(self.options.tau * self.is_due(1))
        return self.normal(rows, self.noise_size), self.is_due(period, throughout=True)

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        noise, is_actors_turn = inputs
        obs, next_obs = self.prepare(batch["obs"]), self.prepare(batch["next_obs"])
        with torch.no_grad():
            # Noise on the target's action keeps the critics from trusting narrow peaks.
            limit = self.options.target_noise_clip
            noise = (noise * self.options.target_noise).clamp(-limit, limit)
            next_action = (self.target_actor(next_obs).tanh() + noise).clamp(-1.0, 1.0)
            next_value = torch.minimum(*self.target_critic(next_obs, next_action))
        output = self.update_critics(batch, obs, next_value)
        if is_actors_turn:
            q = self.critic.first_only(obs, self.actor(obs).tanh())
            output.update(self.update_actor(batch, -q.mean()))
            self.target_actor.follow()
            self.target_critic.follow()
        return output
