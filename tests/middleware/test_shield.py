import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation

from rlweave import OnlineRLContext
from rlweave.data.danger import DangerBuffer
from rlweave.envs import make_env
from rlweave.framework import ConfigError
from rlweave.framework.batch import as_batch
from rlweave.middleware import collector
from rlweave.middleware.methods.shield import (
    action_guard,
    danger_evaluator,
    override_counter,
    roc_auc,
)
from rlweave.testing import FakePolicy, ScriptedEnv, check_middleware
from tests.data.test_danger import episode
from tests.policies.test_shield import ACTIONS, EXPECTED, OBS, ROWS, linear, wire


def test_the_guard_replaces_dangerous_actions_and_keeps_the_rest_of_the_output():
    given = {"obs": torch.from_numpy(ROWS), "action": torch.ones(4, 1)}
    output = as_batch({"call": torch.arange(4)})
    ctx = check_middleware(action_guard(wire(linear())), inference_output=output, **given)
    assert ctx.action[:, 0].tolist() == pytest.approx(EXPECTED)
    assert ctx.inference_output.overridden.tolist() == [False, False, True, True]
    assert ctx.inference_output.call.tolist() == [0, 1, 2, 3]
    assert check_middleware(action_guard(linear())).action is None


@pytest.mark.parametrize("amount", [{"steps": 6}, {"episodes": 2}])
def test_the_action_that_ran_is_stored_and_overrides_are_counted(amount):
    def scripted():  # it observes -1, 0 and 1, and the last two are dangerous
        return TransformObservation(
            ScriptedEnv(action_space=ACTIONS), lambda obs: np.append(obs - 1, 0), OBS
        )

    ctx, guard = OnlineRLContext(), action_guard(wire(linear()))
    collector(FakePolicy([1.0]), make_env(scripted), before_step=guard, **amount)(ctx)
    stored = torch.cat([x.action for x in ctx.episodes or [ctx.trajectories]])
    assert stored.flatten().tolist() == pytest.approx([1, 3, 3] * 2)
    counter = override_counter()
    check_middleware(counter, ctx)
    counter(ctx)
    assert ctx.metrics.summary()["shield/override_rate"].mean == pytest.approx(2 / 3)
    assert ctx.metrics.summary()["shield/overrides"].mean == 8


def test_counting_without_a_shield_is_refused():
    collector(FakePolicy(), make_env(ScriptedEnv), steps=1)(ctx := OnlineRLContext())
    with pytest.raises(ConfigError, match="no shield has acted"):
        override_counter()(ctx)


def test_the_auc_is_the_share_of_pairs_in_order():
    positives, negatives = (np.random.default_rng(n).integers(6, size=n) for n in (17, 40))
    pairs = [1 if p > n else 0.5 if p == n else 0 for p in positives for n in negatives]
    assert roc_auc(positives, negatives) == pytest.approx(np.mean(pairs))


def test_the_auc_comes_from_held_out_episodes_alone():
    def failed(number, risks):
        steps = episode(number, len(risks), "failure")
        return {**steps, "obs": np.float32([[x, 0] for x in risks]), "action": 0 * steps["action"]}

    buffer = DangerBuffer(9_999, horizon=1, holdout_period=2)
    evaluate = danger_evaluator(wire(linear()), buffer)
    buffer.push([failed(0, [3, 3, -3])])  # the critic has all of these wrong
    assert not check_middleware(evaluate).metrics
    buffer.push([failed(1, [-1] * 1_500 + [1] * 500 + [0])])
    assert check_middleware(evaluate).metrics.summary()["shield/held_out_auc"].mean == 0.75
    with pytest.raises(ConfigError, match="holds no episodes out"):
        danger_evaluator(linear(), DangerBuffer(9, holdout_period=None))
