"""Losses, as pure functions of tensors that all have the batch's shape."""

import torch
from torch import Tensor
from torch.nn import functional

from rlweave.policies.returns import require_same_shape


def weighted_mean(values: Tensor, weight: Tensor | None) -> Tensor:
    """The mean over real rows: padding has weight 0."""
    if weight is None:
        return values.mean()
    require_same_shape(values=values, weight=weight)
    return (values * weight).sum() / weight.sum()


def standardized(values: Tensor, weight: Tensor | None = None) -> Tensor:
    """Mean 0 and deviation 1 over real rows. A single row gives 0, not NaN."""
    centred = values - weighted_mean(values, weight)
    return centred / (weighted_mean(centred * centred, weight).sqrt() + 1e-8)


def policy_gradient_loss(
    log_prob: Tensor, advantage: Tensor, weight: Tensor | None = None
) -> Tensor:
    """−mean(A·log π) (Williams, 1992)."""
    require_same_shape(log_prob=log_prob, advantage=advantage)
    return -weighted_mean(advantage * log_prob, weight)


def ppo_loss(
    ratio: Tensor, advantage: Tensor, clip_range: Tensor | float, weight: Tensor | None = None
) -> Tensor:
    """−mean(min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A)), with ρ = π / π_old (Schulman et al., 2017)."""
    require_same_shape(ratio=ratio, advantage=advantage)
    # The same thing as the minimum, with less to differentiate.
    is_clipped = (ratio.detach() - 1) * advantage.sign() > clip_range
    bounded = torch.where(is_clipped, 1 + clip_range * advantage.sign(), ratio)
    return -weighted_mean(bounded * advantage, weight)


def value_loss(value: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """mean((V − G)²)."""
    require_same_shape(value=value, target=target)
    return weighted_mean(functional.mse_loss(value, target, reduction="none"), weight)


def td_loss(q: Tensor, target: Tensor, weight: Tensor | None = None, huber: bool = False) -> Tensor:
    """mean(w·(Q − y)²), or with Huber's loss. Here `weight` holds importance weights."""
    require_same_shape(q=q, target=target, weight=q if weight is None else weight)
    loss = functional.smooth_l1_loss if huber else functional.mse_loss
    if weight is None:
        return loss(q, target)
    return (loss(q, target, reduction="none") * weight).mean()


def soft_actor_loss(q: Tensor, log_prob: Tensor, temperature: Tensor | float) -> Tensor:
    """mean(α·log π − Q) (Haarnoja et al., ICML 2018)."""
    require_same_shape(q=q, log_prob=log_prob)
    return (temperature * log_prob - q).mean()


def temperature_loss(log_temperature: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """−log α·mean(log π + H): α rises while the entropy is below H."""
    return -log_temperature * (log_prob.detach().mean() + target_entropy)
