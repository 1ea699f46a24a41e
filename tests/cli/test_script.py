"""`rlweave describe` and `rlweave script`."""

import ast
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

from rlweave.recipes import RECIPES, preset_config, save_config
from rlweave.runs.forks.script import script
from tests.cli.test_train import logged, same_weights
from tests.runs import ONLINE, tiny_config


def tiny_flags(recipe, folder, **changes):
    save_config(tiny_config(recipe, **changes), file := folder / "tiny.toml")
    return ["--config", file]


@pytest.mark.parametrize("recipe", ONLINE)
def test_the_script_trains_as_the_command_does(cli, recipe, tmp_path_factory):
    changes = {"max_env_steps": 160, "reward_clip": 0.5, "eval_env_steps": 90, "seed": 3}
    clips = recipe not in ("sac-her", "distill")  # which refuse to
    changes |= {} if clips else {"reward_clip": None}
    flags = tiny_flags(recipe, tmp_path_factory.mktemp("config"), **changes)
    source = cli("script", recipe, *flags, "--run-dir", "scripted").out
    assert not list(Path().iterdir())
    for call in ("collector(", "trainer(", "evaluator(", "logger(", *["reward_clipper("] * clips):
        assert call in source
    Path("train.py").write_text(source, encoding="utf-8")
    runpy.run_path("train.py", run_name="__main__")
    cli("train", recipe, *flags, "--run-dir", "trained")
    assert logged("scripted") == logged("trained")
    assert logged("trained")[-1]["train_iter"] > 0
    assert same_weights("scripted", "trained")


def test_only_settings_that_differ_are_written(cli):
    source = cli(
        "script", "sac", "--preset", "none", "--env", "Pendulum-v1", "--updates", 3, "--no-compile"
    ).out
    assert (
        'CONFIG = SACConfig(\n    env="Pendulum-v1",\n    compile=False,\n    updates=3,\n)'
        in source
    )


def test_users_text_stays_text():
    text = 'a\'"""\\n\n{config.decay()} é\u2028'
    keywords = {text: [text, None, float("inf"), {"x": True}], "path": "C:\\new"}
    config = preset_config("pg", text).merged(
        {"env_kwargs": keywords, "wrappers": [text], "compile": False}
    )
    made = {"__name__": "script"}
    exec(script(config, Path(text)), made)
    assert (made["CONFIG"], made["RUN_DIR"]) == (config, Path(text))


@pytest.mark.parametrize("recipe", ONLINE)
def test_describe_shows_the_tree_and_makes_no_folder(cli, recipe):
    dataset = getattr(tiny_config(recipe), "dataset", None)
    tree = cli("describe", recipe, *(["--dataset", dataset] if dataset else [])).out
    assert re.match(r"Task\(\w+Context\)\n", tree)
    assert tree.index("inferencer") < tree.index("reads train_data") < tree.index("checkpointer")
    assert not list(Path().iterdir())


def test_describe_follows_flags_and_needs_no_gpu(cli):
    tree = cli(
        "describe", "dqn", "--updates", 5, "--eval-env-steps", "None", "--device", "cuda"
    ).out
    assert "repeat(times=5)" in tree
    assert "evaluator" not in tree


def test_describe_reads_a_run_and_leaves_it_alone(cli, trained):
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    assert "collector(steps=16)" in cli("describe", trained).out
    assert {path: path.stat().st_mtime_ns for path in trained.rglob("*")} == before


def test_a_recipes_name_beats_a_folders(cli):
    Path("ppo").mkdir()
    assert "gae_estimator" in cli("describe", "ppo").out
    assert "no config.toml in ppo" in cli("describe", "./ppo", code=2).err


@pytest.mark.parametrize("command", ["describe", "script"])
def test_bad_input(cli, command):
    assert "did you mean 'ppo'?" in cli(command, "ppp", code=2).err
    result = cli(command, "dqn", "--env", "Pendulum-v1", code=2)
    assert "Discrete" in result.err
    assert not result.out


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_script_imports_only_public_names(recipe):
    for node in ast.parse(script(tiny_config(recipe), Path("run"))).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rlweave"):
            assert {alias.name for alias in node.names} <= {*import_module(node.module).__all__}
