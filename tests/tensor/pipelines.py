"""The four algorithms on any manager, from stock middleware."""

from functools import partial
from types import SimpleNamespace

from rlweave import OnlineRLContext, Task, repeat
from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer
from rlweave.middleware import (
    collector,
    data_fetcher,
    data_pusher,
    epochs,
    gae_estimator,
    reward_normalizer,
    trainer,
)
from rlweave.policies import DQNPolicy, PPOPolicy, SACPolicy, TD3Policy

KINDS = {
    "ppo": PPOPolicy,
    "recurrent": partial(PPOPolicy, lstm_size=4),
    "dqn": DQNPolicy,
    "sac": SACPolicy,
    "td3": TD3Policy,
}
OFF_POLICY = ("dqn", "sac", "td3")


def build(
    name,
    env,
    *between,
    steps=6,
    updates=2,
    batch_size=8,
    n_step=1,
    prioritized=False,
    scaled=False,
    random_steps=0,
    kind=None,
    **options,
):
    options = {"hidden_sizes": (16,), "device": env.device or "cpu", **options}
    policy = (kind or KINDS[name])(env.observation_space, env.action_space, **options)
    learned, buffer = [], None
    train = trainer(policy), lambda ctx: learned.append(ctx.train_data)
    if name in OFF_POLICY:
        buffer = (PrioritizedReplayBuffer if prioritized else ReplayBuffer)(1000, n_step=n_step)
        fetcher = data_fetcher(buffer, batch_size, min_size=1)
        learning = [data_pusher(buffer), repeat(fetcher, *train, times=updates)]
    else:
        length = 2 if policy.state_size else None
        passes = epochs(*train, times=updates, batch_size=batch_size, sequence_length=length)
        learning = [*[reward_normalizer(policy.gamma)] * scaled, gae_estimator(policy), passes]
    collect = collector(policy, env, steps=steps, random_steps=random_steps)
    task = Task(OnlineRLContext()).use(collect, *between, *learning)
    return SimpleNamespace(task=task, policy=policy, buffer=buffer, learned=learned, ctx=task.ctx)
