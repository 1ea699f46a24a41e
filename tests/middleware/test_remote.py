"""What remote collection does without a cluster. tests/cluster has the rest."""

import functools
import itertools
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext
from rlweave.cli import main
from rlweave.envs import make_env
from rlweave.framework import ConfigError, Metrics, StateError
from rlweave.framework.declare import declaration_of
from rlweave.middleware import collector, reward_normalizer
from rlweave.middleware.remote.collect import may_go_next, remote_collector, worker_seed
from rlweave.middleware.remote.evaluate import remote_evaluator
from rlweave.middleware.remote.replica import factories
from rlweave.policies import PPOPolicy
from rlweave.policies.nn.moments import Moments
from rlweave.recipes import RECIPES, preset_config
from rlweave.testing import FakePolicy
from tests.runs import tiny_config, train

CARTPOLE = functools.partial(make_env, "CartPole-v1")
SPACES = CARTPOLE().observation_space, CARTPOLE().action_space
ON_RAY = ("ppo-rnd", "sac-her", "pg", "ppo", "dqn", "td3", "sac")
ON_RAY += ("rainbow", "pqn", "tqc", "crossq")


def remote(policy=None, make_env=CARTPOLE, **options):
    sizes = {"workers": 2, "num_envs": 2, "steps": 4}
    return remote_collector(policy or PPOPolicy(*SPACES), make_env, **sizes | options)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (CARTPOLE, "ArrayManager"),
        (lambda: gym.make("CartPole-v1"), "TimeLimit"),
        (lambda: torch.nn.Linear(1, 1), "Linear"),
        (np.random.default_rng, "Generator"),
        (torch.Generator, "Generator"),
        (OnlineRLContext, "OnlineRLContext"),
        (lambda: reward_normalizer(0.9), "Moments|Record"),
    ],
)
def test_a_live_object_is_never_copied(make, name):
    live = make()
    for factory in ("make_env", "make_policy", "make_collector"):
        with pytest.raises(ConfigError, match=f"holds a live ({name}).* inside the factory"):
            remote(**{factory: lambda *arguments, **keywords: live})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make_env": CARTPOLE()}, "give a factory in place of the ArrayManager"),
        ({"make_collector": functools.partial(collector, threading.Lock())}, "cannot be sent"),
        ({"policy": FakePolicy()}, "pass make_policy="),
        ({"policy": PPOPolicy(*SPACES, encoder=torch.nn.Linear(4, 2))}, "pass make_policy="),
        ({"workers": 3}, "3 workers cannot share 2 environments; raise num_envs"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"steps": None, "episodes": 1}, "2 workers cannot share 1 episodes"),
        ({"max_lag": 2}, "max_lag is for asynchronous"),
        ({"cpus": 1.5}, "a whole number of CPUs"),
        ({"address": "head"}, "HOST:PORT"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        remote(**options)


def test_a_remote_evaluator_needs_its_period():
    with pytest.raises(ConfigError, match="exactly one of env_steps="):
        remote_evaluator(PPOPolicy(*SPACES), CARTPOLE)


def test_a_factory_that_drops_the_seed_is_refused():
    build = factories(PPOPolicy(*SPACES), lambda num_envs, seed: CARTPOLE(num_envs), None)
    with pytest.raises(ConfigError, match="pass num_envs and seed on"):
        build(2, 5)


def test_no_two_workers_of_neighbouring_runs_share_a_seed():
    seeds = [worker_seed(seed, number) for seed in range(20) for number in range(100)]
    assert len(set(seeds)) == len(seeds)
    assert min(seeds) >= 2**30 and max(seeds) < 2**31  # far from users' seeds, and an int32


def test_a_resume_needs_as_many_workers():
    two, one = (declaration_of(remote(workers=n)).uses["workers"] for n in (2, 1))
    with pytest.raises(StateError, match="it had 2 workers, not 1"):
        one.load_state_dict(two.state_dict())


def test_an_order_may_go_next_exactly_if_all_others_can_still_be_on_time():
    def is_on_time(turns, now):
        return all(now + place - turn <= 3 for place, turn in enumerate(turns))

    for size in (1, 2, 3, 4):
        for turns in itertools.combinations_with_replacement(range(2, 6), size):
            if is_on_time(turns, 5):
                fine = [is_on_time(turns[:k] + turns[k + 1 :], 6) for k in range(size)]
                assert fine == [k < may_go_next(turns, 5, 3) for k in range(size)], turns


def test_merged_moments_and_metrics_are_those_of_all_the_rows():
    rng = np.random.default_rng(0)
    parts = [1e6 + rng.normal(shift, 1, size) for shift, size in ((0, 0), (5, 7), (0, 0), (-3, 20))]
    moments, metrics, whole = Moments(), Metrics(), np.concatenate(parts)
    for part in parts:
        seen, measured = Moments(), Metrics()
        seen.add(part)
        measured.add("x", part)
        moments.merge(seen)
        metrics.merge(measured)
    expected = 27, whole.mean(), whole.std(), whole.min(), whole.max()
    assert metrics.summary()["x"] == pytest.approx(expected, rel=1e-9)
    assert (moments.count, moments.mean, moments.variance**0.5) == pytest.approx(expected[:3], 1e-9)


def test_a_metric_that_is_set_keeps_only_its_last_value():
    metrics = Metrics()
    metrics.add("total", 1)
    metrics.set("total", 5)
    assert metrics.summary()["total"] == (1, 5, 0, 5, 5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_uses_its_workers_or_refuses_them(recipe, capsys):
    status = main(["describe", recipe, "--workers", "1", "--remote-eval"])
    out, err = capsys.readouterr()
    if recipe in ON_RAY:
        assert status == 0
        assert "remote_collector(" in out and "remote_evaluator(" in out and "inferencer" not in out
    else:
        assert status == 2 and "this recipe runs in one process" in err


def test_an_off_policy_recipe_is_asynchronous_unless_told_otherwise(tmp_path):
    config = preset_config("sac", "Pendulum-v1").merged({"workers": 2})
    with RECIPES["sac"].build(config, tmp_path) as task:
        assert "remote_collector(steps=8, workers=2, asynchronous)" in task.describe()
    with pytest.raises(ConfigError, match="2 workers cannot share 1 environments"):
        RECIPES["sac"].build(config.merged({"asynchronous": False}), tmp_path)


def test_eval_describe_and_script_never_import_ray(tmp_path):
    saved = train(tiny_config("ppo", max_env_steps=26), tmp_path / "run") / "config.toml"
    saved.write_text(saved.read_text().replace("\nworkers = 0", "\nworkers = 2"))
    code = f"""
import sys
from rlweave.cli import main
sys.modules["ray"] = None
folder = {str(saved.parent)!r}
assert main(["eval", folder, "--episodes", "1"]) == main(["describe", folder]) == 0
assert main(["script", "--config", folder + "/config.toml", "--remote-eval"]) == 0
assert main(["train", "--config", folder + "/config.toml", "--run-dir", folder + "2"]) != 0
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "remote_collector(steps=13, workers=2)" in done.stdout
    assert 'pip install "rlweave[ray]"' in done.stderr
