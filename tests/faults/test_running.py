"""Rows 27 and 28: fair evaluation, and runs that repeat."""

from functools import partial

import numpy as np
import pytest

from rlweave.envs import make_env
from rlweave.middleware import evaluator
from rlweave.testing import run_middleware
from tests.faults.pipelines import ALL, assert_same, build, make_policy, on, toys, usual_actions
from tests.faults.toys import Toy, noise


@on(*ALL, "ppo_lstm")
def test_row_27_short_episodes_do_not_crowd_out_long_ones(algorithm):
    """Try: ten episodes from environments of 1 and 100 steps. Right: five each, so 50.5."""
    env, _ = toys(algorithm, {"length": 1}, {"length": 100})
    ctx = run_middleware(evaluator(make_policy(algorithm, env), env, episodes=10))
    assert sorted(ctx.eval_output.returns.tolist()) == [1] * 5 + [100] * 5
    assert ctx.eval_value == 50.5


@on(*ALL, "ppo_lstm")
@pytest.mark.filterwarnings("ignore:.*leave out random_steps")
def test_row_28_a_seed_fixes_the_run(algorithm):
    """Try: one seed again, then with workers, then with evaluations in between.

    Right: the same data and weights each time, but other data in each environment and seed.
    """
    toy = partial(Toy, usual_actions(algorithm), observe=noise)

    def train(seed=0, workers=0, evaluate=False):
        with make_env(toy, 2, seed=seed, workers=workers) as env:
            run = build(algorithm, env, seed=seed, random_steps=8, normalize_observations=True)
            if evaluate:
                run.task.use(
                    evaluator(run.policy, make_env(toy, 3), episodes=4, deterministic=False)
                )
            return run.go(3)

    first = train()
    for again in (train(), train(workers=2), train(evaluate=True)):
        assert_same(again.collected, first.collected)
        assert_same(again.learned, first.learned)
        assert_same(again.policy.state_dict(), first.policy.state_dict())
    obs = np.concatenate([first.collected["obs"], train(seed=1).collected["obs"]])
    assert len(np.unique(obs)) == len(obs)
