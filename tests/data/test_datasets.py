import json
import resource
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from minari.data_collector import EpisodeBuffer

from rlweave.data import load_demonstrations, save_demonstrations
from rlweave.data.demonstrations import Demonstrations
from rlweave.envs.spaces import Codec
from rlweave.framework import CheckpointError, ConfigError
from rlweave.framework.errors import MissingExtraError
from rlweave.framework.tree import map_leaves
from tests.datasets import LINE, PUSH, episode, labelled
from tests.runs import differences

STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("MINARI_DATASETS_PATH", raising=False)
    monkeypatch.chdir(tmp_path)
    return folder


def edit_metadata(folder, **changes):
    file = Path(folder, "data", "metadata.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_minari_opens_what_we_write(home):
    folder, facts = "~/.minari/datasets/lab/walk-v3", [{"checkpoint": 4}, {"checkpoint": 8}]
    spec = gym.spec("MountainCarContinuous-v0")
    save_demonstrations(labelled([2, 3], [9, 5]), folder, episode_metadata=facts, env_spec=spec)
    assert list(minari.list_local_datasets()) == ["lab/walk-v3"]
    dataset = minari.load_dataset("lab/walk-v3")
    assert (dataset.total_episodes, dataset.total_steps, dataset.spec.version) == (2, 5, 3)
    assert dataset.storage.metadata["rlweave_format"] == 1
    assert dataset[1].observations.tolist() == [[1, 0], [1, 1], [1, 2], [1, 3]]
    assert dataset[1].rewards.tolist() == [1, 1, 1]
    assert dataset[1].truncations.tolist() == [False, False, True]
    stored = dataset.storage.get_episode_metadata([0, 1])
    assert [(e["rank"], e["return"], e["checkpoint"]) for e in stored] == [(1, 0, 4), (0, 3, 8)]
    assert dataset.recover_environment().spec.id == "MountainCarContinuous-v0"
    assert load_demonstrations("lab/walk-v3").ranks.tolist() == [1, 0]


@pytest.mark.parametrize(
    "space",
    [
        Discrete(4, start=-1),
        Box(0, 255, (32, 32, 3), np.uint8),  # Minari would store it as JPEG
        Dict([("z", Box(-1, 1, (2,), np.float64)), ("a", Tuple([Discrete(3), MultiBinary(2)]))]),
        Tuple([MultiDiscrete([2, 3]), Box(0, 1, ())]),
    ],
    ids=["discrete", "image", "dict", "tuple"],
)
def test_every_kind_of_space_comes_back_exactly(space, home):
    rng = np.random.default_rng(0)
    seen = Codec(space).sample(rng, 4, None)
    steps = episode(np.zeros((4, 2))) | {
        "obs": map_leaves(lambda x: x[:-1], seen),
        "action": Codec(space, is_action=True).sample(rng, 3, None),
        "next_obs": map_leaves(lambda x: x[1:], seen),
    }
    save_demonstrations(Demonstrations(space, space, [steps]), "my démos (2)")
    loaded = load_demonstrations("my démos (2)")
    assert differences(loaded.episodes, [steps]) == []
    loaded.require_fit(SimpleNamespace(observation_space=space, action_space=space))
    assert minari.MinariDataset("my démos (2)/data").spec.version == 0
    assert not list(home.iterdir())


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author, and more
def test_any_local_dataset_is_ranked_by_return():
    buffers = [
        EpisodeBuffer(
            observations=np.zeros((3, 2), np.float32),
            actions=np.zeros((2, 1), np.float32),
            rewards=[reward, 1],
            terminations=[False, True],
            truncations=[False, False],
            infos={},
        )
        for reward in (5, -2, 0.5)
    ]
    theirs = minari.create_dataset_from_buffers(
        "theirs-v0", buffers, observation_space=LINE, action_space=PUSH
    )
    theirs.storage.update_episode_metadata([{"rank": place} for place in (1, 3, 2)])
    loaded = load_demonstrations("theirs-v0")
    assert loaded.returns.tolist() == [6, -1, 1.5]
    assert loaded.ranks.tolist() == [2, 0, 1]
    with pytest.raises(ConfigError, match="rlweave did not write it"):
        save_demonstrations(loaded, theirs.storage.data_path.parent, overwrite=True)


def test_any_path_into_a_dataset_finds_it(home):
    save_demonstrations(labelled([2, 3]), home / "data")
    for name in ("~/data", "~/data/", "home/data/data", home / "data/data/main_data.hdf5"):
        assert len(load_demonstrations(name)) == 2
    for name in ("absent/thing-v0", ""):
        with pytest.raises(ConfigError, match="there is no Minari dataset at"):
            load_demonstrations(name)
    assert not (home / ".minari").exists()


def test_only_our_own_dataset_is_replaced_and_only_when_asked():
    save_demonstrations(labelled([1]), "set")
    Path("set/notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="holds a dataset"):
        save_demonstrations(labelled([1, 1]), "set")
    with pytest.raises(ConfigError, match=r"notes\.txt is a file"):
        save_demonstrations(labelled([1, 1]), "set/notes.txt/inner")
    assert len(load_demonstrations("set")) == 1
    save_demonstrations(labelled([1, 1]), "set", overwrite=True)
    assert len(load_demonstrations("set")) == 2
    assert sorted(path.name for path in Path("set").iterdir()) == ["data", "notes.txt"]


def test_a_full_disk_leaves_the_earlier_dataset():
    save_demonstrations(labelled([1]), "set")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"cannot write set.*free space"):
            save_demonstrations(labelled([50, 50]), "set", overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("set").iterdir()] == ["data"]
    assert len(load_demonstrations("set")) == 1


def test_a_space_that_would_not_read_back_is_not_written():
    steps = episode(np.zeros((2, 2)))
    steps |= {name: {"arm/angle": steps[name]} for name in ("obs", "next_obs")}
    with pytest.raises(ConfigError, match="the key 'arm/angle'"):
        save_demonstrations(Demonstrations(Dict({"arm/angle": LINE}), PUSH, [steps]), "set")
    assert not Path("set").exists()


def test_damage_and_newer_formats_are_named():
    save_demonstrations(labelled([2, 3]), "set")
    for name in ("main_data.hdf5", "metadata.json"):
        file = Path(shutil.copytree("set", name), "data", name)
        file.write_bytes(file.read_bytes()[:-50])
        with pytest.raises(CheckpointError, match="cut off or damaged"):
            load_demonstrations(name)
    edit_metadata("set", rlweave_format=2)
    with pytest.raises(ConfigError, match="format 2, and this rlweave reads up to format 1"):
        load_demonstrations("set")


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(MissingExtraError, match=r"rlweave\[minari\]"):
        save_demonstrations(labelled([1]), "set")


def test_the_stored_dataset_of_format_1_opens():
    loaded = load_demonstrations(STORED / "trex-format-1")
    assert differences(loaded.episodes, labelled([2, 3, 1]).episodes) == []
    assert loaded.ranks.tolist() == [2, 0, 1]
