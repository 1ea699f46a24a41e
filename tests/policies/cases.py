"""Small policies, and real batches for them."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from rlweave import OnlineRLContext, chain
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.middleware import collector, epochs, gae_estimator
from rlweave.policies import DQNPolicy, PGPolicy, PPOPolicy, SACPolicy, TD3Policy

HAS_ACCEL = find_spec("rlweave.policies.accel") is not None
NEEDS_ACCEL = pytest.mark.skipif(not HAS_ACCEL, reason="needs rlweave.policies.accel")
# For answers that are worked out by hand, in the units of the data.
RAW = {"normalize_observations": False, "normalize_values": False}
KINDS = {
    "pg": (partial(PGPolicy, baseline=True), "CartPole-v1"),
    "ppo": (PPOPolicy, "Pendulum-v1"),
    "dqn": (DQNPolicy, "CartPole-v1"),
    "td3": (TD3Policy, "Pendulum-v1"),
    "sac": (SACPolicy, "Pendulum-v1"),
}


def make_policy(name, env_id=None, **options):
    kind, usual_env = KINDS[name]
    with make_env(env_id or usual_env) as env:
        return kind(env.observation_space, env.action_space, **{"hidden_sizes": (16,), **options})


def make_batch(name, env_id=None, n_step=1, **options):
    """32 transitions, collected by a policy of its own."""
    policy, ctx = make_policy(name, env_id, **options), OnlineRLContext()
    with make_env(env_id or KINDS[name][1], 2) as env:
        collector(policy, env, steps=16)(ctx)
    if policy.reads:
        length = 4 if policy.state_size else None
        chain(gae_estimator(policy), epochs(batch_size=32, sequence_length=length))(ctx)
        return ctx.train_data
    buffer = ReplayBuffer(32, n_step=n_step)
    buffer.push(ctx.trajectories)
    return buffer[:]


def differing(a, b):
    """The keys at which two state dicts are not the same, bit for bit."""
    assert a.keys() == b.keys()
    return [key for key in a if not torch.equal(a[key], b[key])]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 5)
        for weight in self.parameters():
            weight.data = torch.linspace(-1, 1, weight.numel()).view_as(weight)

    def forward(self, x):
        return self.layer(x).sin()


def stay_near_zero(policy, batch):
    return policy.assess(batch)[0].mean.square().mean()
