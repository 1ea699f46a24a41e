"""Losses, as pure functions of tensors that all have the batch's shape."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn import functional

from rlweave.framework.errors import ConfigError
from rlweave.policies.nn.returns import require_same_shape

ExtraLoss: TypeAlias = Callable[[Any, dict[str, Any]], Tensor]


def shares(weight: Tensor | None) -> Tensor | None:
    """Each row's share of a mean, as the on-policy losses take it. Padding has weight 0."""
    return None if weight is None else weight / weight.sum()


def weighted_mean(values: Tensor, share: Tensor | None) -> Tensor:
    if share is None:
        return values.mean()
    require_same_shape(values=values, share=share)
    return values.dot(share)


def standardized(
    values: Tensor,
    share: Tensor | None = None,
    pool: Callable[[Tensor], Tensor] | None = None,
    *,
    floor: Tensor | float = 0.0,
) -> Tensor:
    """Mean 0 and deviation 1 over real rows. A single row gives 0, not NaN.

    With a learner's `peers.mean` as `pool`, that is over the rows of all the processes.
    A deviation below `floor` is divided by that instead, and so stays below 1.
    """
    pool = (lambda mean: mean) if pool is None else pool  # torch 2.11 cannot compile `pool or`
    centred = values - pool(weighted_mean(values, share))
    variance = pool(weighted_mean(centred * centred, share))
    return centred * variance.clamp(min=floor**2 + 1e-16).rsqrt()


def policy_gradient_loss(
    log_prob: Tensor, advantage: Tensor, share: Tensor | None = None
) -> Tensor:
    """−mean(A·log π) (Williams, 1992)."""
    require_same_shape(log_prob=log_prob, advantage=advantage)
    return -weighted_mean(advantage * log_prob, share)


def ppo_loss(
    ratio: Tensor, advantage: Tensor, clip_range: Tensor | float, share: Tensor | None = None
) -> Tensor:
    """−mean(min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A)), with ρ = π / π_old (Schulman et al., 2017)."""
    require_same_shape(ratio=ratio, advantage=advantage)
    # Only the bound on the advantage's side can be the minimum: it is (1 ± ε)·A = A + ε·|A|.
    ceiling = advantage + clip_range * advantage.abs()
    return -weighted_mean((ratio * advantage).clamp(max=ceiling), share)


def value_loss(value: Tensor, target: Tensor, share: Tensor | None = None) -> Tensor:
    """mean((V − G)²)."""
    require_same_shape(value=value, target=target)
    return weighted_mean(functional.mse_loss(value, target, reduction="none"), share)


def td_loss(
    q: Tensor, target: Tensor, *, weight: Tensor | None = None, huber: bool = False
) -> Tensor:
    """mean(w·(Q − y)²), or with `huber` Huber's loss. Here `weight` holds importance weights."""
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


def with_extra(loss: Tensor, extra: ExtraLoss | None, policy: Any, batch: Any) -> Tensor:
    """`loss` plus the user's term, if there is one."""
    if extra is None:
        return loss
    term = extra(policy, batch)
    if not isinstance(term, Tensor) or term.dim():
        raise ConfigError("an extra loss must return a scalar tensor; take its mean")
    return loss + term
