"""Truncated quantile critics (Kuznetsov et al., ICML 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import ConfigError, Natural, Range
from rlweave.policies.core import SoftOptions, SoftTwinQ
from rlweave.policies.nn import (
    ExtraLoss,
    n_step_atoms,
    quantile_loss,
    soft_actor_loss,
    with_extra,
    without_highest,
)


@dataclass(frozen=True, kw_only=True)
class TQCOptions(SoftOptions):
    """The keywords of `TQCPolicy`."""

    quantiles: Annotated[int, Range("between 2 and 1,000", 2, 1_000)] = 25
    """Quantiles of the return that each of the two critics gives."""
    dropped_quantiles: Natural = 2
    """For each critic, how many of the highest target quantiles are left out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_quantiles >= self.quantiles:
            raise ConfigError(
                f"dropping {self.dropped_quantiles} of {self.quantiles} quantiles leaves no "
                "target; lower dropped_quantiles"
            )


class TQCPolicy(SoftTwinQ[TQCOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `TQCOptions` as keywords.

    `actor` gives the means, then the log-deviations, and `critic` the quantiles. `extra_loss` is
    added to the actor's loss, and `extra_critic_loss` to the critics'.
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
        super().__init__(observation_space, action_space, TQCOptions(), **options)
        parts = encoder, actor, critic, extra_loss, extra_critic_loss
        self.build_soft(
            *parts, critic_encoder=critic_encoder, critic_outputs=self.options.quantiles
        )

    def q_values(self, obs: Any, action: Any) -> Tensor:
        """[2, batch], with gradients: the mean of each critic's quantiles."""
        return super().q_values(obs, action).mean(2)

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        self.target_critic.rate.set(self.options.tau * self.is_due(1))
        return self.normal(rows, self.noise_size), self.normal(rows, self.noise_size)

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        next_noise, noise = inputs
        obs, next_obs = self.prepare(batch["obs"]), self.prepare(batch["next_obs"])
        temperature = self.temperature()
        self.value_scale.fit(batch)
        with torch.no_grad():
            next_action, next_log_prob = self.sample(next_obs, next_noise)
            # Dropping the top of the pooled quantiles takes the place of SAC's minimum.
            pooled = torch.cat(self.target_critic(next_obs, next_action), 1)
            kept = without_highest(pooled, 2 * self.options.dropped_quantiles)
            targets = n_step_atoms(
                self.value_scale.rewards(batch),
                kept - temperature * next_log_prob[:, None],
                batch["terminated"],
                gamma=self.gamma,
                steps=batch.get("steps"),
            )
        both = self.critic(obs, self.layout.real_of(batch["action"]))
        errors = [quantile_loss(quantiles, targets) for quantiles in both]
        first, second = (
            error if weight is None else error * weight
            for error, weight in zip(errors, self.critic_weights(batch), strict=True)
        )
        loss = with_extra((first + second).mean() / 2, self.extra_critic_loss, self, batch)
        output = {
            "critic_grad_norm": self.critic_optimizer.minimize(loss),
            "critic_loss": loss.detach(),
            "q": self.value_scale(both[0].detach().mean()),
            "priority": (errors[0] + errors[1]).detach() / 2,
        }

        action, log_prob = self.sample(obs, noise)
        q = torch.cat(self.critic(obs, action), 1).mean(1)
        output.update(self.update_actor(batch, soft_actor_loss(q, log_prob, temperature)))

        self.update_temperature(log_prob)
        self.target_critic.follow()
        return {**output, "temperature": temperature, "entropy": -log_prob.detach().mean()}
