import numpy as np
import pytest

from rlweave import OnlineRLContext, Task
from rlweave.framework import ConfigError
from rlweave.middleware import collector, reward_clipper, reward_normalizer
from rlweave.testing import FakePolicy, run_middleware
from tests.middleware.helpers import batch, by_env, scripted


def test_reward_clipper():
    data = {"trajectories": batch(reward=[[-5.0, 1.0]]), "episodes": [batch(reward=[9.0, -1.0])]}
    ctx = run_middleware(reward_clipper(clip=2), **data)
    assert ctx.trajectories.reward.tolist() == [[-2, 1]]
    assert ctx.episodes[0].reward.tolist() == [2, -1]


def test_reward_normalizer_carries_returns_across_collections_and_a_resume():
    def build():
        collect = collector(FakePolicy(), scripted([4, 4, 4]), steps=2)
        return Task(OnlineRLContext()).use(collect, reward_normalizer(0.5))

    first, second = build(), build()
    # The discounted returns run 4, 6, 7, and then 4 again.
    assert by_env(first.run(max_iterations=1).trajectories.reward) == [[4, 4]]
    second.load_state_dict(first.state_dict())
    ctx = second.run(max_iterations=2)
    assert by_env(ctx.trajectories.reward) == [pytest.approx([4 / np.std([4, 6, 7, 4])] * 2)]
    assert ctx.metrics.summary()["episode/return"].mean == 12


def test_reward_normalizer_clips_and_ignores_phantom_steps():
    data = batch(reward=[[2.0, 6.0, 99.0]], episode_step=[[0, 0, 0]], valid=[[True, True, False]])
    ctx = run_middleware(reward_normalizer(0.9, clip=2.5), trajectories=data)
    assert ctx.trajectories.reward[0, :2].tolist() == [1, 2.5]


def test_reward_normalizer_names_the_fields_that_a_hand_made_batch_lacks():
    with pytest.raises(ConfigError, match="needs episode_step, valid"):
        run_middleware(reward_normalizer(0.9), trajectories=batch(reward=[[1.0]]))
