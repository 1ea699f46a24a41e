"""Finding a design from a critic alone (Luck, Ben Amor and Calandra, CoRL 2019)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from rlweave.framework import (
    Count,
    Fraction,
    NonFiniteError,
    NonNegative,
    Options,
    Range,
    require_room,
)


@dataclass(frozen=True, kw_only=True)
class SwarmOptions(Options):
    particles: Count = 700
    """Candidates that move together."""
    rounds: Annotated[int, Range("between 0 and 100,000", 0, 100_000)] = 250
    """Moves that each makes."""
    inertia: Fraction = 0.9
    """The share of its velocity that a particle keeps."""
    personal: NonNegative = 0.5
    """The pull towards a particle's own best place."""
    social: NonNegative = 0.3
    """The pull towards the swarm's best place."""


def particle_swarm(
    score: Callable[[np.ndarray], np.ndarray],
    low: np.ndarray,
    high: np.ndarray,
    rng: np.random.Generator,
    options: SwarmOptions,
) -> tuple[np.ndarray, float]:
    """The best place found within the bounds, and its score (Kennedy and Eberhart, 1995).

    `score` takes the whole swarm, [particles, size], once a round. Each particle moves by
    v ← inertia·v + personal·r₁·(its best − x) + social·r₂·(the best − x), r uniform in [0, 1].
    """
    require_room(64 * options.particles * len(low), "the swarm", {"particles": options.particles})
    places = rng.uniform(low, high, (options.particles, len(low)))
    velocities, bests, scores = np.zeros_like(places), places.copy(), np.array(score(places))
    for _ in range(options.rounds):
        own, shared = rng.random((2, *places.shape))
        velocities *= options.inertia
        velocities += options.personal * own * (bests - places)
        velocities += options.social * shared * (bests[scores.argmax()] - places)
        wanted = places + velocities
        places = wanted.clip(low, high)
        velocities[places != wanted] = 0  # or it would press against the wall for many rounds
        new = score(places)
        is_better = new > scores
        bests[is_better], scores[is_better] = places[is_better], new[is_better]
    return bests[scores.argmax()], float(scores.max())


@torch.no_grad()
def design_values(policy: Any, obs: Tensor, designs: np.ndarray) -> np.ndarray:
    """For each design ξ, the mean over `obs` of Q₁([s, ξ], π([s, ξ])), in one call of the critic.

    Each observation ends with a design, which ξ replaces. π is the deterministic policy.
    """
    count, size = designs.shape
    width = obs.shape[1] + 2 * max(policy.options.hidden_sizes, default=0)
    settings = {"particles": count, "states (search_states)": len(obs)}
    require_room(4 * count * len(obs) * width, "valuing the designs", settings)
    rows = obs.float().repeat(count, 1, 1)
    rows[:, :, -size:] = torch.from_numpy(designs).unsqueeze(1)
    rows = policy.on_device(rows.flatten(0, 1))
    action, _, _ = policy.choose(rows, rows.new_zeros(len(rows), policy.noise_size), None, None)
    values = policy.q_values(rows, action)[0].reshape(count, -1).mean(1).cpu().numpy()
    if not np.isfinite(values).all():
        raise NonFiniteError(
            "the critic's value of a design is not finite; lower the learning rate"
        )
    return values
