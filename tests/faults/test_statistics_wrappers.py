"""Wrappers with running statistics: true scores, exact resume, and statistics that travel."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd

from rlweave import OnlineRLContext
from rlweave.cli import main
from rlweave.data import load_demonstrations
from rlweave.envs import make_env
from rlweave.framework.errors import ConfigError
from rlweave.middleware import collector, evaluator
from rlweave.policies import load_policy
from rlweave.testing import FakePolicy
from tests.envs.samples import Counter, Saving, play, vector_of
from tests.policies.test_export import session_of
from tests.runs import assert_same_run, logged, tiny_config, train

pytestmark = pytest.mark.filterwarnings(
    "error::rlweave.framework.errors.RlweaveWarning", "ignore:.*precision lowered"
)


class Centred(gym.Wrapper):
    """A user's own reward normaliser."""

    def __init__(self, env):
        super().__init__(env)
        self.seen = RunningMeanStd()

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.seen.update(np.array([reward]))
        return obs, reward - self.seen.mean, *rest


class CentredObservation(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = RunningMeanStd(shape=(1,))


CLIP = partial(gym.wrappers.TransformObservation, func=np.tanh, observation_space=None)
NORMALIZE = ["NormalizeReward"]
SCALED = {  # each episode of a Counter earns 1 + 2 + 3
    "separate": lambda: make_env(Counter, 2, wrappers=NORMALIZE),
    "workers": lambda: make_env(Counter, 2, wrappers=NORMALIZE, workers=1),
    "in the factory": lambda: make_env(lambda: gym.wrappers.NormalizeReward(Counter()), 2),
    "clipped too": lambda: make_env(Counter, 2, wrappers=[*NORMALIZE, "ClipReward(-1, 1)"]),
    "own": lambda: make_env(Counter, 2, wrappers=[Centred]),
    "next step": lambda: make_env(vector_of([Counter] * 2, "NextStep"), wrappers=NORMALIZE),
    "same step": lambda: make_env(vector_of([Counter] * 2, "SameStep"), wrappers=NORMALIZE),
}


@pytest.mark.parametrize("build", SCALED.values(), ids=SCALED)
def test_row_34_scores_are_the_tasks_own_while_learning_sees_the_wrappers(build):
    ctx = OnlineRLContext()
    with build() as env:
        collector(FakePolicy(), env, steps=12)(ctx)
        assert ctx.metrics.summary()["episode/return"].mean == 6
        assert ctx.trajectories.reward[:3, 0].tolist() != [1, 2, 3]
        env.forget()
        evaluator(FakePolicy(), env, episodes=3, stop_value=6)(ctx)
        assert ctx.eval_output.returns.tolist() == [6, 6, 6]
        assert ctx.is_stopping
        with env.scoring():
            assert [step["reward"][0] for step in play(env, 3)] == [1, 2, 3]


def test_row_34_a_fixed_reward_wrapper_is_part_of_the_task():
    ctx = OnlineRLContext()
    with make_env(Counter, wrappers=["ClipReward(0, 2)", *NORMALIZE]) as env:
        evaluator(FakePolicy(), env, episodes=1)(ctx)
    assert ctx.eval_value == 1 + 2 + 2


RESUMED = SCALED | {
    "native": lambda: make_env("CartPole-v1", 2, vector="native", wrappers=NORMALIZE),
    "own state": lambda: make_env(Saving, 2, wrappers=NORMALIZE, replay_limit=1),
    "both": lambda: make_env("Pendulum-v1", 2, wrappers=["NormalizeObservation", *NORMALIZE]),
}


@pytest.mark.parametrize("build", RESUMED.values(), ids=RESUMED)
def test_row_34_the_statistics_are_resumed(build):
    with build() as env, build() as other:
        play(env, 41)
        other.load_state_dict(env.state_dict())
        np.testing.assert_equal(play(other, 20), play(env, 20))


def test_row_34_the_statistics_are_saved_between_episodes_too():
    with SCALED["separate"]() as env, SCALED["separate"]() as other:
        play(env, 9)
        env.forget()
        other.load_state_dict(env.state_dict())
        np.testing.assert_equal(play(other, 4), play(env, 4))


@pytest.mark.parametrize(
    ("vector", "above"),
    [("separate", []), ("native", NORMALIZE), ("separate", ["FrameStackObservation(2)"])],
)
def test_row_34_normalize_observation_is_the_policys_normalizer(tmp_path, capsys, vector, above):
    plain = tiny_config("ppo", vector=vector, wrappers=above, max_env_steps=260, eval_episodes=2)
    wrapped = plain.merged(
        {"wrappers": ["NormalizeObservation", *above], "policy": {"normalize_observations": False}}
    )
    runs = train(plain, tmp_path / "plain"), train(wrapped, tmp_path / "wrapped")
    assert logged(runs[0]) == logged(runs[1])
    scores, actions = [], []
    for run in runs:
        capsys.readouterr()
        assert main(["eval", str(run), "--json", "--episodes", "3"]) == 0
        scores.append(json.loads(capsys.readouterr().out))
        policy = load_policy(run)
        assert policy.options.normalize_observations
        raw = np.random.default_rng(0).normal(0, 0.1, (50, *policy.observation_space.shape))
        actions.append([policy.act(obs) for obs in raw])
    assert scores[0] == scores[1]
    assert actions[0] == actions[1]


@pytest.mark.slow
def test_row_34_exports_take_raw_observations_and_demonstrations_hold_true_rewards(tmp_path):
    wrappers, policy = ["NormalizeObservation", *NORMALIZE], {"normalize_observations": False}
    config = tiny_config("ppo", wrappers=wrappers, policy=policy, max_env_steps=210, snapshots=True)
    run = train(config, tmp_path / "run")
    assert main(["demos", str(run), "--episodes", "1"]) == main(["export", str(run)]) == 0
    shown = load_demonstrations(run / "demos")
    assert shown.returns.tolist() == shown.lengths.tolist()
    raw, policy = shown.episodes[0]["obs"], load_policy(run)
    assert abs(raw[0]).max() <= 0.05
    assert policy.prepare.normalizers()
    (exported,) = session_of(str(run / "policy.onnx")).run(None, {"obs": raw})
    assert exported.tolist() == [policy.act(obs) for obs in raw]


def test_row_34_a_run_with_both_wrappers_resumes_exactly_and_logs_true_returns(tmp_path):
    config = tiny_config("ppo", wrappers=["NormalizeObservation", *NORMALIZE], max_env_steps=520)
    whole = train(config, tmp_path / "whole")
    parts = train(config.merged({"max_env_steps": 208}), tmp_path / "parts")
    assert main(["resume", str(parts), "--max-env-steps", "520"]) == 0
    assert_same_run(whole, parts)
    rows = [row for row in logged(whole) if "eval/length" in row]
    assert rows
    assert all(row["eval/return_mean"] == row["eval/length"] for row in rows)


@pytest.mark.parametrize(
    ("env", "wrappers", "message"),
    [
        (Counter, ["NormalizeObservation", CLIP], "under TransformObservation"),
        (Counter, ["NormalizeObservation", Centred], "under Centred"),
        (Counter, [CentredObservation], "statistics of CentredObservation"),
        ("rlweave/Catch-v0", ["NormalizeObservation"], "scales images"),
        (
            vector_of([partial(gym.wrappers.NormalizeReward, Counter())], "NextStep"),
            [],
            "inside a SyncVectorEnv",
        ),
    ],
)
def test_row_34_statistics_that_cannot_travel_are_refused(env, wrappers, message):
    with pytest.raises(ConfigError, match=message):
        make_env(env, wrappers=wrappers)


def test_row_34_a_policy_that_cannot_normalize_is_refused():
    with (
        make_env(Counter, wrappers=["NormalizeObservation"]) as env,
        pytest.raises(ConfigError, match="NormalizeObservation"),
    ):
        collector(FakePolicy(), env, steps=1)


def test_row_34_frozen_statistics_stay_in_their_wrapper():
    def frozen(env):
        env = gym.wrappers.NormalizeObservation(env)
        env.obs_rms.mean[:], env.update_running_mean = 5, False
        return env

    with make_env(Counter, wrappers=[frozen]) as env:
        assert env.obs[0, 0] == pytest.approx(-5)
