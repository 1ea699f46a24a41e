"""One middleware in a plain `for` loop. There is no Task: a middleware is only a function."""

import torch

from rlweave import OnlineRLContext
from rlweave.envs import make_env
from rlweave.middleware import collector


class Threshold:
    """Pushes the cart right when a weighted sum of the observation is positive."""

    def __init__(self):
        self.weights = torch.zeros(4)

    def collect(self, obs):
        return (obs @ self.weights > 0).long(), None  # the actions, and nothing else to store


policy, ctx = Threshold(), OnlineRLContext()
generator = torch.Generator().manual_seed(0)
best = 0.0

with make_env("CartPole-v1", seed=0) as env:
    collect = collector(policy, env, episodes=2)
    for trial in range(30):  # random search
        policy.weights = torch.randn(4, generator=generator)
        collect(ctx)
        score = sum(episode.reward.sum().item() for episode in ctx.episodes) / 2
        if score > best:
            best = score
            print(f"trial {trial}: mean return {score:.1f} after {ctx.env_step} steps")
