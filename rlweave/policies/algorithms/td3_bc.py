"""TD3 with a cloning term, for offline learning (Fujimoto and Gu, NeurIPS 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import NonNegative, Tree
from rlweave.policies.algorithms import TD3Options
from rlweave.policies.core import Choice, Target, TwinQ
from rlweave.policies.nn import ExtraLoss, n_step_target, normal_noise, td_loss


@dataclass(frozen=True, kw_only=True)
class TD3BCOptions(TD3Options):
    """The keywords of `TD3BCPolicy`."""

    alpha: NonNegative = 2.5
    """The weight of Q, over its mean size, beside the cloning term. With 0 it only clones."""


class TD3BCPolicy(TwinQ[TD3BCOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `TD3BCOptions` as keywords.

    Call `fit_normalizer(obs)` first. `extra_loss` is added to the actor's loss, and
    `extra_critic_loss` to the critics'.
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
        super().__init__(observation_space, action_space, TD3BCOptions(), **options)
        parts = encoder, actor, critic, extra_loss, extra_critic_loss
        self.build(*parts, outputs_per_action=1, critic_encoder=critic_encoder)
        self.target_actor = Target(self.actor, self.device)
        self.alpha = self.dial("alpha", self.options.alpha)

    def draw_noise(
        self, rng: np.random.Generator, rows: int, exploration_noise: float | None = None
    ) -> Any:
        scale = self.options.exploration_noise if exploration_noise is None else exploration_noise
        return normal_noise(rng, (rows, self.noise_size)) * float(scale)

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        return self.layout.to_action(real=self.actor(self.prepare(obs)).tanh() + noise), {}, None

    def _next_value(self, batch: dict[str, Any], noise: Tensor | float) -> Tensor:
        with torch.no_grad():
            next_obs = self.prepare(batch["next_obs"])
            next_action = (self.target_actor(next_obs).tanh() + noise).clamp(-1.0, 1.0)
            return torch.minimum(*self.target_critic(next_obs, next_action))

    def _actor_losses(self, batch: dict[str, Any], obs: Tree) -> tuple[Tensor, Tensor]:
        """The whole loss, and its cloning term."""
        action = self.actor(obs).tanh()
        q = self.critic.first_only(obs, action)
        cloning = (action - self.layout.real_of(batch["action"])).square().mean()
        # Over its own size, Q weighs the same at any scale of the rewards.
        size = q.detach().abs().mean().clamp(min=1e-8)
        weight, scale = self.alpha.tensor / size, self.value_scale
        if scale.is_on:  # while no reward has varied, Q is only noise
            weight = weight * (scale.unit > 0)
        return cloning - weight * q.mean(), cloning

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """For held-out data: it changes nothing, and adds no noise to the target's action."""
        obs, reward = self.prepare(batch["obs"]), self.value_scale.rewards(batch)
        next_value, steps = self._next_value(batch, 0.0), batch.get("steps")
        target = n_step_target(
            reward, next_value, batch["terminated"], gamma=self.gamma, steps=steps
        )
        first, second = self.critic(obs, self.layout.real_of(batch["action"]))
        actor_loss, cloning_loss = self._actor_losses(batch, obs)
        critic_loss = td_loss(first, target) + td_loss(second, target)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "cloning_loss": cloning_loss}

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        for target in (self.target_actor, self.target_critic):
            target.rate.set(self.options.tau * self.is_due(1))
        is_actors_turn = self.is_due(self.options.actor_period, throughout=True)
        return self.normal(rows, self.noise_size), is_actors_turn

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        noise, is_actors_turn = inputs
        obs, limit = self.prepare(batch["obs"]), self.options.target_noise_clip
        noise = (noise * self.options.target_noise).clamp(-limit, limit)
        output = self.update_critics(batch, obs, self._next_value(batch, noise))
        if is_actors_turn:
            loss, cloning = self._actor_losses(batch, obs)
            output.update(self.update_actor(batch, loss), cloning_loss=cloning.detach())
            self.target_actor.follow()
            self.target_critic.follow()
        return output
