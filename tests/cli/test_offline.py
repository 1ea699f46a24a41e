"""Learning from datasets as Minari itself writes them, with an environment or without."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.storage import hosting

from rlweave import load_policy
from rlweave.data import Demonstrations, save_demonstrations
from rlweave.framework import RlweaveWarning
from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.recipes import load_config
from tests.data.test_dataset_buffer import change_metadata
from tests.datasets import LINE, episode, labelled
from tests.policies.test_export import session_of
from tests.runs import assert_same_run, logged

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
TINY = ("--max-train-iters", 20, "--log-train-iters", 10, "--eval-train-iters", 10)
TINY += ("--eval-episodes", 1, "--batch-size", 8, "--policy.hidden-sizes", 8, "--run-dir", "run")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    monkeypatch.setenv("MINARI_REMOTE", "unset://nowhere")
    return tmp_path / "store"


def record(env, name="toys/random-v0", **about):
    env.action_space.seed(0)
    buffers = []
    for seed in range(4):
        actions = np.array([env.action_space.sample() for _ in range(5)])
        first = env.reset(seed=seed)[0]
        seen, rewards, *ends, _ = zip(*map(env.step, actions), strict=True)
        parts = np.array([first, *seen]), actions, *map(list, (rewards, *ends))
        names = "observations", "actions", "rewards", "terminations", "truncations"
        buffers.append(minari.data_collector.EpisodeBuffer(**dict(zip(names, parts, strict=True))))
    minari.create_dataset_from_buffers(name, buffers, env=env, **about)
    return name


def pendulum():
    return gym.make("Pendulum-v1", g=5.0, max_episode_steps=5)


def test_the_dataset_gives_its_environment_and_the_normalised_score(cli):
    env = gym.wrappers.FrameStackObservation(pendulum(), 2)
    cli("train", "td3-bc", "--dataset", record(env, ref_min_score=-80, ref_max_score=20), *TINY)
    config, row = load_config("run/config.toml"), logged(Path("run"))[-1]
    assert (config.env, config.env_kwargs) == ("Pendulum-v1", {"g": 5.0, "max_episode_steps": 5})
    assert load_policy("run").observation_space.shape == (2, 3)
    assert row["eval/normalized_score"] == pytest.approx(row["eval/return_mean"] + 80)
    assert not any(name.startswith("held_out") for name in row)
    assert json.loads(cli("eval", "run", "--episodes", 1, "--json").out)["lengths"] == [5]


def test_the_datasets_environment_chooses_the_preset_and_a_flag_overrides_it(cli, store):
    name = record(gym.make("HalfCheetah-v5"))
    assert "train_iters=50000" in cli("describe", "iql", "--dataset", name).out.replace(",", "")
    Path("own.toml").write_text(f'recipe = "iql"\ndataset = "{name}"\n')
    assert "evaluator" in cli("describe", "--config", "own.toml").out
    assert "evaluator" not in cli("describe", "iql", "--dataset", name, "--env", "").out
    assert (
        "recorded with" in cli("train", "iql", "--dataset", name, "--env", "Hopper-v5", code=2).err
    )


@pytest.mark.parametrize("recipe", ["bc", "iql", "td3-bc"])
def test_with_no_environment_it_logs_a_held_out_loss_resumes_and_exports(cli, recipe):
    save_demonstrations(labelled([30] * 4), "data")
    cli("train", recipe, "--dataset", "data", *TINY)
    assert all(any(name.startswith("held_out/") for name in row) for row in logged(Path("run")))
    objects = read_last_checkpoint("run")["objects"]
    assert objects["buffer"].keys() == {"pushed", "rng"} and objects["buffer"]["pushed"] == 90
    cli("train", recipe, "--dataset", "data", *TINY, "--run-dir", "parts", "--max-train-iters", 10)
    cli("resume", "parts", "--max-train-iters", 20)
    assert_same_run(Path("run"), Path("parts"))
    assert "add --env" in cli("eval", "run", code=2).err
    cli("export", "run")
    (action,) = session_of("run/policy.onnx").run(None, {"obs": np.float32([[1, 2]])})
    np.testing.assert_allclose(action[0], load_policy("run").act([1, 2]), atol=1e-5)


def test_the_held_out_loss_is_of_the_episodes_that_were_not_learned_from(cli):
    episodes = [episode(np.zeros((9, 2)), actions=[k] * 8) for k in (0, 1, 0)]
    save_demonstrations(Demonstrations(LINE, gym.spaces.Discrete(2), episodes, ranks=range(3)), "d")
    cli("train", "bc", "--dataset", "d", *TINY, "--policy.learning-rate", 0.1)
    row = logged(Path("run"))[-1]
    assert row["train/loss"] < 0.2 and row["held_out/loss"] > 2


def test_a_dataset_with_masks_gives_a_policy_that_takes_them(cli):
    masks = dict.fromkeys(("action_mask", "next_action_mask"), np.tile([False, True], (8, 1)))
    steps = episode(np.zeros((9, 2)), actions=[1] * 8) | masks
    save_demonstrations(Demonstrations(LINE, gym.spaces.Discrete(2), [steps]), "d")
    cli("train", "iql", "--dataset", "d", *TINY)
    assert logged(Path("run"))[-1]["train/actor_loss"] == 0
    assert "action_mask" in cli("export", "run").out


@pytest.mark.parametrize("part", ["wrapper", "keyword", "id"])
def test_a_dataset_runs_no_code_that_it_names(cli, store, part):
    name, spec = record(pendulum()), json.loads(pendulum().spec.to_json())
    Path("planted.py").write_text("open('ran', 'w').close()\n")
    changes = {
        "wrapper": {"additional_wrappers": [{"entry_point": "os:mkdir", "kwargs": {}}]},
        "keyword": {"kwargs": {"g": "os:system"}},
        "id": {"id": "planted:Pendulum-v1"},
    }
    change_metadata(store / name, env_spec=json.dumps(spec | changes[part]))
    if part == "id":
        with pytest.warns(RlweaveWarning, match="no evaluation"):
            cli("train", "bc", "--dataset", name, *TINY)
    else:
        assert "--trust-code" in cli("train", "bc", "--dataset", name, *TINY, code=2).err
    assert not Path("ran").exists()


def test_it_downloads_only_when_asked_and_only_once(cli, store, tmp_path, monkeypatch):
    name, fetched = record(pendulum(), "random-v0"), []
    remote = store.rename(tmp_path / "remote")

    class LocalRemote:
        def list_datasets(self, prefix):
            return [name] * name.startswith(prefix)

        def get_dataset_metadata(self, dataset_id):
            return json.loads((remote / dataset_id / "data" / "metadata.json").read_text())

        def download_dataset(self, dataset_id, path):
            fetched.append(shutil.copytree(remote / dataset_id, path / dataset_id))

    monkeypatch.setattr(hosting, "get_cloud_storage", lambda **_: LocalRemote())
    assert "--download" in cli("train", "iql", "--dataset", name, *TINY, code=2).err
    assert "cannot download" in cli("train", "iql", "--dataset", "x-v0", "--download", code=2).err
    assert not fetched
    for _ in range(2):
        cli("train", "iql", "--dataset", name, "--download", *TINY, "--overwrite")
    assert fetched == [store / name] and "eval/return_mean" in logged(Path("run"))[-1]


@pytest.mark.parametrize("recipe", ["iql", "td3-bc"])
def test_the_example_fine_tunes_on_both_kinds_of_data(cli, monkeypatch, recipe):
    cli("train", recipe, "--dataset", record(pendulum()), *TINY)
    monkeypatch.setattr(sys, "argv", ["fine_tune.py", "run", "144"])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))
    assert names["ctx"].train_iter == 24  # from when the new steps fill half a batch
    assert names["ctx"].train_data.source.tolist() == [0] * 128 + [1] * 128
    before, after = load_policy("run"), load_policy("runs/fine-tuned")
    assert after.options == before.options and after.act([1, 0, 0]) != before.act([1, 0, 0])
