"""The recipe as a whole. docs/recipes/safe-sac.md has its scores."""

import dataclasses
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.cli import main
from rlweave.framework.batch import as_arrays
from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.middleware import checkpointer
from rlweave.policies import SACPolicy, TD3Policy
from rlweave.recipes import RECIPES, preset_config
from rlweave.recipes.config.files import presets
from tests.policies.test_export import session_of
from tests.policies.test_shield import linear, wire
from tests.runs import differences, logged, tiny_config, train, train_arguments

CLIFF = "rlweave/Cliff-v0"
SAFETY = Path(__file__).parents[2] / "benchmarks" / "safety.py"


@pytest.mark.parametrize("preset", presets("safe-sac"))
def test_the_presets_differ_from_sacs_in_the_shield_alone(preset):
    env = CLIFF if preset == CLIFF else "LunarLanderContinuous-v3"
    plain = dataclasses.asdict(
        preset_config("sac", env, preset=None if env == CLIFF else "lander-100k")
    )
    safe = dataclasses.asdict(preset_config("safe-sac", env, preset=preset))
    assert plain == {key: safe[key] for key in plain}


def test_without_shield_updates_it_is_sac_with_the_same_failures(tmp_path):
    plain = train(tiny_config("sac", CLIFF, max_env_steps=400), tmp_path / "sac")
    safe = train(tiny_config("safe-sac", max_env_steps=400, shield_updates=0), tmp_path / "safe")
    assert not differences(load_policy(plain).weights(), load_policy(safe).inner.weights())
    assert logged(safe)[-1]["shield/overrides"] == 0
    assert logged(safe)[-1]["episode/failures"] > 0


def test_the_log_agrees_with_what_was_stored(tmp_path):
    config = tiny_config("safe-sac", buffer_size=999, n_step=1, prioritized=False, random_steps=600)
    config = config.merged({"shield": {"learning_rate": 0.02}})
    with RECIPES["safe-sac"].build(config, tmp_path) as task:
        task.run(max_env_steps=900)
    steps, last = as_arrays(task.objects["buffer"][:]), logged(tmp_path)[-1]
    assert last["episode/failures"] == (steps["reward"] == -5).sum() > 0
    assert last["shield/overrides"] == steps["inference_output"]["overridden"].sum()
    assert steps["inference_output"]["overridden"][:600].any()  # random steps are shielded too
    assert any("shield/held_out_auc" in row for row in logged(tmp_path))


@pytest.mark.parametrize(
    ("rule", "is_failure"),
    [("failure", "terminated"), (f"{__name__}:ran_out_of_time", "truncated")],
)
def test_the_command_line_takes_an_info_key_or_a_predicate(tmp_path, rule, is_failure):
    config = tiny_config("safe-sac", env_kwargs={"max_episode_steps": 45}, max_env_steps=400)
    config = config.merged({"buffer_size": 999, "n_step": 1, "failure": "another"})
    assert main([*train_arguments(config, tmp_path / "run"), "--failure", rule]) == 0
    steps = read_last_checkpoint(tmp_path / "run")["objects"]["buffer"]["columns"]
    assert logged(tmp_path / "run")[-1]["episode/failures"] == steps[is_failure,].sum() > 0


def test_a_shield_that_looks_ahead_resumes_exactly_and_exports(tmp_path):
    config = tiny_config("safe-sac", max_env_steps=400).merged({"shield": {"look_ahead": True}})
    whole = train(config, tmp_path / "whole")
    part = train(config.merged({"max_env_steps": 200}), tmp_path / "part")
    assert main(["resume", str(part), "--max-env-steps", "400"]) == 0
    shield = load_policy(whole)
    assert shield.critic.scale.min() > 0
    assert not differences(shield.weights(), load_policy(part).weights())
    assert main(["export", str(whole)]) == 0
    obs = np.float32([[0.5, 0], [0.1, -0.2], [0.01, -0.4]])
    (action,) = session_of(whole / "policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(action, [shield.act(row) for row in obs], atol=1e-5)


def ran_out_of_time(step):
    return step["truncated"]


def test_a_predicate_that_cannot_be_found_is_refused_before_the_run(tmp_path, capsys):
    arguments = ["--env", CLIFF, "--failure", "nowhere:fell", "--run-dir", str(tmp_path / "run")]
    assert main(["train", "safe-sac", *arguments]) == 2
    assert "cannot import the failure predicate" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.fixture(params=[SACPolicy, TD3Policy])
def diver(request, tmp_path):
    """Folders of a policy that always dives, alone and with a shield that lifts it below 0.3."""
    with preset_config("sac", CLIFF).make_env() as env:
        shield = wire(linear(request.param, env.observation_space, env.action_space), rescue=0.9)
    with torch.no_grad():  # the proposal's danger is sigmoid(10·(0.3 − height) + 0.85)
        shield.critic.head[0].weight.copy_(torch.tensor([[-10.0, 0.0, -2.0]]))
        shield.critic.head[0].bias.fill_(2.85)
    for name, policy in (("alone", shield.inner), ("shielded", shield)):
        saver = checkpointer(tmp_path / name, policy=policy)
        Task(OnlineRLContext()).use(saver).run(max_iterations=1)
    return tmp_path / "alone", tmp_path / "shielded"


def test_the_shield_is_in_force_in_eval(diver, capsys):
    lengths = []
    for folder in diver:
        assert main(["eval", str(folder), "--env", CLIFF, "--json"]) == 0
        lengths.append(json.loads(capsys.readouterr().out)["lengths"])
    assert max(lengths[0]) < 20
    assert lengths[1] == [100] * 10


def test_the_shield_is_in_force_in_export(diver):
    assert main(["export", str(diver[1]), "--output", str(diver[1] / "p.onnx")]) == 0
    (action,) = session_of(diver[1] / "p.onnx").run(None, {"obs": [[0.5, 0], [0.31, 0], [0.29, 0]]})
    np.testing.assert_allclose(action[:, 0], [-0.5, -0.5, 0.9], atol=1e-5)


@pytest.mark.slow
def test_the_cliff_preset_trains_a_shield_that_keeps_random_actions_safe(tmp_path):
    config, safety = preset_config("safe-sac", CLIFF), runpy.run_path(str(SAFETY))
    shield = load_policy(folder := train(config, tmp_path / "run"))
    assert safety["training_failures"](folder, config) == logged(folder)[-1]["episode/failures"]
    figures = safety["random_figures"](config, shield, 200)
    assert figures["behind the shield"] < 0.05 < 0.75 < figures["random failure rate"]
    assert logged(folder)[-1]["eval/return_mean"] > 80
