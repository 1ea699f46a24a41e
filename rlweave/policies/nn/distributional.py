"""Distributions of returns: quantiles, expectiles, or probabilities on fixed atoms."""

import torch
from torch import Tensor

from rlweave.policies.nn.returns import n_step_target, require_same_shape


def n_step_atoms(
    reward: Tensor,
    next_atoms: Tensor,
    terminated: Tensor,
    *,
    gamma: float,
    steps: Tensor | None = None,
) -> Tensor:
    """`n_step_target` for each of `next_atoms` [batch, atoms]."""
    nothing = torch.zeros_like(next_atoms[:, 0])
    rewards = n_step_target(reward, nothing, terminated, gamma=gamma, steps=steps)[:, None]
    discount = gamma if steps is None else gamma ** steps[:, None]
    return torch.where(terminated.bool()[:, None], rewards, rewards + discount * next_atoms)


def quantile_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """For each row, the mean over i and j of abs(τ[i] − 1(u < 0))·Huber(u), u = y[j] − θ[i].

    `quantiles` θ are [batch, N], at τ[i] = (i + ½) / N, and `targets` y are [batch, M] (Dabney et
    al., AAAI 2018).
    """
    if quantiles.dim() != 2 or targets.dim() != 2 or len(quantiles) != len(targets):
        shapes = f"{list(quantiles.shape)} and {list(targets.shape)}"
        raise ValueError(f"quantiles and targets must be [batch, N] and [batch, M], not {shapes}")
    count = quantiles.shape[1]
    levels = (torch.arange(count, device=quantiles.device) + 0.5) / count
    # The loss and its slope come from one pass over the pairs, which autograd need not keep.
    fixed = quantiles.detach()
    error = targets.detach()[:, None, :] - fixed[:, :, None]
    clipped = error.clamp(-1.0, 1.0)
    pull = 0.5 * clipped.abs() * (2 * levels[:, None] - 1) + 0.5 * clipped
    loss, slope = (pull * (error - 0.5 * clipped)).mean(2), -pull.mean(2)
    return (loss + slope * (quantiles - fixed)).mean(1)


def projected(atoms: Tensor, probs: Tensor, low: float, high: float) -> Tensor:
    """The mass `probs` at `atoms`, both [batch, N], on N evenly spaced atoms from low to high.

    Each mass is shared between its two neighbours (Bellemare et al., ICML 2017).
    """
    last = probs.shape[1] - 1
    place = ((atoms - low) * (last / (high - low))).clamp(0, last)
    below = place.floor().clamp(max=last - 1)
    upper, index = probs * (place - below), below.long()
    return (
        torch.zeros_like(probs)
        .scatter_add(1, index, probs - upper)
        .scatter_add(1, index + 1, upper)
    )


def without_highest(quantiles: Tensor, dropped: int) -> Tensor:
    """Each row in rising order, less its `dropped` highest (Kuznetsov et al., ICML 2020)."""
    return quantiles.sort(1).values[:, : quantiles.shape[1] - dropped]


def expectile_loss(
    value: Tensor, target: Tensor, expectile: float, *, weight: Tensor | None = None
) -> Tensor:
    """mean(w·abs(τ − 1(u < 0))·u²), u = y − V, which is least at the τ-expectile of the targets."""
    require_same_shape(value=value, target=target, weight=value if weight is None else weight)
    error = target - value
    errors = torch.where(error < 0, 1 - expectile, expectile) * error * error
    return (errors if weight is None else errors * weight).mean()
