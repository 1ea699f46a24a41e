"""A user's recipe by `module:name`: its flags, presets, faults and source, and whose code runs."""

# ruff: noqa: F811
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest

from rlweave import load_policy
from rlweave.framework import CheckpointError, ConfigError, RlweaveWarning, read_file, write_file
from rlweave.recipes import load_config, preset_config, save_config
from rlweave.runs.plots.curves import find_runs, grouped
from tests.forks import edit, forget, fork  # noqa: F401

LAB = '''\
"""A lab's own PPO."""
from dataclasses import dataclass
from rlweave.policies import PPOPolicy
from rlweave.recipes import RECIPES, PPOConfig, Recipe, collecting, reporting, rollout_updates
from rlweave import OnlineRLContext, Task

class LabPolicy(PPOPolicy):
    pass

@dataclass(frozen=True, kw_only=True)
class LabConfig(PPOConfig):
    resets: int = 0
    """How often to start again."""
    hook: str = ""

def build(config, run_dir):
    env = config.make_env()
    policy = LabPolicy(env.observation_space, env.action_space, **config.policy_keywords())
    steps = collecting(config, policy, env, steps=8), *rollout_updates(config, policy)
    return Task(OnlineRLContext()).use(*steps, *reporting(config, policy, run_dir))

TINY = {"max_env_steps": 16, "num_envs": 1, "epochs": 1, "eval_episodes": 1, "snapshots": True}
presets = {"CartPole-*": {"resets": 1}, "CartPole-v1": TINY, "odd": {"reset": 2}}
recipe = Recipe(LabConfig, build, "CartPole-v1", presets)
borrowed = Recipe(PPOConfig, build, "CartPole-v1", presets)
'''
TOUCH = "\nopen('MARKER', 'w').close()\n"
TRAIN = "train", "lab:recipe", "--env", "CartPole-v1"


@pytest.fixture
def lab(fork):
    Path("lab.py").write_text(LAB)
    return Path("lab.py")


def test_its_config_gives_the_flags_and_its_presets_the_defaults(cli, lab):
    shown = cli(*TRAIN, "--help").out
    assert "A lab's own PPO." in shown and "How often to start again." in shown
    cli(*TRAIN, "--resets", 3)
    config = load_config("runs/lab-CartPole-v1-seed0/config.toml")
    assert config == preset_config("lab:recipe", "CartPole-v1").merged(
        {"resets": 3, "compile": False}
    )
    assert (type(config), config.max_env_steps) == (import_module("lab").LabConfig, 16)
    assert preset_config("lab:recipe", "CartPole-v0").resets == 1
    error = cli(*TRAIN, "--preset", "odd", code=2).err
    assert "the preset 'odd' of lab:recipe: unknown option 'reset'" in error
    Path("own.toml").write_text('recipe = "lab:recipe"\nenv = "CartPole-v1"\nresets = 2')
    assert "collector(steps=8)" in cli("describe", "--config", "own.toml").out


def test_a_recipe_that_shares_a_config_class_keeps_its_own_pipeline(cli, lab):
    assert "Passes through each rollout." in cli("train", "lab:borrowed", "--help").out
    cli("train", "lab:borrowed", "--env", "CartPole-v1", "--run-dir", "run")
    assert 'recipe = "lab:borrowed"' in Path("run/config.toml").read_text()
    assert "collector(steps=8)" in cli("describe", "run").out
    assert "CONFIG = PPOConfig(" in cli("script", "lab:borrowed").out
    cli("resume", "run", "--max-env-steps", 24)


def test_an_installed_package_adds_a_recipe_but_replaces_none(cli, lab, monkeypatch):
    (about := Path("site/lab-1.0.dist-info")).mkdir(parents=True)
    (about / "METADATA").write_text("Name: lab\nVersion: 1.0\n")
    entries = "[rlweave.recipes]\nlab-ppo = lab:recipe\nppo = lab:recipe\n"
    (about / "entry_points.txt").write_text(entries)
    lab.rename("site/lab.py")
    monkeypatch.syspath_prepend(Path("site").absolute())
    assert "lab-ppo" in cli("train", "--help").out
    assert "did you mean 'lab-ppo'?" in cli("train", "lab-pp", code=2).err
    assert "collector(steps=128)" in cli("describe", "ppo").out
    cli("train", "lab-ppo", "--env", "CartPole-v1")
    cli("resume", run := Path("runs/lab-ppo-CartPole-v1-seed0"), "--max-env-steps", 24)
    assert (run / "source/lab.py.txt").read_text() == LAB


@pytest.mark.parametrize(
    ("old", "new", "line", "shown"),
    [
        ("class LabPolicy(PPOPolicy):", "class LabPolicy(PPOPolicy)", 7, "SyntaxError"),
        ("from dataclasses", "from dataklasses", 2, "No module named 'dataklasses'"),
        ("import PPOPolicy", "import PPOPolice", 3, "ImportError"),
        ("recipe = Recipe(", "recipe = (", 24, "recipe is a tuple, not a Recipe"),
        ("Recipe(LabConfig, build", "Recipe(build, LabConfig", 24, "a recipe's config is a class"),
        ("env = config.make_env()", "env = 1 / 0", 17, "ZeroDivisionError"),
        ("env = config.make_env()", "env = __import__('json').loads('')", 17, "JSONDecodeError"),
        ("steps=8)", "steps=-8)", 19, "steps must be"),
        ("return Task(", "Task(", 16, "build must return a Task, not NoneType"),
        ("(config, run_dir):", "(config):", 16, "build must take two arguments"),
        ("@dataclass(frozen=True, kw_only=True)", "", 24, "put @dataclass("),
        ("resets: int = 0", "resets: int", 24, "a valid default for each setting"),
        ("resets: int = 0", "resets: complex = 1j", 24, "LabConfig cannot be saved"),
        ("resets: int = 0", "preset: int = 0", 24, "rename that setting"),
    ],
)
def test_a_fault_is_shown_at_its_line_and_leaves_no_folder(cli, lab, old, new, line, shown):
    edit(lab, old, new)
    error = cli(*TRAIN, code=2).err
    assert f"{lab.absolute()}, line {line}: " in error and shown in error
    assert list(Path().iterdir()) == [lab]


@pytest.mark.parametrize(
    ("name", "shown"),
    {
        "lab:recipee": "lab.py has no 'recipee'; did you mean 'recipe'?",
        "labb:recipe": "there is no module 'labb'",
        "lab.py:recipe": "leave out .py",
        "lab": "module:name",
        "./lab.py": "module:name",
    }.items(),
)
def test_a_wrong_name_is_explained(cli, lab, name, shown):
    assert shown in cli("train", name, "--env", "CartPole-v1", code=2).err


def test_a_setting_cannot_take_a_commands_flag(cli, lab):
    edit(lab, "resets: int = 0", "profile: int = 0")
    assert "--profile is a flag of `rlweave train`" in cli(*TRAIN, code=2).err


def test_a_run_keeps_each_version_of_its_source_and_resume_names_a_change(cli, lab):
    Path("losses.py").write_text("WEIGHT = 1  # é\n", encoding="utf-8")
    edit(lab, "from dataclasses", "from losses import WEIGHT\nfrom dataclasses")
    for run in ("run", "before"):
        cli(*TRAIN, "--run-dir", run)
    assert "warning" not in cli("resume", "run", "--max-env-steps", 24).err
    edit("losses.py", "1", "2")
    with pytest.warns(
        RlweaveWarning, match=r"losses.py has changed.*diff run/source/losses.py.txt"
    ):
        cli("resume", "run", "--max-env-steps", 32)
    assert {x.name: x.read_text(encoding="utf-8") for x in Path("run/source").iterdir()} == {
        "lab.py.txt": lab.read_text(),
        "losses.py.txt": "WEIGHT = 1  # é\n",
        "losses.py.2.txt": "WEIGHT = 2  # é\n",
    }
    cli(*TRAIN, "--run-dir", "run", "--overwrite")
    assert sorted(x.name for x in Path("run/source").iterdir()) == ["lab.py.txt", "losses.py.txt"]

    # Other code is another group in a plot, which needs none of it.
    cli(*TRAIN, "--run-dir", "seed1", "--seed", 1)
    lab.unlink()
    forget(Path.cwd())
    groups = grouped(find_runs([Path()]))
    assert sorted(map(len, groups.values())) == [1, 2]
    assert all(label.startswith("lab:recipe, source=") for label in groups)
    assert "there is no module 'lab'" in cli("eval", "run", code=2).err


@pytest.fixture
def theirs(cli, lab):
    """A received run, with a module of its own."""
    cli(*TRAIN, "--run-dir", "theirs")
    Path("theirs/helper.py").write_text(LAB + TOUCH)
    return Path("theirs")


def rename_policy(file, name):
    write_file(file, "policy", read_file(file, "policy") | {"policy": name})


def test_no_command_imports_a_recipe_from_the_run(cli, theirs, monkeypatch):
    edit(theirs / "config.toml", "lab:recipe", "theirs.helper:recipe")
    for line in (
        *(f"{command} theirs" for command in ("eval", "resume", "describe", "demos", "export")),
        *(f"{command} --config theirs/config.toml" for command in ("train", "sweep", "script")),
    ):
        error = cli(*line.split(), code=2).err
        assert "theirs.helper:recipe" in error and "--trust-code" in error
    cli("plot", theirs, "--metric", "train_iter")
    with pytest.raises(ConfigError, match="came with a run"):
        load_config(theirs / "config.toml")
    assert not Path("MARKER").exists()
    cli("describe", theirs, "--trust-code")
    assert Path("MARKER").exists()


def test_a_folder_that_is_given_as_a_run_is_one_without_its_marks(cli, theirs, monkeypatch):
    Path("bare").mkdir()
    shutil.copy(theirs / "helper.py", "bare")
    Path("bare/config.toml").write_text('recipe = "helper:recipe"\nenv = "CartPole-v1"')
    monkeypatch.chdir("bare")
    for command in ("resume", "describe"):
        assert "came with a run" in cli(command, ".", code=2).err
    assert not Path("MARKER").exists()


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("lab:recipe", "this:recipe", "it is not a recipe"),
        ("lab:recipe", "rlweave.__main__:recipe", "it is not a recipe"),
        ("lab:recipe", "lab:build", "not a Recipe"),
        ('hook = ""', 'hook = "theirs.helper:build"', "names a module that came with a run"),
    ],
)
def test_a_runs_config_names_nothing_but_a_recipe(cli, theirs, old, new, shown):
    edit(theirs / "config.toml", old, new)
    assert shown in cli("resume", theirs, code=2).err


def test_no_policy_class_is_imported_from_the_run(cli, theirs, monkeypatch):
    rename_policy(file := theirs / "policies/latest.pt", "theirs.helper:LabPolicy")
    alone = shutil.copy(file, theirs / "copy.pt")
    for path in (theirs, file, alone):
        with pytest.raises(ConfigError, match="came with a run"):
            load_policy(path)
    for command in ("eval", "export"):
        assert "--trust-code" in cli(command, theirs, code=2).err
    with monkeypatch.context() as inside:
        rename_policy(alone, "helper:LabPolicy")
        inside.chdir(theirs)
        inside.syspath_prepend(Path.cwd())
        with pytest.raises(ConfigError, match="came with a run"):
            load_policy("copy.pt")
    assert not list(Path().rglob("MARKER"))
    assert type(load_policy(theirs, trust_code=True)).__module__ == "theirs.helper"


@pytest.mark.parametrize(
    ("name", "kind", "shown"),
    [
        ("subprocess:Popen", ConfigError, "it is not a policy"),
        ("lab:build", CheckpointError, "no such subclass of Policy"),
        ("lab:LabConfig", CheckpointError, "no such subclass of Policy"),
        ("__main__:Gone", CheckpointError, "into=policy"),
        ("lab:build.<locals>.Inner", CheckpointError, "into=policy"),
        ("gone:LabPolicy", ConfigError, "there is no module 'gone'"),
    ],
)
def test_only_a_subclass_of_policy_is_built(theirs, name, kind, shown):
    rename_policy(theirs / "policies/latest.pt", name)
    with pytest.raises(kind, match=shown):
        load_policy(theirs)


def test_a_config_made_in_python_is_saved_under_its_recipes_name(lab):
    sys.path.append(str(Path.cwd()))
    save_config(config := import_module("lab").LabConfig(env="CartPole-v1", resets=4), "a.toml")
    assert load_config("a.toml") == config
