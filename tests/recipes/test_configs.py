import fnmatch

import gymnasium as gym
import pytest

from rlweave.cli import main
from rlweave.framework import ConfigError
from rlweave.recipes import RECIPES, RunConfig, load_config, preset_config, save_config
from rlweave.recipes.config.files import presets, with_compile_decided
from tests.policies.cases import HAS_ACCEL
from tests.runs import logged

CLEAN = """\
recipe = "ppo"
env = "HalfCheetah-v5"
# première tentative
max_env_steps = 20000

[policy]
learning_rate = 0.002
hidden_sizes = [32, 32]
"""


@pytest.fixture
def load(tmp_path):
    def load(content, **arguments):
        path = tmp_path / "config.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, **arguments)

    return load


@pytest.mark.parametrize(("recipe", "name"), [(r, name) for r in RECIPES for name in presets(r)])
def test_every_preset_loads_and_survives_saving(tmp_path, recipe, name):
    values = presets(recipe)[name]
    config = preset_config(recipe, values.get("env", name.replace("*", "4")), preset=name)
    assert config.merged(values) == config != RECIPES[recipe].config(env=config.env)
    is_elsewhere = name.startswith(("ALE/", "pettingzoo/", "simulator", "repeat-first"))
    assert is_elsewhere or fnmatch.filter(gym.registry, values.get("env", name))
    save_config(config, tmp_path / "config.toml")
    assert load_config(tmp_path / "config.toml") == config


def test_a_file_is_laid_over_its_preset(load):
    config = load(CLEAN)
    assert (config.max_env_steps, config.policy.learning_rate) == (20000, 0.002)
    assert (config.policy.hidden_sizes, config.policy.gamma) == ((32, 32), 0.98)
    assert load('preset = "none"\n' + CLEAN).policy.gamma == 0.99
    assert load(CLEAN, env="Acrobot-v1").env == "Acrobot-v1"


def test_a_pattern_finds_its_preset():
    assert preset_config("dqn", "ALE/Pong-v5").reward_clip == 1
    assert preset_config("dqn", "MountainCar-v0") == RECIPES["dqn"].config(env="MountainCar-v0")


SAME = {
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "notepad": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "no last line end": CLEAN.rstrip(),
    "spaces and comments": CLEAN.replace("\n", "  # why \n \n\t"),
    "a line separator in a comment": CLEAN.replace("première ", "première\u2028"),
    "keys like flags": CLEAN.replace("_", "-"),
    "dotted keys": CLEAN.replace("[policy]\n", "policy.").replace("hidden", "policy.hidden"),
    "exponents": CLEAN.replace("20000", "2e4").replace("0.002", "2e-3"),
}


@pytest.mark.parametrize("name", SAME)
def test_it_reads_like_a_clean_file(load, name):
    assert load(SAME[name]) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_env_steps", "max_env_step", "'max_env_step'; did you mean 'max_env_steps'?"),
        ("learning_rate", "lerning_rate", "did you mean 'policy.learning_rate'?"),
        ("[policy]", "", "'learning_rate'; did you mean 'policy.learning_rate'?"),
        ("[policy]", "[Policy]", "did you mean 'policy'?"),
        ("[policy]", "[policy]\nseed = 1", "seed is not an option of the policy; move it above"),
        ("recipe =", "recipie =", "'recipie'; did you mean 'recipe'?"),
        ("env =", "Env =", "'Env'; did you mean 'env'?"),
        ('"ppo"', '"PPO"', "did you mean 'ppo'?"),
        ('recipe = "ppo"', "", "names no recipe"),
        ('env = "HalfCheetah-v5"', "", "no environment is given"),
        ("20000", '"20000"', "max_env_steps must be a finite number, not '20000'"),
        ("20000", "-1", "max_env_steps must be at least 0"),
        ("20000", "20,000", "in 'max_env_steps = 20,000'"),
        ("20000", "1\nmax-env-steps = 2", "max_env_steps is given twice"),
        ("[32, 32]", "32", "must be a list, such as [32]"),
        ('"ppo"', "“ppo”", "straight quotes"),
        ("env =", "env\xa0=", r"in 'env\xa0="),
        ("recipe", "```toml\nrecipe", "in '```toml'"),
        ("[policy]", '[env_kwargs]\npath = "C:\\Users"', "backslashes in single quotes"),
    ],
)
def test_a_mistake_is_named_with_its_fix(load, old, new, message):
    with pytest.raises(ConfigError, match=r"config\.toml: ") as caught:
        load(CLEAN.replace(old, new, 1))
    assert message in str(caught.value)


def test_files_that_are_not_configs(load, tmp_path):
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load(CLEAN.encode("cp1252"))
    with pytest.raises(ConfigError, match="over 1 MB"):
        load("#" * 2_000_000)
    with pytest.raises(ConfigError, match="for the recipe 'ppo', not 'dqn'"):
        load(CLEAN, recipe="dqn")
    with pytest.raises(ConfigError, match=r"give the path of a config\.toml"):
        load_config(tmp_path)


def test_none_and_users_text_survive_saving(tmp_path):
    keywords = {"a-b": {"c": [None, 1]}, "text": 'C:\\new "é"\u2028\r\n', "off": None}
    changes = {"env_kwargs": keywords, "decay_env_steps": None, "mask_key": None}
    config = preset_config("ppo", "CartPole-v1").merged(changes)
    save_config(config, tmp_path / "config.toml")
    assert load_config(tmp_path / "config.toml") == config


def test_a_saved_config_takes_nothing_from_a_preset_and_a_newer_one_is_refused(load):
    start = 'recipe = "ppo"\nenv = "Acrobot-v1"\n'
    assert load(start).gae_lambda == 0.94
    assert load(f"format = 1\n{start}").gae_lambda == 0.95
    with pytest.raises(ConfigError, match="upgrade rlweave"):
        load(f"format = 99\n{start}later_option = 1")


def test_a_users_own_config_is_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match="RunConfig is no stock recipe's"):
        save_config(RunConfig(env="CartPole-v1"), tmp_path / "config.toml")


@pytest.mark.parametrize(
    ("recipe", "changes", "wanted"),
    [
        ("ppo", {}, False),
        ("ppo", {"max_env_steps": 10**6}, True),
        ("ppo", {"max_env_steps": 10**6, "max_train_iters": 100}, False),
        ("dqn", {}, True),
        ("sac", {}, True),
        ("sac", {"max_env_steps": 2_000}, False),
        ("sac", {"max_env_steps": None}, True),
        ("sac", {"device": "cuda"}, False),
        ("sac", {"compile": False}, False),
        ("iql", {}, True),
    ],
)
def test_it_compiles_where_the_planned_updates_repay_it(recipe, changes, wanted):
    config = RECIPES[recipe].config(env="").merged(changes)
    assert with_compile_decided(config).compile is (wanted and HAS_ACCEL)


@pytest.mark.parametrize(("name", "value"), [("CXX", "no-such-compiler"), ("WORLD_SIZE", "2")])
def test_it_does_not_compile_where_it_cannot(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert with_compile_decided(RECIPES["sac"].config(env="")).compile is False


def test_the_schedules_follow_a_limit_of_updates_where_there_is_none_of_steps(tmp_path):
    line = "train dqn --env CartPole-v1 --max-env-steps 400 --random-steps 64 --log-env-steps 8"
    small = "--policy.hidden-sizes 8 --collect-steps 8 --updates 1 --prioritized"
    assert main([*line.split(), *small.split(), "--run-dir", str(tmp_path)]) == 0
    done = logged(tmp_path)[-1]["train_iter"]
    assert main(["resume", str(tmp_path), "--max-train-iters", str(2 * done)]) == 0
    row = next(row for row in logged(tmp_path) if row["train_iter"] == done + 1)
    assert row["schedule/learning_rate"] == pytest.approx(1e-3 * (1 + 0.05) / 2)
    assert row["schedule/epsilon"] == pytest.approx(0.05)


def test_the_decision_is_written_down_and_the_schedules_follow_the_runs_length(tmp_path):
    line = "train dqn --env CartPole-v1 --max-env-steps 400 --random-steps 64 --log-env-steps 8"
    assert main([*line.split(), "--policy.hidden-sizes", "8", "--run-dir", str(tmp_path)]) == 0
    assert load_config(tmp_path / "config.toml").compile is False
    rows = {row["env_step"]: row for row in logged(tmp_path)}
    assert rows[72]["schedule/epsilon"] == pytest.approx(1 - 0.95 * 64 / 120)
    assert rows[200]["schedule/learning_rate"] == pytest.approx(1e-3 * (1 + 0.05) / 2)
