"""Proximal policy optimisation (Schulman et al., 2017)."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import Count, NonNegative, Positive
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


@dataclass(frozen=True, kw_only=True)
class PPOOptions(ActorCriticOptions):
    """The keywords of `PPOPolicy`."""

    adam_epsilon: Positive = 1e-5
    """Added to the optimiser's denominator."""
    max_grad_norm: Positive | None = 0.5
    """Scale the gradient down to this norm."""
    clip_range: NonNegative = 0.2
    """How far the probability ratio may move from 1 and still be rewarded."""
    normalize_advantage: bool = True
    """Standardise the advantages in each minibatch."""
    lstm_size: Count | None = None
    """Give the policy a memory of this width."""


class PPOPolicy(ActorCritic[PPOOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `PPOOptions` as keywords."""

    reads = ("advantage", "returns")

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: nn.Module | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        extra_loss: ExtraLoss | None = None,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, PPOOptions(), **options)
        self.clip_range = self.dial("clip_range", self.options.clip_range)
        self.build(encoder, actor, critic, extra_loss, lstm_size=self.options.lstm_size)

    @ignores_padding
    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        share, advantage = shares(batch.get("weight")), batch["advantage"]
        if self.options.normalize_advantage:
            advantage = standardized(advantage, share)
        distribution, value = self.assess(batch)
        assert value is not None
        collected = batch["inference_output"]
        log_ratio = distribution.log_prob(collected) - collected["log_prob"]

        policy_loss = ppo_loss(log_ratio.exp(), advantage, self.clip_range.tensor, share)
        critic_loss = value_loss(value, batch["returns"], share)
        entropy = weighted_mean(distribution.entropy(), share)
        loss = policy_loss.add(critic_loss, alpha=self.options.value_weight)
        if self.entropy_weight.may_be_nonzero():
            loss = loss - self.entropy_weight.tensor * entropy
        loss = with_extra(loss, self.extra_loss, self, batch)
        grad_norm = self.optimizer.minimize(loss)
        return {
            "loss": loss.detach(),
            "policy_loss": policy_loss.detach(),
            "value_loss": critic_loss.detach(),
            "entropy": entropy.detach(),
            "approx_kl": weighted_mean(log_ratio.detach().expm1() - log_ratio.detach(), share),
            "grad_norm": grad_norm,
        }
