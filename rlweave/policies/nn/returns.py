"""Returns, advantages and bootstrapped targets, as pure functions. Time is the first axis."""

import torch
from torch import Tensor

from rlweave.framework.devices import widened


def require_same_shape(**tensors: Tensor) -> None:
    """Refuse what would broadcast: [B, 1] against [B] is a silent [B, B]."""
    first, *others = tensors.values()
    for other in others:
        if other.shape != first.shape:
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
            raise ValueError(f"these must have one shape: {shapes}")


def _accumulate(terms: Tensor, factors: Tensor) -> Tensor:
    """y[t] = terms[t] + factors[t]·y[t + 1], with 0 after the end."""
    total, carry, reach = widened(terms.detach()), widened(factors), 1
    while reach < len(total):  # each pass doubles the steps that every y has summed
        total[:-reach] += carry[:-reach] * total[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
        reach *= 2
    return total.to(terms.dtype)


def discounted_returns(reward: Tensor, *, gamma: float, bootstrap: float = 0.0) -> Tensor:
    """G[t] = r[t] + γ·G[t + 1] for one episode, where G after its end is `bootstrap`.

    γ is `gamma`.
    """
    terms = widened(reward)
    terms[-1:] += gamma * bootstrap
    return _accumulate(terms, torch.full_like(terms, gamma)).float()


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float,
    gae_lambda: float,
    valid: Tensor | None = None,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., ICLR 2016).

    δ[t] = r[t] + γ·V(s[t + 1]) − V(s[t]) and A[t] = δ[t] + γ·λ·A[t + 1].

    A time limit is no end of the task, so a truncated step still bootstraps (Pardo et al., ICML
    2018). But what follows it is another episode, so the sum stops there. Rows that are not
    `valid` get 0 and pass nothing on.

    γ is `gamma`, and λ is `gae_lambda`.
    """
    terminated, truncated = terminated.bool(), truncated.bool()
    valid = torch.ones_like(terminated) if valid is None else valid.bool()
    require_same_shape(
        reward=reward,
        value=value,
        next_value=next_value,
        terminated=terminated,
        truncated=truncated,
        valid=valid,
    )
    delta = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    goes_on = valid & ~(terminated | truncated)
    return _accumulate(torch.where(valid, delta, 0.0), gamma * gae_lambda * goes_on)


def n_step_target(
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    *,
    gamma: float,
    steps: Tensor | None = None,
) -> Tensor:
    """Σ γ^i·r[i] + γ^k·V(s[k]), over the k steps really taken. Only termination drops V.

    `reward` is [batch] for one step, or [batch, n], padded with zeros, with k in `steps`.

    γ is `gamma`.
    """
    if steps is not None:
        powers = gamma ** torch.arange(reward.shape[-1], device=reward.device)
        reward = (reward * powers).sum(-1)
    require_same_shape(reward=reward, next_value=next_value, terminated=terminated)
    if steps is None:
        return torch.where(terminated.bool(), reward, reward.add(next_value, alpha=gamma))
    return torch.where(terminated.bool(), reward, reward + gamma**steps * next_value)
