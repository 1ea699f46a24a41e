"""REINFORCE (Williams, Machine Learning 1992)."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import ConfigError, NonNegative, Positive
from rlweave.policies.core import ActorCritic, ActorCriticOptions, ignores_padding
from rlweave.policies.nn import (
    ExtraLoss,
    policy_gradient_loss,
    shares,
    standardized,
    value_loss,
    weighted_mean,
    with_extra,
)


@dataclass(frozen=True, kw_only=True)
class PGOptions(ActorCriticOptions):
    """The keywords of `PGPolicy`."""

    learning_rate: NonNegative = 1e-3
    """The optimiser's step size, unless a schedule gives one."""
    entropy_weight: NonNegative = 0.01
    """The weight of the entropy bonus."""
    max_grad_norm: Positive | None = 5.0
    """Scale the gradient down to this norm."""
    normalize_advantage: bool = False
    """Standardise the returns (less the baseline) in each minibatch."""
    baseline: bool = False
    """Learn a value function and subtract it from the returns."""


class PGPolicy(ActorCritic[PGOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `PGOptions` as keywords."""

    reads = ("advantage", "returns")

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
        defaults = PGOptions(baseline=critic is not None)
        super().__init__(observation_space, action_space, defaults, **options)
        if critic is not None and not self.options.baseline:
            raise ConfigError("the critic would go unused; set baseline=True, or leave it out")
        parts = encoder, actor, critic, extra_loss
        self.build(*parts, has_critic=self.options.baseline, critic_encoder=critic_encoder)

    @ignores_padding
    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        scale = self.value_scale
        scale.fit(batch)
        share, advantage = shares(batch.get("weight")), scale.scaled(batch["advantage"])
        if self.options.normalize_advantage:
            advantage = standardized(advantage, share, self.peers.mean)
        distribution, value = self.assess(batch)
        log_prob = distribution.log_prob(batch["inference_output"])
        terms = {
            "policy_loss": policy_gradient_loss(log_prob, advantage, share),
            "entropy_loss": -weighted_mean(distribution.entropy(), share),
        }
        loss = terms["policy_loss"] + self.entropy_weight.tensor * terms["entropy_loss"]
        if value is not None:
            target = scale.normalized(batch["returns"])
            terms["value_loss"] = value_loss(scale.normalized(value), target, share)
            loss = loss + self.options.value_weight * terms["value_loss"]
        terms["loss"] = with_extra(loss, self.extra_loss, self, batch)
        return {
            "grad_norm": self.optimizer.minimize(terms["loss"]),
            **{name: term.detach() for name, term in terms.items()},
            "max_abs_return": batch["returns"].abs().max(),
            "learning_rate": self.optimizer.rate.tensor.clone(),
        }
