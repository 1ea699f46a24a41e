"""Rows 58 to 60: a dataset is learned as it happened, and scored on its own task."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, load_policy
from rlweave.data import DatasetBuffer, Demonstrations, load_dataset, save_demonstrations
from rlweave.data.datasets import dataset_metadata
from rlweave.envs import make_env
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.framework.batch import as_batch
from rlweave.middleware import reward_normalizer
from rlweave.policies import BCPolicy, DQNPolicy, IQLPolicy, PPOPolicy, SACPolicy, TD3BCPolicy
from rlweave.recipes import load_config
from rlweave.runs.comparison.analysis import compare
from tests.cli.conftest import TINY_PPO, cli  # noqa: F401
from tests.cli.test_compare import scored
from tests.cli.test_offline import TINY, record, store  # noqa: F401
from tests.data.test_dataset_buffer import change_metadata
from tests.datasets import LINE, PUSH, episode

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
THREE = gym.spaces.Discrete(3, start=1)


def chosen(*actions, **more):
    return episode(np.zeros((len(actions) + 1, 2)), actions=actions) | more


@pytest.mark.parametrize("field", ["next_obs", "next_action_mask"])
def test_row_58_a_next_value_is_never_replaced_by_the_following_rows(field, tmp_path):
    masks = dict.fromkeys(("action_mask", "next_action_mask"), np.ones((3, 3), bool))
    broken = chosen(1, 1, 1, **masks)
    broken[field] = broken[field].copy()
    broken[field][1, -1] = not broken[field][1, -1]
    shown = Demonstrations(LINE, THREE, [chosen(1, 1, 1, **masks), broken])
    assert np.array_equal(shown.episodes[1][field], broken[field])
    with pytest.raises(ConfigError, match=f"episode 1: the {field} of step 1 is not"):
        save_demonstrations(shown, tmp_path)
    with pytest.raises(ConfigError, match=f"episode 1: the {field} of step 1 is not"):
        DatasetBuffer(LINE, THREE, shown.episodes, rows=8)


def test_row_58_actions_are_learned_as_they_ran(store):
    name = record(gym.make("Pendulum-v1"))
    bounds = {"type": "Box", "dtype": "float32", "shape": [1], "low": [-1], "high": [1]}
    raw = load_dataset(name)[:].action
    change_metadata(store / name, action_space=json.dumps(bounds))
    with pytest.warns(RlweaveWarning, match=f"{(raw.abs() > 1).float().mean():.1%} of the"):
        assert torch.equal(load_dataset(name)[:].action, raw.clamp(-1, 1))
    with pytest.warns(RlweaveWarning, match="50.0% of the"):
        shown = Demonstrations(LINE, PUSH, [chosen([3.0], [0.5])])
    assert shown.episodes[0]["action"].tolist() == [[1], [0.5]]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (chosen(1, 0), r"action holds 0, which is not in Discrete\(3, start=1\)"),
        (chosen(1, 1.5), "action holds 1.5"),
        (chosen([1], [1]), r"action is \[2, 1\], and .* needs \[2\]"),
        (chosen(1, 3, action_mask=np.array([[1, 1, 0]] * 2)), "the action of step 1 is one that"),
    ],
)
def test_row_58_an_action_that_cannot_have_run_names_its_episode(odd, message):
    with pytest.raises(ConfigError, match=f"episode 1: {message}"):
        Demonstrations(LINE, THREE, [chosen(1, 2), odd])


def trained_on(cli, *flags):
    cli("train", "bc", *TINY, "--overwrite", "--dataset", *flags)
    return load_config("run/config.toml")


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_row_59_our_datasets_name_the_task_without_its_normalisers(cli, wrapper):
    wrappers = "--wrappers", "FrameStackObservation(2)", wrapper
    cli("train", *TINY_PPO, *wrappers, "--snapshots", "--run-dir", "t")
    cli("demos", "t", "--episodes", 2)
    spec = json.loads(dataset_metadata("t/demos")["env_spec"])
    assert [x["name"] for x in spec["additional_wrappers"]] == ["FrameStackObservation"]
    older = {"name": wrapper, "entry_point": f"gymnasium.wrappers.x:{wrapper}", "kwargs": {}}
    spec["additional_wrappers"].append(older)  # as 0.2.0 wrote it
    change_metadata(Path("t/demos"), env_spec=json.dumps(spec))
    (kept,) = trained_on(cli, "t/demos").wrappers
    assert kept.startswith("FrameStackObservation(stack_size=2")


def test_row_59_data_that_was_normalised_by_lost_statistics_is_not_scored(cli):
    name = record(gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")))
    with pytest.warns(RlweaveWarning, match="statistics of its wrapper .* has no evaluation"):
        assert trained_on(cli, name).env == ""


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ((), {"g": 2.0, "max_episode_steps": 5}),
        (("--env", "Pendulum-v1"), {"g": 2.0, "max_episode_steps": 5}),
        (("--env-kwargs", "g=3"), {"g": 3, "max_episode_steps": 5}),
    ],
)
def test_row_59_the_datas_keywords_and_real_limit_hold_unless_overridden(cli, flags, keywords):
    name = record(gym.make("Pendulum-v1", g=2.0, max_episode_steps=3))  # its episodes have 5 steps
    assert trained_on(cli, name, *flags).env_kwargs == keywords
    assert json.loads(cli("eval", "run", "--json", "--episodes", 1).out)["lengths"] == [5]


def test_row_59_another_limit_or_missing_masks_are_said(tmp_path):
    env = make_env("CartPole-v1", env_kwargs={"max_episode_steps": 2})
    steps = episode(np.zeros((4, 4)), actions=[0] * 3)
    spaces = env.observation_space, env.action_space
    with pytest.warns(RlweaveWarning, match="limit of 2 steps is below the 3"):
        DatasetBuffer(*spaces, [steps], rows=4).require_fit(env)
    masks = dict.fromkeys(("action_mask", "next_action_mask"), np.ones((3, 2), bool))
    with pytest.raises(ConfigError, match="has action masks"):
        DatasetBuffer(*spaces, [steps | masks], rows=4).require_fit(env)


@pytest.mark.parametrize(
    "kind", [BCPolicy, IQLPolicy, TD3BCPolicy, PPOPolicy, SACPolicy, DQNPolicy]
)
@pytest.mark.parametrize("rest", [0.0, 0.1, 1e4])
def test_row_60_a_resting_sensor_changes_no_action_when_it_moves(kind, rest):
    policy = kind(LINE, THREE if kind is DQNPolicy else PUSH, hidden_sizes=(8,))
    policy.fit_normalizer(np.float32([[x, rest] for x in range(100)]))
    moved = policy.prepare(torch.tensor([[49.5, rest + 0.01]]))
    assert moved.tolist() == [[0, 0]]


@pytest.mark.parametrize("reward", [0.1, 0.7, 123.4])
def test_row_60_returns_that_differ_by_rounding_give_no_scale(reward):
    rewards = np.float32(reward) * (1 + np.float32(1e-7) * (np.arange(64) % 2))
    steps = {"reward": rewards.reshape(8, 8), "valid": np.ones((8, 8), bool)}
    ctx = OnlineRLContext(trajectories=as_batch(steps | {"episode_step": np.zeros((8, 8), int)}))
    reward_normalizer(0.99, clip=1e9)(ctx)
    assert ctx.trajectories.reward.max().item() == pytest.approx(reward)


def test_row_60_scores_that_differ_by_rounding_are_a_tie():
    groups = scored(a={"A": [500.0], "B": [1]}, b={"A": [500.0 + 1e-9], "B": [1]})
    assert [x.iqm.value for x in compare(groups, {}).groups] == pytest.approx([1, 1])


@pytest.mark.parametrize("recipe", ["iql", "td3-bc"])
@pytest.mark.parametrize("reward", [0.0, 0.3])
def test_row_60_rewards_that_never_vary_leave_a_clone(cli, recipe, reward):
    states = np.random.default_rng(0).normal(size=(4, 51, 2))
    episodes = [episode(x, [reward] * 50, np.full((50, 1), 0.5, "f")) for x in states]
    save_demonstrations(Demonstrations(LINE, PUSH, episodes), "data")
    flags = "--max-train-iters 300 --batch-size 32 --policy.hidden-sizes 16 --run-dir r"
    cli("train", recipe, "--dataset", "data", *flags.split(), "--policy.learning-rate", 0.01)
    assert [load_policy("r").act(x)[0] for x in states[0, :5]] == pytest.approx([0.5] * 5, abs=0.1)


def test_large_actions_that_have_no_bounds_are_said(cli):
    steps = episode(np.zeros((3, 2)), actions=np.full((2, 2), 1000, "f"))
    save_demonstrations(Demonstrations(LINE, LINE, [steps]), "data")
    with pytest.warns(RlweaveWarning, match="action is unbounded and reaches 1e.03"):
        trained_on(cli, "data")
