"""Every stock policy and one of a user's own, each around the same kind of encoder."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from rlweave import OnlineRLContext
from rlweave.envs import make_env
from rlweave.framework import as_dict, map_leaves
from rlweave.middleware import collector, gae_estimator
from rlweave.policies import (
    BCPolicy,
    CrossQPolicy,
    DQNPolicy,
    IQLPolicy,
    LatentActionPolicy,
    PGPolicy,
    Policy,
    PolicyOptions,
    PPOPolicy,
    PQNPolicy,
    RainbowPolicy,
    SACPolicy,
    ShieldedPolicy,
    Target,
    TD3BCPolicy,
    TD3Policy,
    TQCPolicy,
    latent_space,
)
from tests.policies.cases import NEEDS_ACCEL

SMALL = {"hidden_sizes": (8,), "learning_rate": 0.01}


class Own(Policy):
    """Regresses on the stored actions. With `plain_torch` it holds an optimiser of torch's."""

    def __init__(self, observation_space, action_space, encoder, plain_torch=False, **options):
        super().__init__(observation_space, action_space, PolicyOptions(), **options)
        self.noise_size = 1
        with self.building():
            encoder, width = self.make_encoder(encoder)
            self.actor = nn.Sequential(encoder, nn.Linear(width, 1))
        self.target = Target(self.actor, self.device)
        self.target.rate.set(0.5)
        self.optimizer = None if plain_torch else self.make_optimizer(self.actor)
        if plain_torch:
            self.adam = torch.optim.AdamW(self.actor.parameters(), 0.01)
            self.schedulers = [torch.optim.lr_scheduler.MultiStepLR(self.adam, [1, 3], 0.5)]

    def draw_noise(self, rng, rows):
        return rng.standard_normal((rows, 1), np.float32)

    def choose(self, obs, noise, mask, state):
        return self.layout.to_action(real=self.actor(self.prepare(obs)).tanh() + noise), {}, None

    def update(self, batch):
        obs = self.prepare(batch["obs"])
        loss = (self.actor(obs) - batch["action"] - 0.1 * self.target(obs)).square().mean()
        if self.optimizer:
            self.optimizer.minimize(loss)
        else:
            self.adam.zero_grad()
            loss.backward()
            self.adam.step()
            self.schedulers[0].step()
        self.target.follow()
        return {"loss": loss.detach()}


def _latent(observations, actions, encoder, compile=False, **options):
    space = latent_space(actions)
    inner = TD3Policy(observations, space, encoder=encoder, compile=compile, **options)
    return LatentActionPolicy(inner, actions, compile=compile, **SMALL)


def _shielded(observations, actions, encoder, compile=False, **options):
    inner = SACPolicy(observations, actions, encoder=encoder, compile=compile, **options)
    return ShieldedPolicy(inner, compile=compile, **SMALL)


KINDS = {
    "bc": lambda *spaces, **options: BCPolicy(*spaces, normalize_observations=False, **options),
    "pg": lambda *spaces, **options: PGPolicy(*spaces, baseline=True, **options),
    "ppo": PPOPolicy,
    "dqn": DQNPolicy,
    "td3": lambda *spaces, **options: TD3Policy(*spaces, actor_period=1, **options),
    "sac": SACPolicy,
    "rainbow": partial(RainbowPolicy, atoms=4),
    "pqn": PQNPolicy,
    "tqc": partial(TQCPolicy, quantiles=5),
    "crossq": partial(CrossQPolicy, critic_hidden_sizes=(8,), actor_period=1),
    "iql": partial(IQLPolicy, normalize_observations=False),
    "td3-bc": partial(TD3BCPolicy, normalize_observations=False, actor_period=1),
    "latent": lambda *spaces, **options: _latent(*spaces, actor_period=1, **options),
    "shield": _shielded,
    "own": Own,
    "own-torch": lambda *spaces, **options: Own(*spaces, plain_torch=True, **options),
}


def compiled_kinds(*quick):
    """Compiling takes many seconds, so all but the `quick` ones are slow tests."""
    marks = {name: [NEEDS_ACCEL, *[pytest.mark.slow] * (name not in quick)] for name in KINDS}
    return [pytest.param(name, marks=marks[name]) for name in KINDS if name != "own-torch"]


def env_of(name):
    wrappers = ["DiscretizeAction(5)"] if name in ("dqn", "rainbow", "pqn") else []
    return make_env("Pendulum-v1", 2, wrappers=wrappers)


def encoder_with(*layers):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 6), *layers, nn.Tanh(), nn.Linear(6, 6))


def make(name, encoder, **options):
    with env_of(name) as env:
        spaces = env.observation_space, env.action_space
    return KINDS[name](*spaces, encoder=encoder, **SMALL | options)


def batch_for(name, policy):
    """32 flat transitions, which a copy of the policy has collected."""
    ctx, twin = OnlineRLContext(), copy.deepcopy(policy)
    with env_of(name) as env:
        collector(twin, env, steps=16)(ctx)
    if "returns" in policy.reads or "advantage" in policy.reads:
        gae_estimator(twin)(ctx)
    batch = map_leaves(lambda x: x.flatten(0, 1).clone(), as_dict(ctx.trajectories))
    return batch | {"danger": torch.linspace(0, 1, 32)}


def learn(policy, batch, **scheduled):
    """One update of the policy, and of the one inside a wrapper. Gives the latter's output."""
    if not hasattr(policy, "inner"):
        return policy.learn(batch, **scheduled)
    policy.learn(batch, **scheduled)
    action = batch.get("inference_output", {}).get("latent", batch["action"])
    return policy.inner.learn(batch | {"action": action}, **scheduled)


def actions(policy, obs):
    return policy.collect(obs, deterministic=True)[0]


@torch.no_grad()
def plain_actions(policy, obs):
    """By nothing but torch."""
    return policy.choose(obs, torch.zeros(len(obs), policy.noise_size), None, None)[0]
