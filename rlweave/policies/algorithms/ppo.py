"""Proximal policy optimisation (Schulman et al., 2017)."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import Batch, ConfigError, NonNegative, Positive
from rlweave.policies.core import ActorCritic, ActorCriticOptions, ignores_padding
from rlweave.policies.nn import (
    ExtraLoss,
    ppo_loss,
    shares,
    standardized,
    value_loss,
    weighted_mean,
    with_extra,
)

_NO_CHANGE = 1e-10  # a divergence of 0 but for rounding, as in a rollout's first update


@dataclass(frozen=True, kw_only=True)
class PPOOptions(ActorCriticOptions):
    """The keywords of `PPOPolicy`."""

    learning_rate: NonNegative = 1e-3
    """The optimiser's step size, unless a schedule gives one."""
    adam_epsilon: Positive = 1e-5
    """Added to the optimiser's denominator."""
    max_grad_norm: Positive | None = 0.5
    """Scale the gradient down to this norm."""
    clip_range: NonNegative = 0.2
    """How far the probability ratio may move from 1 and still be rewarded."""
    normalize_advantage: bool = True
    """Standardise the advantages in each minibatch."""
    advantage_floor: NonNegative = 0.2
    """With normalize_values, divide 128 of them by at least this share of the values' unit."""
    target_kl: Positive | None = None
    """End a rollout's epochs once a minibatch's KL divergence passes 1.5 times this."""
    adaptive_kl: Positive | None = None
    """Adapt the learning rate after each update, to keep the KL divergence near this."""


class PPOPolicy(ActorCritic[PPOOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `PPOOptions` as keywords."""

    reads = ("advantage", "returns")
    ignores = ("next_obs", "next_action_mask", "action", "reward", "value", "episode_id")

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: nn.Module | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        critic_encoder: nn.Module | None = None,
        extra_loss: ExtraLoss | None = None,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, PPOOptions(), **options)
        self.clip_range = self.dial("clip_range", self.options.clip_range)
        parts = encoder, actor, critic, extra_loss
        self.build(*parts, critic_encoder=critic_encoder)

    def _floor(self, batch: dict[str, Any]) -> Any:
        """Once a task is solved its advantages are noise, which at full size would undo that.

        A larger minibatch can tell smaller advantages from noise.
        """
        rows = batch["weight"].sum() if "weight" in batch else len(batch["advantage"])
        rows = rows if self.peers.is_alone else self.peers.rows
        rows = rows.clamp(min=128) if isinstance(rows, Tensor) else max(rows, 128)
        return self.options.advantage_floor * (128 / rows) ** 0.5

    @ignores_padding
    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        scale = self.value_scale
        scale.fit(batch)
        share, advantage = shares(batch.get("weight")), scale.scaled(batch["advantage"])
        if self.options.normalize_advantage:
            floor = self._floor(batch) if scale.is_on else 0.0
            advantage = standardized(advantage, share, self.peers.mean, floor=floor)
        distribution, value = self.assess(batch)
        assert value is not None
        collected = batch["inference_output"]
        log_ratio = distribution.log_prob(collected) - collected["log_prob"]
        ratio = log_ratio.exp()

        policy_loss = ppo_loss(ratio, advantage, self.clip_range.tensor, share)
        critic_loss = value_loss(scale.normalized(value), scale.normalized(batch["returns"]), share)
        entropy = weighted_mean(distribution.entropy(), share)
        loss = policy_loss.add(critic_loss, alpha=self.options.value_weight)
        if self.entropy_weight.may_be_nonzero():
            loss = loss - self.entropy_weight.tensor * entropy
        loss = with_extra(loss, self.extra_loss, self, batch)
        grad_norm = self.optimizer.minimize(loss)
        log_ratio = log_ratio.detach()
        change = log_ratio.expm1()  # the ratio less 1
        output = {
            "loss": loss.detach(),
            "policy_loss": policy_loss.detach(),
            "value_loss": critic_loss.detach(),
            "entropy": entropy.detach(),
            "approx_kl": weighted_mean(change - log_ratio, share),
            "clip_fraction": weighted_mean((change.abs() > self.clip_range.tensor).float(), share),
            "grad_norm": grad_norm,
        }
        if self.options.target_kl:
            kl = self.peers.mean(output["approx_kl"])
            output["stop_epochs"] = (kl > 1.5 * self.options.target_kl).float()
        if self.options.adaptive_kl:
            output["learning_rate"] = self.optimizer.rate.tensor.clone()
        return output

    @ignores_padding
    def learn(self, batch: Any, **scheduled: float) -> Batch:
        if not (wanted := self.options.adaptive_kl):
            return super().learn(batch, **scheduled)
        if "learning_rate" in scheduled:
            raise ConfigError("adaptive_kl sets the learning rate; remove the rate's schedule")
        is_stepping, output = self.is_due(1), super().learn(batch, **scheduled)
        for group in self.optimizer.param_groups if is_stepping else ():
            kl = output.approx_kl if self.keeps_tensors else output.approx_kl.item()
            group["lr"] = adapted_rate(group["lr"], kl, wanted)
        return output


def adapted_rate(rate: Any, kl: Any, wanted: float) -> Any:
    """The rule of Rudin et al. (CoRL 2021), with rsl_rl's bounds. A tensor `kl` gives a tensor."""
    if isinstance(kl, Tensor):  # on its device, so that no update waits for the one before
        rate = torch.zeros_like(kl) + rate
        lower = torch.maximum(rate / 1.5, rate.clamp(max=1e-5))
        higher = torch.minimum(rate * 1.5, rate.clamp(min=1e-2))
        is_low = (kl > _NO_CHANGE) & (kl < wanted / 2)
        return torch.where(kl > 2 * wanted, lower, torch.where(is_low, higher, rate))
    if kl > 2 * wanted:
        return max(rate / 1.5, min(rate, 1e-5))
    return min(rate * 1.5, max(rate, 1e-2)) if _NO_CHANGE < kl < wanted / 2 else rate
