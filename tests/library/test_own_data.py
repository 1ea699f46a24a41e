"""Logged transitions, as arrays and as files."""

import functools
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from rlweave import open_run, train
from rlweave.data import (
    Demonstrations,
    dataset_from_arrays,
    load_dataset,
    load_demonstrations,
    save_demonstrations,
)
from rlweave.framework import CheckpointError, ConfigError
from rlweave.framework.batch import as_arrays
from tests.runs import assert_same_run, differences

D4RL = {"obs": "observations", "action": "actions", "reward": "rewards"}
D4RL |= {"next_obs": "next_observations", "terminated": "terminals", "truncated": "timeouts"}


class Steer(gym.Env):
    """Each step pays for an action that is near minus the place. Perfect play earns 0."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-1, 1, 1).astype("f"), 0
        return self.place, {}

    def step(self, action):
        reward, self.steps = -abs(action + self.place).item(), self.steps + 1
        self.place = self.np_random.uniform(-1, 1, 1).astype("f")
        return self.place, reward, bool(self.place > 0.9), self.steps == 5, {}


@functools.cache
def episodes():
    env, rng, found = Steer(), np.random.default_rng(0), []
    for seed in range(300):
        obs, rows, ends = env.reset(seed=seed)[0], [], ()
        while not any(ends):
            action = rng.uniform(-1, 1, 1).astype("f")
            next_obs, reward, *ends, _ = env.step(action)
            rows.append((obs, action, np.float32(reward), next_obs, *ends))
            obs = next_obs
        found.append(dict(zip(D4RL, map(np.array, zip(*rows, strict=True)), strict=True)))
    return found


def log(order=slice(None)):
    return {name: np.concatenate([x[name] for x in episodes()])[order] for name in D4RL}


def shuffled():
    return log(np.random.default_rng(1).permutation(len(log()["reward"])))


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def test_iql_scores_alike_on_one_log_in_each_form(cli):
    save_demonstrations(
        Demonstrations(Steer.observation_space, Steer.action_space, episodes()), "m"
    )
    np.savez("log.npz", **log())
    write_hdf5("log.hdf5", {D4RL[name]: x for name, x in log().items()})
    settings = {"env": Steer, "max_train_iters": 300, "batch_size": 128, "eval_train_iters": None}
    settings["policy"] = {"hidden_sizes": (32,), "learning_rate": 0.01, "gamma": 0.5}
    forms = "m", "log.npz", Path("log.hdf5"), dataset_from_arrays(**shuffled())
    runs = [train("iql", dataset=form, **settings) for form in forms]
    scores = [run.evaluate(episodes=50)["mean_return"] for run in runs]
    assert scores[0] == scores[1] == scores[2] == pytest.approx(scores[3], abs=0.2)
    assert min(scores) > -0.7  # and the log's own play earns -3


def test_arrays_are_kept_with_their_run_which_resumes_anywhere(cli):
    settings = {"dataset": dataset_from_arrays(**shuffled()), "decay_to": 1, "batch_size": 8}
    settings |= {"policy": {"hidden_sizes": (4,)}}
    train("iql", **settings, max_train_iters=10).path.rename("moved")
    cli("resume", "moved", "--max-train-iters", "20")
    assert_same_run(Path("moved"), train("iql", **settings, max_train_iters=20).path)
    assert open_run("moved").policy.act([0.5]).shape == (1,)


@pytest.mark.parametrize("rows", [log, shuffled])
def test_the_episodes_are_found_in_any_order(rows):
    data = dataset_from_arrays(**rows(), n_step=5)
    returns = [x["reward"].sum(dtype=float) for x in episodes()]
    np.testing.assert_allclose(np.sort(data.returns), np.sort(returns))
    starts = as_arrays(data[data.lengths.cumsum() - data.lengths])
    np.testing.assert_allclose(starts["reward"].sum(1), data.returns, rtol=1e-5)
    assert len(load_demonstrations(data).best(0.1)) == len(data.best(0.1).lengths) == 30


@pytest.mark.parametrize("values", [2, 5, 200, 10**6])
def test_each_row_stays_as_it_was_given_whatever_repeats_or_loops(values):
    rng = np.random.default_rng(values)
    obs, next_obs = rng.integers(values, size=(2, 200))
    obs[:3], next_obs[:3] = [-1, -2, -3], [-2, -1, -3]
    rows = {"obs": obs, "next_obs": next_obs, "reward": np.arange(200), "action": obs % 2}
    data = dataset_from_arrays(**rows, terminated=(ended := rng.random(200) < 0.1))
    order = (kept := data.transitions())["reward"].argsort()
    for name, given in (*rows.items(), ("terminated", ended)):
        assert kept[name][order].ravel().tolist() == given.tolist()
    with pytest.raises(ConfigError, match="best_share needs whole episodes"):
        data.best(0.5)


def table(**changes):
    rows = {"obs": [[0.0, 1], [2, 3]], "action": [0, 2], "reward": [1, 0], "terminated": [0, 1]}
    return rows | {"next_obs": [[2.0, 3], [4, 5]]} | changes


@pytest.mark.parametrize(
    ("action", "space"),
    [
        ([0, 2], Discrete(3)),
        ([[-1], [1]], Discrete(3, start=-1)),
        ([True, False], Discrete(2)),
        ([[0, 1], [2, 0]], MultiDiscrete([3, 2])),
        ([0.5, -2], Box(-2, 0.5, (1,))),
        ({"a": [0, 1], "b": [0.5, 1]}, Dict(a=Discrete(2), b=Box(0.5, 1, (1,)))),
    ],
)
def test_spaces_come_from_the_data_unless_an_environment_has_them(action, space):
    data = dataset_from_arrays(**table(action=action))
    assert (data.observation_space, data.action_space) == (Box(-np.inf, np.inf, (2,)), space)
    own = Box(0, 9, (2,)), Discrete(7)
    assert load_dataset(dataset_from_arrays(**table()), spaces=own).action_space == own[1]


def test_a_pandas_table_reads_as_arrays_do():
    frame = pd.DataFrame(
        {"x": [0, 2], "y": [1.0, 3], "u": [2, 4], "v": [3, 5], "a": [0, 2]}, [7, 3]
    )
    given = table(obs=frame[["x", "y"]], next_obs=frame[["u", "v"]], action=frame["a"])
    found = (dataset_from_arrays(**x).transitions() for x in (given, table()))
    assert differences(*found) == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"action": [0.0, 2.0]}, "could be choices or amounts"),
        ({"action": ["left", "right"]}, "action must hold numbers"),
        ({"obs": [[0, 1], [2]]}, "obs must hold numbers"),
        ({"reward": [1, None]}, "reward is missing or infinite in row 1"),
        ({"next_obs": [[0.0, 1]]}, "next_obs has 1 rows and reward has 2"),
        ({"next_obs": [0.0, 1]}, "next_obs is"),
        ({"next_obs": None}, "next_obs is missing"),
        ({"terminated": [0, 2]}, "terminated must hold true or false"),
        ({"action_space": Discrete(2)}, "action holds 2, which is not in"),
        ({"action_mask": [[1, 1, 1]] * 2}, "both action_mask and next_action_mask"),
    ],
)
def test_a_bad_field_is_named(changes, words):
    with pytest.raises(ConfigError, match=words):
        dataset_from_arrays(**table(**changes))


@pytest.mark.parametrize("write", [lambda path, arrays: np.savez(path, **arrays), write_hdf5])
def test_a_file_that_lacks_a_field_or_is_ambiguous_says_which(cli, write):
    path = "log.h5" if write is write_hdf5 else "log.npz"
    for changes, words in (
        ({"reward": None}, "it has no reward or rewards, but action, next_obs"),
        ({"next_obs": None}, "it has no next_obs or next_observations"),
        ({"terminated": None, "dones": [0, 1]}, "its dones could mean"),
        ({"rewards": [0, 0]}, "both reward and rewards"),
    ):
        write(path, {name: x for name, x in table(**changes).items() if x is not None})
        assert words in cli("train", "bc", "--dataset", path, code=2).err
    nested = {f"{name}/p": x for name, x in table().items() if "obs" in name}
    write(path, nested | {name: x for name, x in table().items() if "obs" not in name})
    assert list(load_dataset(path).observation_space) == ["p"]
    Path(path).write_bytes(Path(path).read_bytes()[:200])
    with pytest.raises(CheckpointError, match="cut off or damaged"):
        load_dataset(path)


def test_d4rls_older_files_lose_only_the_steps_that_have_no_next_observation(tmp_path):
    arrays = {"observations": np.arange(8.0), "actions": np.arange(8), "rewards": np.ones(8)}
    arrays |= {"terminals": np.arange(8) == 1, "timeouts": np.arange(8) == 4}
    write_hdf5(tmp_path / "a.hdf5", arrays)
    rows = load_dataset(tmp_path / "a.hdf5").transitions()
    assert rows["obs"].ravel().tolist() == [0, 1, 2, 3, 5, 6]
    assert rows["next_obs"][~rows["terminated"]].ravel().tolist() == [1, 3, 4, 6, 7]
    assert rows["truncated"].nonzero()[0].tolist() == [3, 5]


def test_for_a_table_the_error_shows_code_that_loads_it(cli):
    columns = {"x": [0.5, 1], "y": 0, "next_x": [1, 2], "next_y": 0, "action": [0, 1]}
    pd.DataFrame(columns | {"reward": 1, "terminated": [False, True]}).to_csv("it's.csv")
    shown = cli("train", "iql", "--dataset", "it's.csv", code=2).err.partition("this:\n")[2]
    exec("if True:" + shown.rpartition("    rlweave.train")[0], names := {})
    assert names["dataset"].lengths.tolist() == [2]


def test_tables_with_the_same_columns_are_matched_by_name():
    import pandas as pd

    obs, later = pd.DataFrame({"a": [1.0], "b": [10.0]}), pd.DataFrame({"b": [11.0], "a": [2.0]})
    rows = dataset_from_arrays(obs=obs, next_obs=later, action=[1], reward=[0], terminated=[True])
    assert rows.transitions()["next_obs"].tolist() == [[2, 11]]
