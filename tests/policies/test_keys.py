"""`actor_keys` and `critic_keys`: each network sees its own part of a Dict observation."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import ConfigError, StateError
from rlweave.framework.batch import as_dict
from rlweave.middleware import (
    checkpointer,
    collector,
    data_fetcher,
    data_pusher,
    epochs,
    gae_estimator,
    trainer,
)
from rlweave.policies import (
    CrossQPolicy,
    PGPolicy,
    PPOPolicy,
    SACPolicy,
    TD3Policy,
    TQCPolicy,
    export_onnx,
)

KINDS = {
    "ppo": PPOPolicy,
    "recurrent": partial(PPOPolicy, lstm_size=4),
    "pg": partial(PGPolicy, baseline=True),
    "sac": SACPolicy,
    "td3": TD3Policy,
    "tqc": partial(TQCPolicy, quantiles=5),
    "crossq": partial(CrossQPolicy, critic_hidden_sizes=(16,), renorm_momentum=0.1),
}
KEYS = {"actor_keys": ("seen",), "critic_keys": ("secret",)}


class Secret(gym.Env):
    """One step, whose reward only the critic can foresee."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(
        seen=gym.spaces.Box(-1, 1, (2,)), secret=gym.spaces.Box(-1, 1, (1,))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        values = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        self.obs = {"seen": values[:2], "secret": values[2:]}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(self.obs["secret"][0]), True, False, {}


def build(name, **options):
    options = {"hidden_sizes": (16,), "learning_rate": 1e-2, **KEYS, **options}
    return KINDS[name](Secret.observation_space, Secret.action_space, **options)


def train(policy, *more, iterations=25):
    if policy.reads:
        length = 4 if policy.state_size else None
        updates = epochs(trainer(policy), times=4, batch_size=32, sequence_length=length)
        learning = gae_estimator(policy), updates
    else:
        buffer = ReplayBuffer(1000)
        learning = data_pusher(buffer), data_fetcher(buffer, 32), *[trainer(policy)] * 4
    task = Task(OnlineRLContext()).use(collector(policy, make_env(Secret, 8), steps=4))
    with task.use(*learning, *more):
        return as_dict(task.run(max_iterations=iterations).trajectories)


def value_of(policy, data):
    if policy.reads:
        return policy.values(data)[0]
    rows = {key: x.flatten(0, 1) for key, x in data["obs"].items()}
    return policy.q_values(rows, data["action"].flatten(0, 1))[0].view_as(data["reward"])


@pytest.mark.parametrize("name", KINDS)
def test_the_critic_learns_from_what_the_actor_never_sees(name, tmp_path):
    policy = build(name, normalize_observations=True)
    data = train(policy, checkpointer(tmp_path, env_steps=10**6))
    assert (value_of(policy, data) - data["reward"]).abs().mean() < 0.15  # 0.5 if it were blind
    seen, actions = np.float32([0.3, -0.2]), []
    for each in (policy, load_policy(tmp_path)):
        for secret in ({}, {"secret": np.float32([1])}, {"secret": np.float32([np.nan])}):
            each.reset()
            actions.append(each.act({"seen": seen, **secret}))
    assert np.isfinite(actions).all() and np.ptp(actions) == 0


def test_a_critic_does_not_see_the_actors_keys_unless_it_lists_them():
    for name in ("ppo", "sac"):
        for keys, is_blind in ((("secret",), True), (("seen", "secret"), False), ((), False)):
            policy = build(name, critic_keys=keys)
            data = train(policy, iterations=1)
            before = value_of(policy, data)
            data["obs"]["seen"] = data["obs"]["seen"] + 1
            assert torch.equal(before, value_of(policy, data)) == is_blind


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_an_export_takes_only_the_actors_keys(name, tmp_path):
    policy, seen = build(name), np.float32([[0.3, -0.2]])
    export_onnx(policy, tmp_path / "actor.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "actor.onnx")
    assert [each.name for each in session.get_inputs()] == ["obs.seen"]
    (action,) = session.run(None, {"obs.seen": seen})
    np.testing.assert_allclose(action[0], policy.act({"seen": seen[0]}), atol=1e-6)


class Noting(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.given = nn.Linear(width, 5), set()

    def forward(self, obs):
        self.given.update(obs)
        return self.layer(torch.cat([*obs.values()], 1))


@pytest.mark.parametrize("name", KINDS)
def test_a_users_encoders_get_only_their_own_keys_and_are_trained(name):
    actors, critics = Noting(2), Noting(1)
    before = [each.layer.weight.clone() for each in (actors, critics)]
    train(build(name, encoder=actors, critic_encoder=critics), iterations=2)
    assert (actors.given, critics.given) == ({"seen"}, {"secret"})
    assert not any(map(torch.equal, before, (actors.layer.weight, critics.layer.weight)))


def test_wrong_keys_are_refused_by_name():
    with pytest.raises(ConfigError, match=r"critic_keys.*no 'secrets'.*secret"):
        build("ppo", critic_keys=("secrets",))
    with pytest.raises(ConfigError, match="actor_keys chooses among the keys of a Dict"):
        SACPolicy(Secret.action_space, Secret.action_space, actor_keys=("seen",))
    with pytest.raises(StateError, match="actor_keys"):
        build("ppo", actor_keys=("secret",)).load_weights(build("ppo").weights())
