"""A compiled update on sequences equals the eager one."""

import pytest
from torch.testing import assert_close

from rlweave import OnlineRLContext, Task
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.middleware import collector, data_fetcher, data_pusher, trainer
from rlweave.policies import BCPolicy, DQNPolicy, SACPolicy, TD3Policy


@pytest.mark.slow
@pytest.mark.parametrize("kind", [BCPolicy, SACPolicy, TD3Policy, DQNPolicy])
def test_compiled_equals_eager(kind):
    def weights(compile):
        env, buffer = (
            make_env("CartPole-v1" if kind is DQNPolicy else "Pendulum-v1"),
            ReplayBuffer(99),
        )
        options = {"hidden_sizes": (8,), "lstm_size": 3, "last_action": True, "compile": compile}
        policy = kind(env.observation_space, env.action_space, **options)
        Task(OnlineRLContext()).use(
            collector(policy, env, steps=10, random_steps=99),
            data_pusher(buffer),
            data_fetcher(buffer, 4, sequence_length=2, burn_in=1),
            trainer(policy),
        ).run(max_train_iters=5)
        assert compile == bool(policy._updater.compiled)
        return dict(policy.named_parameters())

    assert_close(weights(True), weights(False), atol=1e-4, rtol=1e-3)
