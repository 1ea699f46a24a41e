import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave.data.demonstrations import Demonstrations
from rlweave.data.pairs import SnippetPairs
from rlweave.envs.spaces import Codec
from rlweave.framework import CheckpointError, ConfigError, as_batch
from rlweave.framework.tree import map_leaves
from rlweave.policies.algorithms.reward_ensemble import RewardEnsemble, load_reward, ranking_loss
from tests.datasets import LINE, PUSH, episode, labelled
from tests.runs import differences


def linear(weights, biases, **options):
    """Member k gives weights[k]·state + biases[k]."""
    reward = RewardEnsemble(LINE, PUSH, members=len(weights), hidden_sizes=(), **options)
    for member, weight, bias in zip(reward.members, weights, biases, strict=True):
        layer = {"weight": torch.tensor([weight]), "bias": torch.tensor([bias])}
        member[1][0].load_state_dict(layer)
    reward.fit_normalizer(torch.tensor([[-1.0, -1.0], [1.0, 1.0]]))  # so it changes nothing
    return reward


def test_the_loss_is_the_cross_entropy_of_preferring_the_better():
    rewards = torch.tensor([[[1.0, -2.0], [0.5, 0.5]], [[3.0, 0.0], [1.0, 2.0]]])
    expected = [-math.log(math.e / (math.e + 1 / math.e)), math.log(2)]
    assert ranking_loss(rewards).tolist() == pytest.approx(expected)
    assert (ranking_loss(rewards, 0.1) - ranking_loss(rewards)).tolist() == pytest.approx(
        [0.4, 0.6]
    )


def test_every_member_counts_after_scaling_and_clipping_and_actions_cost():
    reward = linear([[1.0, 0.0], [0.0, 8.0]], [1.0, 0.0], clip=3, action_cost=0.5)
    reward.deviation.copy_(torch.tensor([2.0, 4.0]))
    states, actions = np.float32([[3, 0.5], [3, -9]]), np.float32([[0], [-1]])
    # (4/2 + 4/4) / 2, and (4/2 − 3) / 2 − 0.5
    assert reward(None, actions, states).tolist() == [1.5, -1.0]


def test_an_update_leaves_out_padding_and_measures_each_deviation():
    reward = linear([[1.0, 0.0], [-2.0, 0.0]], [0.0, 0.0], learning_rate=0)
    obs = torch.tensor([[1.0, 9.0], [2.0, 6.0]])[..., None].expand(2, 1, 2, 2, 2)
    valid = torch.tensor([[True, False], [True, True]]).expand(2, 1, 2, 2)
    loss = reward.learn(as_batch({"obs": obs, "valid": valid})).loss
    assert loss.item() == pytest.approx((math.log1p(math.exp(-7)) + math.log1p(math.exp(14))) / 2)
    assert reward.deviation.tolist() == pytest.approx(np.std([1, 2, 6]) * np.array([1, 2]))
    assert reward.mean.tolist() == [0, 0]  # snippets of unequal length decide the zero
    reward.learn(as_batch({"obs": obs, "valid": torch.ones_like(valid)}))
    assert reward.mean.tolist() == pytest.approx([4.5 / 2, -9 / 2])


@pytest.mark.parametrize(("centered", "expected"), [(True, [-1, 1]), (False, [10, 10])])
def test_a_chance_offset_is_taken_out_before_the_clip(centered, expected):
    reward = linear([[1.0, 0.0]], [500.0], learning_rate=0, centered=centered)
    obs = torch.tensor([[1.0, 0.0], [3.0, 0.0]])
    reward.learn({"obs": obs.view(1, 1, 2, 1, 2), "valid": torch.ones(1, 1, 2, 1, dtype=bool)})
    assert reward.state_rewards(obs).tolist() == expected


def test_weights_decay_and_biases_do_not():
    reward = linear([[1.0, -1.0]], [1.0], learning_rate=0.25)
    reward.learn({"obs": torch.zeros(1, 1, 2, 3, 2), "valid": torch.ones(1, 1, 2, 3, dtype=bool)})
    weight, bias = reward.members.parameters()
    assert weight[0].tolist() == pytest.approx([0.75, -0.75])  # Adam's first step is its rate
    assert bias.item() == 1


def test_it_finds_what_the_ranking_follows_and_extrapolates():
    rng = np.random.default_rng(0)
    # Only the first number follows the rank. Both are far from 0.
    episodes = [episode(rng.normal((100 + k, 50), 1, (30, 2))) for k in range(6)]
    pairs = SnippetPairs(Demonstrations(LINE, PUSH, episodes, ranks=range(6)), 200, lengths=(3, 6))
    reward = RewardEnsemble(LINE, PUSH, members=1, hidden_sizes=(16,), learning_rate=0.02)
    reward.fit_normalizer(pairs.obs)
    for _ in range(80):
        reward.learn(pairs.sample(32))
    along = reward.state_rewards(np.float32([(x, 50) for x in (100, 102, 105, 109)]))
    across = reward.state_rewards(np.float32([(102, 49), (102, 51)]))
    assert (along.diff() > 0.5).all()
    assert across.diff().abs() < 0.3
    assert reward.state_rewards(pairs.obs).std() == pytest.approx(1, abs=0.2)


def test_any_spaces_train_and_load_alone(tmp_path):
    image = gym.spaces.Box(0, 255, (8, 8), np.uint8)
    seen = gym.spaces.Dict(cell=gym.spaces.Discrete(3), camera=image, arm=LINE)
    done = gym.spaces.Tuple([gym.spaces.Discrete(5), PUSH])
    obs = Codec(seen).sample(np.random.default_rng(0), 8, None)
    reward = RewardEnsemble(seen, done, members=2, hidden_sizes=(4,), seed=3)
    reward.fit_normalizer(obs)
    snippets = map_leaves(lambda x: x.reshape(2, 1, 2, 2, *x.shape[1:]), obs)
    reward.learn({"obs": snippets, "valid": np.ones((2, 1, 2, 2), bool)})
    reward.save(tmp_path / "reward.pt")
    action = {"0": np.full(8, 4), "1": np.ones((8, 1), np.float32)}
    given = reward(obs, action, obs)
    torch.testing.assert_close(given, reward.state_rewards(obs) - 0.1)  # a choice costs nothing
    for path in (tmp_path, tmp_path / "reward.pt"):
        assert load_reward(path)(obs, action, obs).equal(given)


def test_the_stored_reward_of_format_1_opens():
    reward = load_reward(Path(__file__).parent.parent / "stored" / "trex-format-1")
    states, actions = np.float32([[3, 0.5], [3, -9]]), np.float32([[0], [-1]])
    assert reward(None, actions, states).tolist() == [1.5, -1.0]


def test_bad_input(tmp_path):
    reward = linear([[1.0, 0.0]], [0.0])
    with pytest.raises(ConfigError, match=r"obs is \[2\] in the batch, .* rows of \[2\]"):
        reward.state_rewards(np.zeros(2))
    with pytest.raises(ConfigError, match="members=1"):
        reward.learn(SnippetPairs(labelled([3, 3]), 5, members=2).sample(2))
    with pytest.raises(CheckpointError, match="there is no reward in"):
        load_reward(tmp_path)


def trained(**options):
    pairs = SnippetPairs(labelled([9] * 3), 20, members=2, lengths=(2, 4))
    reward = RewardEnsemble(LINE, PUSH, members=2, hidden_sizes=(8, 8), **options)
    for _ in range(4):
        reward.learn(pairs.sample(4))
    return reward, reward.state_rewards(pairs.obs)


def test_the_seed_alone_sets_the_weights_and_bfloat16_is_only_for_updates(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    before = torch.get_rng_state()
    (first, rewards), (again, _), (other, _) = trained(), trained(), trained(seed=1)
    assert torch.get_rng_state().equal(before)
    assert not differences(first.state_dict(), again.state_dict())
    assert differences(first.state_dict(), other.state_dict())
    reduced, _ = trained(precision="bfloat16")
    assert differences(first.state_dict(), reduced.state_dict())
    reduced.load_state_dict(first.state_dict())
    assert reduced.state_rewards(labelled([9]).episodes[0]["next_obs"]).allclose(rewards[:9])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
def test_the_compiled_update_agrees():
    # The last bias has no gradient but rounding, which Adam would enlarge under a tiny ε.
    options = {"learning_rate": 0.01, "adam_epsilon": 1e-2}
    (compiled, given), (eager, expected) = (trained(compile=on, **options) for on in (True, False))
    torch.testing.assert_close(given, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(compiled.mean, eager.mean)


def test_a_loaded_reward_that_was_not_centred_stays_so(tmp_path):
    trained(centered=False)[0].save(tmp_path / "reward.pt")
    reward = load_reward(tmp_path)
    reward.learn(SnippetPairs(labelled([9] * 3), 20, members=2, lengths=(2, 4)).sample(4))
    assert reward.mean.tolist() == [0, 0]
