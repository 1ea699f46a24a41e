import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from rlweave.framework import NonFiniteError
from rlweave.policies import SACPolicy, TD3Policy
from rlweave.policies.algorithms.design_search import SwarmOptions, design_values, particle_swarm

LOW, HIGH = np.array([0.0, -2.0, 10.0]), np.array([1.0, 2.0, 20.0])


def search(score, **options):
    return particle_swarm(score, LOW, HIGH, np.random.default_rng(0), SwarmOptions(**options))


def test_the_swarm_finds_the_highest_of_many_peaks():
    def ripples(places):  # Rastrigin's function, upside down, with its top of 0 moved
        x = (places - [0.3, 1.1, 12.0]) / (HIGH - LOW) * 6
        return -(x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum(1)

    place, value = search(ripples)
    assert place == pytest.approx([0.3, 1.1, 12.0], abs=1e-3)
    assert value == pytest.approx(0, abs=1e-3)


def test_the_swarm_is_scored_whole_and_never_leaves_its_bounds():
    seen = []

    def slope(places):
        seen.append(places.copy())
        return places @ [1, -1, 1]

    place, value = search(slope, particles=20, rounds=30)
    assert (place.tolist(), value) == ([1, -2, 20], 23)
    assert np.shape(seen) == (31, 20, 3)
    assert np.array_equal(np.clip(seen, LOW, HIGH), seen)


@pytest.mark.parametrize("kind", [SACPolicy, TD3Policy])
def test_a_designs_value_is_the_first_critics_with_the_stored_design_replaced(kind):
    policy = kind(Box(-9.0, 9.0, (5,)), Box(0.0, 4.0, (2,)), hidden_sizes=(8,))
    rng = np.random.default_rng(0)
    obs, designs = rng.normal(size=(4, 5)).astype(np.float32), rng.normal(size=(3, 2))

    def value(state, design):
        row = np.array([*state[:3], *design], np.float32)
        action = (policy.act(row) - 2) / 2
        return policy.critic.first(torch.tensor([*row, *action])).item()

    expected = [np.mean([value(state, design) for state in obs]) for design in designs]
    calls, given = [], torch.tensor(obs)
    policy.critic.first.register_forward_hook(lambda _, inputs, out: calls.append(len(out)))
    assert design_values(policy, given, designs) == pytest.approx(expected, abs=1e-6)
    assert calls == [12]
    assert np.array_equal(given, obs)

    policy.critic.first[0].bias.data.fill_(np.nan)
    with pytest.raises(NonFiniteError, match="value of a design"):
        design_values(policy, given, designs)
