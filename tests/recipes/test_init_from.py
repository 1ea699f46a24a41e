"""`init_from`, and the `initializer` behind it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.cli import main
from rlweave.envs import make_env
from rlweave.framework import RlweaveWarning, StateError
from rlweave.middleware import collector, initializer
from rlweave.policies import PPOPolicy
from rlweave.recipes import RECIPES, load_config
from tests.envs.windy import WINDY
from tests.runs import ONLINE, assert_same_run, differences, tiny_config, train, train_arguments

STORED = Path(__file__).parents[1] / "stored" / "format-1"
pytestmark = pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")


def built(recipe, config, folder):
    return RECIPES[recipe].build(config, folder)


@pytest.fixture(scope="module")
def sac(tmp_path_factory):
    return train(tiny_config("sac", WINDY, max_env_steps=260), tmp_path_factory.mktemp("a") / "sac")


@pytest.mark.parametrize("recipe", [x for x in (*ONLINE, "bc") if (STORED / x).exists()])
def test_every_recipe_starts_with_the_weights_of_a_format_1_run(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(source := STORED / recipe)
    config = load_config("config.toml").merged({"init_from": str(source), "seed": 77})
    if hasattr(config, "dataset"):
        config = config.merged({"dataset": str(source / "demos")})
    with built(recipe, config, tmp_path) as task:
        task.run(max_iterations=0)
    assert differences(load_policy(tmp_path).weights(), load_policy(source).weights()) == []


def test_it_acts_as_the_source_did_with_its_normaliser_and_all_else_is_new(sac, tmp_path):
    config = tiny_config("sac", WINDY, init_from=str(sac), env_kwargs={"length": 50}, seed=3)
    source = load_policy(sac)
    moments = source.prepare.normalizers()[0][1].moments
    for is_random in (False, True):
        with built(
            "sac", config.merged({"init_random": is_random}), tmp_path / str(is_random)
        ) as task:
            task.run(max_iterations=0)
            policy = task.objects["policy"]
            policy.draw_noise = lambda rng, rows: np.zeros((rows, 1), np.float32)
            ctx = task.run(max_iterations=1)
            assert (ctx.env_step, ctx.train_iter, ctx.best_eval_value) == (26, 0, -np.inf)
            assert policy.actor_optimizer.step == policy.progress.updates == 0
            normalizer = policy.prepare.normalizers()[0][1]
            assert normalizer.moments.count == moments.count + 26
            assert normalizer.mean.item() == pytest.approx(moments.mean.item())
            data = ctx.arrays("trajectories")
            wanted = np.array([source.act(obs) for obs in data["obs"][:, 0]])
            assert np.allclose(data["action"][:, 0], wanted, atol=0.02) != is_random


def test_a_pretrained_dqn_does_not_start_with_only_random_actions():
    config = tiny_config("dqn", init_from="somewhere")
    assert config.first_epsilon == config.epsilon_end
    assert config.merged({"epsilon_start": 0.4}).first_epsilon == 0.4
    assert config.merged({"init_random": True}).first_epsilon == 1


def test_a_resume_needs_no_source(sac, tmp_path):
    shutil.copy(sac / "policies" / "best.pt", file := tmp_path / "one.pt")
    config = tiny_config("sac", WINDY, init_from=str(file), max_env_steps=208)
    whole = train(config, tmp_path / "whole")
    halves = train(config.merged({"max_env_steps": 104}), tmp_path / "halves")
    file.unlink()
    assert main(["resume", str(halves), "--max-env-steps", "208"]) == 0
    assert_same_run(whole, halves)


def test_actions_stretch_to_new_bounds_with_a_warning(sac, tmp_path):
    config = tiny_config("sac", WINDY, init_from=str(sac), env_kwargs={"bound": 3.0})
    with pytest.warns(RlweaveWarning, match="rescaled.*-1 to 1.*-3 to 3"):
        built("sac", config, tmp_path).run(max_iterations=0)
    obs = np.ones(1, np.float32)
    assert load_policy(tmp_path).act(obs) == pytest.approx(3 * load_policy(sac).act(obs))


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("sac", {"env_kwargs": {"size": 2}}, "observation_space 'obs: Box [1]'"),
        ("sac", {"policy": {"hidden_sizes": (8,)}}, "hidden_sizes is (16,) there and (8,) here"),
        ("sac", {"policy": {"normalize_observations": False}}, "normalize_observations is True"),
        ("td3", {}, "actor.1.2.bias is [2]"),
        ("sac", {"init_from": "nowhere"}, "nowhere; give the folder of a saved run"),
    ],
)
def test_what_cannot_fit_is_refused_and_leaves_no_run(
    sac, recipe, changes, message, tmp_path, capsys
):
    config = tiny_config(recipe, WINDY, init_from=str(sac)).merged(changes)
    assert main(train_arguments(config, tmp_path / "run")) != 0
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_shield_may_come_and_go(sac, tmp_path):
    obs = np.ones(1, np.float32)
    with pytest.warns(RlweaveWarning, match="no ShieldedPolicy"):
        config = tiny_config("safe-sac", WINDY, init_from=str(sac))
        built("safe-sac", config, tmp_path / "safe").run(max_iterations=0)
    with pytest.warns(RlweaveWarning, match="wrapper around its policy is not taken"):
        config = tiny_config("sac", WINDY, init_from=str(tmp_path / "safe"), seed=5)
        built("sac", config, tmp_path / "plain").run(max_iterations=0)
    assert load_policy(tmp_path / "plain").act(obs) == load_policy(sac).act(obs)


def test_ppo_takes_the_actor_of_bc_in_a_pipeline_of_ones_own():
    cloned = load_policy(STORED / "bc")
    env = make_env(load_config(STORED / "bc" / "config.toml").env)

    def started(**options):
        policy = PPOPolicy(env.observation_space, env.action_space, **options)
        steps = collector(policy, env, steps=1), initializer(STORED / "bc")
        Task(OnlineRLContext()).use(*steps).run(max_iterations=1)
        return policy

    with pytest.raises(StateError, match=r"policy\.hidden_sizes is"):
        started()
    with pytest.warns(RlweaveWarning, match="it has no critic, which starts untrained$"):
        policy = started(hidden_sizes=cloned.options.hidden_sizes, normalize_observations=True)
    obs = torch.randn(9, *env.observation_space.shape)
    assert torch.equal(policy.actor(policy.prepare(obs)), cloned.actor(cloned.prepare(obs)))
