import numpy as np
import pytest

from rlweave.framework import ConfigError
from rlweave.testing import (
    PROBES,
    BestAction,
    ConstantReward,
    Discount,
    Memory,
    ObservedAction,
    ObservedValue,
    TimeLimit,
)


def play(probe, action, seed):
    """The observations, the rewards, and whether the episode was truncated."""
    observations, rewards = [probe.reset(seed=seed)[0].tolist()], []
    while True:
        obs, reward, terminated, truncated, _ = probe.step(action)
        observations.append(obs.tolist())
        rewards.append(reward)
        if terminated or truncated:
            return observations, rewards, truncated


@pytest.mark.parametrize("actions", ["discrete", "box"])
@pytest.mark.parametrize("kind", PROBES)
def test_probes_keep_to_their_spaces_and_seeds(kind, actions):
    probe, action = kind(actions), np.ones(1, np.float32) if actions == "box" else 1
    assert probe.action_space.contains(action)
    for seed in range(8):
        episode = play(probe, action, seed)
        assert episode == play(kind(actions), action, seed)
        assert all(probe.observation_space.contains(np.float32(obs)) for obs in episode[0])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (ConstantReward, {1: 1}),
        (ObservedValue, {1: 1, -1: -1}),
        (Discount, {1: 0.5, -1: -0.5}),
        (TimeLimit, {1: 0.5, -1: -0.5}),
    ],
)
def test_the_stated_value_is_the_return_of_a_whole_episode(kind, values, sign):
    probe, seen = kind(sign=sign), set()
    for seed in range(60):
        observations, rewards, truncated = play(probe, seed % 3, seed)
        if not truncated:
            cue = observations[0][0]
            seen.add(cue)
            assert np.polyval(rewards[::-1], 0.5) == probe.value(cue, 0.5) == sign * values[cue]
    assert seen == set(values)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("actions", ["discrete", "box"])
@pytest.mark.parametrize("kind", [BestAction, ObservedAction, Memory])
def test_the_stated_action_beats_every_other(kind, actions, sign):
    probe = kind(actions, sign)
    choices = np.linspace(-1, 1, 9)[:, None] if actions == "box" else np.arange(3)
    for seed in range(6):
        returns = np.array([sum(play(probe, action, seed)[1]) for action in choices])
        cue = probe.reset(seed=seed)[0][0]
        assert choices[returns == returns.max()].ravel().tolist() == [probe.best_action(cue)]


def test_the_time_limit_cuts_three_episodes_in_four_before_their_reward():
    cut = [rewards for _, rewards, cut in (play(TimeLimit(), 0, s) for s in range(400)) if cut]
    assert len(cut) == pytest.approx(300, abs=30)
    assert all(rewards == [0] for rewards in cut)


def test_the_memory_probe_hides_its_cue_when_the_action_counts():
    episodes = [play(Memory(), 0, seed)[0] for seed in range(10)]
    assert {tuple(observations[0]) for observations in episodes} == {(1, 0), (-1, 0)}
    assert {tuple(observations[1]) for observations in episodes} == {(0, 0)}


@pytest.mark.parametrize("bad", [{"actions": "continuous"}, {"sign": 0}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        BestAction(**bad)
