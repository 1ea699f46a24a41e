"""Opening a run folder runs no code that came with it. Each payload only touches a file."""

# ruff: noqa: F811
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlweave.framework import ConfigError
from rlweave.recipes import load_config, save_config
from rlweave.runs.trust import require_trust
from tests.cli.conftest import TINY_PPO, cli  # noqa: F401
from tests.runs import RLWEAVE, tiny_config, train

TOUCH = "open('MARKER', 'w').close()\n"
LAB = """
import gymnasium as gym
class Same(gym.Wrapper): pass
def wrap(env): return env
def fell(step): return False
from os import abort, makedirs
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    config = tiny_config("ppo", max_env_steps=26, snapshots=True)
    return train(config, tmp_path_factory.mktemp("original") / "run")


@pytest.fixture
def received(cli, original):
    """Makes a run whose config has these changes, with a module in it and one of the user's."""

    def make(place="theirs", **changes):
        folder = shutil.copytree(original, Path(place))
        (folder / "helper.py").write_text(TOUCH + LAB)
        Path("own_lab.py").write_text(LAB)
        save_config(load_config(folder / "config.toml").merged(changes), folder / "config.toml")
        return folder

    yield make
    for name in ("theirs", "theirs.helper", "own_lab", "helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} theirs" for command in ("eval", "resume", "describe", "demos")),
        *(f"{c} --config theirs/config.toml" for c in ("train", "sweep", "script", "describe")),
    ],
)
def test_row_33_no_command_imports_a_module_from_the_folder(cli, received, line):
    received(env="theirs.helper:CartPole-v1")
    error = cli(*line.split(), code=2).err
    assert "theirs.helper:CartPole-v1" in error and "--trust-code" in error
    assert not Path("MARKER").exists()


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"wrappers": [f"builtins:getattr('x', {TOUCH!r})", "builtins:exec"]}, "builtins:exec"),
        ({"wrappers": ["theirs.helper:Same"]}, "came with a run"),
        ({"wrappers": ["theirs.helper.Same"]}, "came with a run"),
        ({"wrappers": ["own_lab:wrap"]}, "not a Gymnasium wrapper class"),
        ({"wrappers": ["own_lab:gym.make"]}, "not a Gymnasium wrapper class"),
        ({"wrappers": ["own_lab:Same(hook='os:getcwd')"]}, "names code"),
        ({"env": "this:CartPole-v1"}, "not a module of environments"),
        ({"env": "rlweave.__main__:CartPole-v1"}, "not a module of environments"),
        ({"env_kwargs": {"env_id": "theirs.helper:A-v0"}}, "came with a run"),
        ({"env_kwargs": {"a": [{"b": "os.getcwd"}]}}, "names code"),
        ({"env_kwargs": {"model": "theirs/policies/latest.pt"}}, "came with a run"),
    ],
)
def test_row_33_the_refusal_shows_what_would_run(cli, received, changes, shown):
    assert shown in cli("eval", received(**changes), code=2).err
    assert not Path("MARKER").exists()


@pytest.mark.parametrize(
    ("rule", "is_allowed"),
    {
        "own_lab:fell": True,
        "rlweave.envs.failures:terminated": True,
        "theirs.helper:fell": False,
        "own_lab:abort": False,
        "own_lab:makedirs": False,
        "rlweave.cli:main": False,
    }.items(),
)
def test_row_33_failure_rules(cli, received, rule, is_allowed):
    save_config(tiny_config("safe-sac", failure=rule), received() / "config.toml")
    assert (
        "--trust-code" in cli("describe", "theirs", code=2 * (not is_allowed)).err
    ) != is_allowed
    assert not Path("MARKER").exists()


def test_row_33_a_module_beside_a_sweeps_runs_or_in_another_run_came_with_them(cli, received):
    run = received("sweep/setting-1/seed-0", env="sweep.shared:CartPole-v1")
    Path("sweep/shared.py").write_text(TOUCH)
    cli("eval", run, code=2)
    received()
    cli("eval", received("other", env="theirs.helper:CartPole-v1"), code=2)
    assert not Path("MARKER").exists()


def test_row_33_a_config_that_hides_its_format_is_still_a_runs(cli, received):
    file = received(wrappers=["theirs.helper:Same"]) / "config.toml"
    file.with_name("a.toml").write_text(file.read_text().partition("\n")[2])
    assert "--trust-code" in cli("train", "--config", "theirs/a.toml", code=2).err


def test_row_33_inside_the_folder_none_of_its_files_is_imported(cli, received, monkeypatch):
    monkeypatch.chdir(received(wrappers=["helper:Same"]))
    assert "came with a run" in cli("eval", ".", code=2).err
    for name in ("numpy", "tyro", "dill", "optree"):  # the last two are imports that torch tries
        Path(f"{name}.py").write_text(TOUCH)
    done = subprocess.run([*RLWEAVE, "eval", ".", "--wrappers"], capture_output=True, text=True)
    assert "mean return" in done.stdout, done.stderr
    assert not Path("MARKER").exists()


def test_row_33_a_strangers_cluster_needs_trust(cli):
    config = tiny_config("ppo", workers=1, ray_address="cluster.invalid:6379")
    with pytest.raises(ConfigError, match=r"cluster\.invalid"):
        require_trust(config, config, Path("run"), is_trusted=False, uses_ray=True)


def test_row_33_the_users_own_code_and_trusted_code_run(cli, received):
    changes = {"env": "own_lab:CartPole-v1", "wrappers": ["own_lab:Same", "TimeLimit(3)"]}
    assert "mean return 3.00" in cli("eval", received("plain", **changes)).out
    cli("eval", "plain", "--wrappers", "own_lab:wrap")
    Path("mine.toml").write_text('wrappers = ["own_lab:wrap"]')
    cli("train", *TINY_PPO, "--config", "mine.toml", "--run-dir", "mine")
    cli("resume", "mine", code=2)
    cli("resume", "mine", "--trust-code")
    cli("eval", received(wrappers=["theirs.helper:Same"]), "--trust-code")
    assert Path("MARKER").exists()
