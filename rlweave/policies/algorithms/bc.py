"""Behaviour cloning (Pomerleau, NeurIPS 1988): the likelihood of the demonstrated actions."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import Count, NonNegative
from rlweave.policies.core import ActorCritic, ActorCriticOptions, ignores_padding
from rlweave.policies.nn import ExtraLoss, shares, weighted_mean, with_extra

# Actions that never vary would drive a deviation to 0, and the loss without bound.
_LEAST_LOG_STD = -5.0


@dataclass(frozen=True, kw_only=True)
class BCOptions(ActorCriticOptions):
    """The keywords of `BCPolicy`."""

    learning_rate: NonNegative = 1e-3
    """The optimiser's step size, unless a schedule gives one."""
    hidden_sizes: tuple[Count, ...] = (256, 256)
    """Widths of the hidden layers."""

    # It has no returns and no critic, so these are no options: a dataclass leaves out a ClassVar.
    gamma: ClassVar[float]  # type: ignore[misc]
    value_weight: ClassVar[float]  # type: ignore[misc]
    normalize_values: ClassVar[bool] = False  # type: ignore[misc]


class BCPolicy(ActorCritic[BCOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `BCOptions` as keywords.

    It learns from `obs` and `action` alone, or in place of that from a `teacher_labeler`'s labels.
    On a dataset, call `fit_normalizer(obs)` first.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: nn.Module | None = None,
        actor: nn.Module | None = None,
        extra_loss: ExtraLoss | None = None,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, BCOptions(), **options)
        self.build(encoder, actor, None, extra_loss, has_critic=False)

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """With gradients. It changes nothing, so it serves held-out data too."""
        layout, share = self.layout, shares(batch.get("weight"))
        action = batch.get("inference_output", {}).get("label", batch["action"])
        shown = {"choice": layout.choice_of(action)} if layout.choices else {}
        shown |= {"real": layout.real_of(action)} if layout.reals else {}
        distribution, _ = self.assess(batch)
        log_likelihood = weighted_mean(distribution.log_prob(shown), share)
        entropy = weighted_mean(distribution.entropy(), share)
        return {"loss": -log_likelihood - self.entropy_weight.tensor * entropy, "entropy": entropy}

    @ignores_padding
    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        terms = self.losses(batch)
        loss = with_extra(terms["loss"], self.extra_loss, self, batch)
        output = {"loss": loss.detach(), "entropy": terms["entropy"].detach()}
        output["grad_norm"] = self.optimizer.minimize(loss)
        if self.log_std is not None:
            with torch.no_grad():
                self.log_std.clamp_(min=_LEAST_LOG_STD)
        return output
