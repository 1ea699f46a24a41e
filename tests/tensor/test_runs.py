"""Whole runs on simulators: the command line, evaluation in place, and resuming."""

import json
import random

import numpy as np
import pytest
import torch

from rlweave import every
from rlweave.cli import main
from rlweave.envs import make_env
from rlweave.framework import RlweaveWarning
from rlweave.middleware import evaluator
from rlweave.recipes import preset_config
from rlweave.recipes.config.files import presets
from tests.runs import assert_same_run, differences, logged, tiny_config, train, train_arguments
from tests.tensor import fakes, packages
from tests.tensor.pipelines import build
from tests.tensor.test_both_paths import bundled

FAKES = "tests.tensor.fakes"
RECIPES = [
    ("ppo", {}),
    ("ppo", {"policy": {"lstm_size": 4, "adaptive_kl": 0.01}}),
    ("dqn", {}),
    ("sac", {}),
    ("td3", {}),
    ("pg", {}),
]


def assert_resumes_exactly(recipe, folder, **changes):
    short = {"env_kwargs": {"max_episode_steps": 30}, "vector": "tensor"}
    config = tiny_config(recipe, **short | changes)
    train(config.merged({"max_env_steps": 660}), folder / "whole")
    parts = train(config.merged({"max_env_steps": 330}), folder / "parts")
    assert main(["resume", str(parts), "--max-env-steps", "660"]) == 0
    assert_same_run(folder / "whole", parts)


@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
@pytest.mark.parametrize(("recipe", "changes"), RECIPES)
def test_a_simulator_with_a_state_dict_resumes_exactly(recipe, changes, tmp_path):
    assert_resumes_exactly(recipe, tmp_path, **changes)


def test_another_goes_on_from_new_episodes_and_says_so():
    sims = [fakes.Counter(lengths=(50,)) for _ in range(2)]
    first, second = (build("recurrent", make_env(sim, vector="tensor")) for sim in sims)
    first.task.run(max_iterations=1)
    with pytest.warns(RlweaveWarning, match="not exact, and starts new episodes: Counter"):
        second.task.load_state_dict(first.task.state_dict())
    data = second.task.run(max_iterations=2).trajectories
    assert data.episode_step[0].tolist() == [0, 0] and not data.inference_output.state[0].any()
    assert data.episode_id.min() > first.ctx.trajectories.episode_id.max()
    assert sims[0].seeds != sims[1].seeds


@pytest.mark.parametrize("name", ["recurrent", "sac"])
def test_evaluating_in_a_simulator_that_can_be_saved_leaves_training_untouched(name):
    states, scores = [], []
    for place in ("none", "apart", "same", "unnamed"):
        run = build(name, env := bundled(name, blind=False), n_step=3)
        apart = bundled(name, blind=False)
        apart.seed = 1_000_000
        if place != "none":
            where = {"apart": apart, "same": env, "unnamed": None}[place]
            run.task.use(evaluator(run.policy, where, episodes=7))
        scores.append(run.task.run(max_iterations=3).eval_value)
        states.append([run.policy.state_dict(), env.state_dict()])
    assert all(differences(states[0], other) == [] for other in states[1:])
    assert scores[1] == scores[2] == scores[3] < 0


def test_without_a_reset_training_plays_a_whole_episode_between_evaluations_in_place():
    sim, scores = packages.VecEnv(lengths=(10,)), []
    sim.max_episode_length = 10
    run = build("ppo", make_env(sim, vector="tensor"), steps=4)
    score = evaluator(run.policy, make_env(sim, vector="tensor"), episodes=2)
    run.task.use(score, lambda ctx: scores.append(ctx.eval_value)).run(max_iterations=8)
    assert scores == [None, None, 10, None, None, None, None, 10]
    assert run.ctx.metrics.summary()["episode/return"] == (4, 10, 0, 10, 10)


@pytest.mark.parametrize("kind", [fakes.Counter, packages.FixedStarts])
def test_frequent_evaluations_in_place_still_let_training_finish_its_episodes(kind):
    sim, scores = kind(lengths=(10,)), []
    sim.max_episode_length = 10
    run = build("ppo", make_env(sim, vector="tensor"), steps=4)
    score = evaluator(run.policy, make_env(sim, vector="tensor"), episodes=2)
    run.task.use(score, lambda ctx: scores.append(ctx.eval_value)).run(max_iterations=6)
    assert scores[:4] == [None, None, 10, None] and set(scores[4:]) == {None, 10}
    assert run.ctx.metrics.summary()["episode/return"] == (4, 10, 0, 10, 10)
    assert run.ctx.env_step == 48


def test_an_evaluation_does_not_make_training_repeat_its_random_numbers():
    class Seeding(fakes.Counter):
        """As Isaac Lab and mjlab do, it seeds the global generators in `reset`."""

        def reset(self, *, seed=None):
            for seed_with in (torch.manual_seed, np.random.seed, random.seed):
                seed_with(seed)
            return super().reset()

        def reward(self, action):
            draws.append((self.num_envs, torch.rand(()).item(), np.random.rand(), random.random()))
            return super().reward(action)

    draws = []
    run = build("ppo", make_env(Seeding(2), vector="tensor"))
    score = evaluator(run.policy, make_env(Seeding(1), vector="tensor", seed=9), episodes=1)
    run.task.use(every(score, iterations=1)).run(max_iterations=3)
    _, *columns = zip(*(row for row in draws if row[0] == 2), strict=True)
    assert [len(set(column)) for column in columns] == [18] * 3


def test_the_command_line_trains_and_scores_one_that_cannot_be_built_twice(tmp_path, capsys):
    flags = f"--vector tensor --env {FAKES}:only_one --num-envs 4 --collect-steps 8 --epochs 1"
    flags += " --max-env-steps 128 --eval-env-steps 64 --eval-episodes 4"
    with pytest.warns(RlweaveWarning, match="use the training environments.*already exists"):
        assert main(["train", "ppo", *flags.split(), "--run-dir", str(tmp_path)]) == 0
    assert [row["eval/return_mean"] for row in logged(tmp_path) if "eval/length" in row] == [6, 6]
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [5, 7]
    assert main(["eval", str(tmp_path), "--video", str(tmp_path / "film.mp4")]) == 2
    assert "cannot be filmed" in capsys.readouterr().err


def test_a_run_from_another_device_is_scored_here(tmp_path):
    folder = train(tiny_config("ppo", vector="tensor", max_env_steps=50), tmp_path / "run")
    config = folder / "config.toml"
    config.write_text(config.read_text().replace('device = "cpu"', 'device = "cuda:7"'))
    assert main(["eval", str(folder)]) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": f"{FAKES}:fixed_size"}, "has 6 environments, and num_envs is 2"),
        ({"workers": 1}, "leave out workers"),
        ({"vector": "separate", "eval_in_place": True}, "eval_in_place is for vector='tensor'"),
        ({"vector": "separate", "action_bound": 1.0}, "are for simulators"),
    ],
)
def test_settings_that_do_not_fit_are_refused(changes, message, tmp_path, capsys):
    config = tiny_config("ppo").merged({"vector": "tensor", **changes})
    assert main([*train_arguments(config, tmp_path / "run"), "--trust-code"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("named", ["os:mkdir", "tests.runs:train", "rlweave.envs:make_env"])
def test_a_runs_config_calls_nothing_but_a_simulators_factory(named, tmp_path, capsys):
    config = tiny_config("ppo", f"{FAKES}:Counter", vector="tensor", max_env_steps=50)
    file = train(config, tmp_path / "run") / "config.toml"
    assert main(["eval", str(file.parent)]) == 0
    file.write_text(file.read_text().replace(f"{FAKES}:Counter", named))
    assert main(["eval", str(file.parent)]) == 2
    assert f"simulator {named!r}: it is not a simulator's class" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["ppo", "dqn", "sac", "td3"])
def test_each_recipe_has_a_preset_for_any_simulator_and_one_for_a_bundled_task(recipe):
    config = preset_config(recipe, f"{FAKES}:Counter", preset="simulator")
    assert config.vector == "tensor" and config.num_envs >= 1024 and config.batch_size >= 4096
    assert any(name.endswith("-tensor") for name in presets(recipe))
