import json
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlweave import OnlineRLContext, Task
from rlweave.data import (
    Demonstrations,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    WeightedMix,
    load_demonstrations,
    save_demonstrations,
)
from rlweave.envs import make_env
from rlweave.envs.spaces import Codec
from rlweave.framework import ConfigError
from rlweave.framework.batch import as_arrays
from rlweave.framework.migrations.data import from_1
from rlweave.framework.tree import map_leaves
from rlweave.middleware import collector, data_fetcher, data_pusher, trainer
from rlweave.policies import SACPolicy
from tests.datasets import LINE, PUSH, episode, labelled, random_dataset
from tests.runs import differences

SPACES = [
    Discrete(5, start=-2, dtype=np.int8),
    Box(0, 1, (3,), bool),
    Box(0, 60_000, (2,), np.uint16),
    Box(-np.inf, np.inf, (), np.float64),
    Box(-1, 1, (2,), np.float16),
    Box(0, 255, (4, 32, 32), np.uint8),
    MultiBinary([2, 3]),
    MultiBinary(2),
    MultiDiscrete([[2, 3], [4, 5]], dtype=np.int32, start=[[1, 0], [0, -1]]),
    Dict([("z", Discrete(2)), ("é", Dict([("y", Box(0, 1, (1,))), ("_index_0", Discrete(3))]))]),
    Tuple([Discrete(k + 2) for k in range(12)]),
]


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_row_44_every_space_is_read_back_into_every_buffer(space, tmp_path):
    rng, acting = np.random.default_rng(0), Codec(space, is_action=True)
    seen, codec = Codec(space).sample(rng, 5, None), Codec(space)
    seen = codec.to_tree(codec.read(codec.to_batched_value(codec.from_tree(seen)), (5,)))
    action = acting.from_tree(acting.sample(rng, 4, None))
    steps = episode(np.zeros((5, 2)), [1, 2, 3, 4]) | {
        "obs": map_leaves(lambda x: x[:-1], seen),
        "action": acting.to_tree([acting.legal(k, x) for k, x in enumerate(action)]),
        "next_obs": map_leaves(lambda x: x[1:], seen),
    }
    save_demonstrations(Demonstrations(space, space, [steps]), tmp_path)
    loaded = load_demonstrations(tmp_path)
    assert loaded.observation_space == loaded.action_space == space
    assert repr(loaded.action_space) == repr(space)  # which shows a Dict's order
    assert minari.MinariDataset(tmp_path / "data").total_steps == 4
    for buffer in (
        ReplayBuffer(9),
        ReplayBuffer(9, n_step=4),
        PrioritizedReplayBuffer(9, n_step=2),
    ):
        buffer.push(loaded.episodes)
        held = as_arrays(buffer[:])
        np.testing.assert_equal([held["obs"], held["action"]], [steps["obs"], steps["action"]])
        reached = map_leaves(lambda x, n=buffer.n_step: x[n], seen)
        np.testing.assert_equal(map_leaves(lambda x: x[0], held["next_obs"]), reached)


@pytest.mark.parametrize("one_by_one", [False, True])
def test_row_44_returns_stay_inside_their_own_episodes(one_by_one):
    buffer, shown = ReplayBuffer(20, n_step=3), labelled([2, 4])
    for data in 2 * (shown.episodes if one_by_one else [shown.episodes]):
        buffer.push(data)
    assert buffer[:].steps.tolist() == [2, 1, 3, 3, 2, 1] * 2
    assert buffer[:].next_obs[:, 1].tolist() == [2, 2, 3, 4, 4, 4] * 2
    assert buffer.look_ahead(buffer[:], "next_obs", np.ones(12))[:, 1].tolist()[:3] == [2, 2, 4]


def test_row_44_episodes_that_were_cut_off_do_not_run_into_the_next():
    cut = episode(np.zeros((3, 2))) | {"truncated": np.zeros(2, bool)}
    buffer = ReplayBuffer(9, n_step=3)
    buffer.push([cut, cut])
    assert buffer[:].steps.tolist() == [2, 1, 2, 1]
    with pytest.raises(ConfigError, match="or whole episodes"):
        ReplayBuffer(9, n_step=3).push(map_leaves(lambda x: x[:1], cut))


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_row_44_demonstrations_and_collected_steps_train_together(n_step, is_mixed):
    shown, env = load_demonstrations(random_dataset("Pendulum-v1")), make_env("Pendulum-v1")
    old, new = (ReplayBuffer(200, n_step=n_step) for _ in range(2))
    old.push(shown.episodes)
    source = WeightedMix({"old": old, "new": new}, {"old": 1, "new": 1}) if is_mixed else old
    policy = SACPolicy(env.observation_space, env.action_space, hidden_sizes=(4,))
    with Task(OnlineRLContext()) as task:
        task.use(collector(policy, env, steps=32), data_pusher(new if is_mixed else old))
        batch = task.use(data_fetcher(source, 64), trainer(policy)).run(max_iterations=1).train_data
    assert set(batch.train_iter.tolist()) == {-1, 0}


def test_row_44_action_masks_are_kept(tmp_path):
    masks = np.array([[1, 0, 1], [0, 1, 1], [1, 1, 0]], bool)
    steps = episode(np.zeros((3, 2)), actions=[0, 1])
    steps |= {"action_mask": masks[:-1], "next_action_mask": masks[1:]}
    save_demonstrations(Demonstrations(LINE, Discrete(3), [steps]), tmp_path)
    assert differences(load_demonstrations(tmp_path).episodes, [steps]) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "utf-8"])
def test_row_31_metadata_opens_as_an_editor_saved_it(encoding, tmp_path):
    save_demonstrations(shown := labelled([2, 3], [1, 0]), tmp_path)
    file = tmp_path / "data/metadata.json"
    values = json.loads(file.read_text()) | {"description": "démos"}
    text = json.dumps(values, indent=1, ensure_ascii=False) + "\n\n"
    file.write_text(text, encoding, newline="\r\n")
    loaded = load_demonstrations(tmp_path)
    assert differences(loaded.episodes, shown.episodes) == []
    assert loaded.ranks.tolist() == [1, 0]
    save_demonstrations(labelled([1]), tmp_path, overwrite=True)
    assert len(load_demonstrations(tmp_path)) == 1


def test_row_33_a_dataset_without_spaces_runs_nothing_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_demonstrations(labelled([2]), "set")
    file = Path("set/data/metadata.json")
    values = {k: v for k, v in json.loads(file.read_text()).items() if not k.endswith("_space")}
    spec = json.loads(gym.spec("MountainCarContinuous-v0").to_json())
    spec |= {"entry_point": "os:mkdir", "kwargs": {"path": "ran"}}
    file.write_text(json.dumps(values | {"env_spec": json.dumps(spec)}))
    assert load_demonstrations("set").action_space == PUSH
    file.write_text(json.dumps(values | {"env_spec": json.dumps(spec | {"id": "Mine-v0"})}))
    with pytest.raises(ConfigError, match="'Mine-v0' is not registered"):
        load_demonstrations("set")
    assert not Path("ran").exists()


def rows(source, steps):
    """Steps of an episode with the id 0, whose observations and rewards are its source's."""
    steps = np.array(steps)
    return {
        "obs": 100.0 * source + steps,
        "next_obs": 100.0 * source + steps + 1,
        "reward": np.full(len(steps), float(source)),
        "terminated": np.zeros(len(steps), bool),
        "truncated": np.zeros(len(steps), bool),
        "episode_id": np.zeros_like(steps),
        "episode_step": steps,
    }


def test_row_14_managers_with_one_seed_do_not_mix_their_returns():
    buffer = ReplayBuffer(99, n_step=3)
    for source, steps in [(1, [0, 1]), (2, [0, 1]), (1, [2]), (2, [2, 3, 4]), (1, [3, 4])]:
        buffer.push(rows(source, steps))
        state, buffer = buffer.state_dict(), ReplayBuffer(99, n_step=3)
        buffer.load_state_dict(state)
    held = buffer[:]
    assert held.steps.tolist() == (5 - held.episode_step).clamp(max=3).tolist()
    assert held.next_obs.tolist() == (held.obs + held.steps).tolist()
    assert held.reward.sum(1).tolist() == (held.obs // 100 * held.steps).tolist()


def test_an_unfinished_episode_of_format_1_goes_on():
    buffer = ReplayBuffer(9, n_step=3)
    buffer.push(rows(1, [0, 1]))
    old = buffer.state_dict()
    old["successors"]["tails"] = {0: (1, 1)}
    from_1("checkpoint", {"objects": {"inner": {"buffers": [old]}}})
    buffer.load_state_dict(old)
    buffer.push(rows(1, [2]))
    assert buffer[:].steps.tolist() == [3, 2, 1]
