"""`rlweave new`, and what its forks can do."""

# ruff: noqa: F811
import ast
import json
import os
import re
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from rlweave import load_policy
from rlweave.framework import CheckpointError
from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.recipes import RECIPES, preset_config
from rlweave.runs.forks.new import forkable
from tests.forks import EDITS, edit, fork, only, tiny_flags  # noqa: F401
from tests.policies.cases import NEEDS_ACCEL
from tests.policies.test_export import session_of
from tests.runs import ONLINE, assert_same_run, differences, tiny_config, train

FORKABLE = forkable()


def weights(folder):
    return load_policy(folder).weights()


@pytest.mark.parametrize("base", FORKABLE)
def test_an_unedited_fork_is_its_base_bit_for_bit(cli, fork, base):
    name, limit = fork(base), {} if base not in ONLINE else {"max_env_steps": 160}
    cli("train", *tiny_flags(name, base, **limit), "--run-dir", "forked")
    assert_same_run(Path("forked"), train(tiny_config(base, **limit), Path("stock")))
    loaded = load_policy("forked")
    assert type(loaded["agent"] if base == "mappo" else loaded).__module__ == name
    for preset in RECIPES[base].presets:
        own, stock = (preset_config(x, "Any-v0", preset=preset) for x in (f"{name}:recipe", base))
        assert own.to_dict() == stock.to_dict()


@pytest.mark.parametrize("base", EDITS)
def test_an_edited_fork_trains_resumes_exactly_and_evaluates(cli, fork, base):
    flags = tiny_flags(fork(base, is_edited=True), base, max_env_steps=240)
    cli("train", *flags, "--run-dir", "whole")
    cli("train", *flags, "--run-dir", "parts", "--max-env-steps", 110)
    assert "warning" not in cli("resume", "parts", "--max-env-steps", 240).err
    assert_same_run(Path("whole"), Path("parts"))
    stock = train(tiny_config(base, max_env_steps=240), Path("stock"))
    assert differences(weights("whole"), weights(stock))
    assert len(json.loads(cli("eval", "whole", "--episodes", 2, "--json").out)["returns"]) == 2


@pytest.mark.parametrize("base", only("td3"))
def test_an_edited_fork_exports(cli, fork, base):
    flags = tiny_flags(fork(base, is_edited=True), base, max_env_steps=110)
    cli("train", *flags, "--run-dir", "run")
    cli("export", "run")
    policy = load_policy("run")
    rows = np.random.default_rng(0).normal(size=(8, *policy.observation_space.shape))
    (actions,) = session_of("run/policy.onnx").run(None, {"obs": rows.astype(np.float32)})
    np.testing.assert_allclose(actions, [policy.act(row) for row in rows], atol=1e-5)


@pytest.mark.slow
@NEEDS_ACCEL
@pytest.mark.parametrize("base", EDITS)
def test_an_edited_fork_compiles(cli, fork, base):
    flags = tiny_flags(fork(base, is_edited=True), base, max_env_steps=None, max_train_iters=3)
    cli("train", *flags, "--run-dir", "eager")
    graphs = import_module("torch._dynamo.utils").counters["stats"]
    before = graphs["unique_graphs"]
    assert "warning" not in cli("train", *flags, "--run-dir", "compiled", "--compile").err
    assert graphs["unique_graphs"] > before
    for key, eager in weights("eager").items():
        np.testing.assert_allclose(weights("compiled")[key], eager, atol=1e-4, err_msg=key)


def test_a_new_process_resumes_and_loads_a_forks_run(cli, fork, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    flags = tiny_flags(name := fork("sac", is_edited=True), "sac", max_env_steps=160)
    cli("train", *flags, "--run-dir", "whole")
    cli("train", *flags, "--run-dir", "parts", "--max-env-steps", 90)
    code = (
        "import rlweave.cli; p = rlweave.load_policy('whole'); print(type(p), p.act([1, 0, 0]));"
        "rlweave.cli.main(['resume', 'parts', '--max-env-steps', '160'])"
    )
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    action = load_policy("whole").act([1, 0, 0])
    assert done.stdout.startswith(f"<class '{name}.SACPolicy'> {action}\n"), done.stderr
    assert_same_run(Path("whole"), Path("parts"))


def test_a_fork_records_demos_and_prints_as_a_script(cli, fork):
    name = fork("ppo", is_edited=True)
    flags = tiny_flags(name, "ppo", max_env_steps=52, snapshots=True)
    cli("train", *flags, "--run-dir", "run")
    assert "1 episodes" in cli("demos", "run", "--episodes", 1).out
    assert "gae_estimator" in cli("describe", "run").out
    source = cli("script", *flags, "--run-dir", "scripted").out
    assert f"from {name} import PPOConfig, PPOOptions, PPOPolicy" in source
    exec(source, {"__name__": "__main__"})
    assert not differences(weights("scripted"), weights("run"))


def test_a_new_option_is_a_flag_and_is_kept_with_the_policy(cli, fork):
    name = fork("dqn")
    edit(
        f"{name}.py",
        "    double: bool",
        '    shrink: float = 1.0\n    """Scales it."""\n    double: bool',
    )
    assert "Scales it." in cli("train", f"{name}:recipe", "--help").out
    flags = *tiny_flags(name, "dqn", max_env_steps=90), "--policy.shrink", 0.5
    cli("train", *flags, "--run-dir", "run")
    assert load_policy("run").options.shrink == 0.5


def test_the_commands_build_the_recipe_for_a_network_that_it_hands_in(cli, fork):
    name = fork("dqn")
    edit(f"{name}.py", "Policy, **config", "Policy, encoder=nn.Linear(4, 5), **config")
    cli("train", *tiny_flags(name, "dqn", max_env_steps=90), "--run-dir", "run")
    assert read_last_checkpoint(Path("run"))["objects"]["policy"]["critic.0.weight"].shape == (5, 4)
    assert "mean return" in cli("eval", "run", "--episodes", 1).out
    assert "mean return" in cli("eval", "run/policies/latest.pt", "--env", "CartPole-v1").out


def test_a_network_that_the_class_makes_needs_no_recipe_but_an_argument_does(cli, fork):
    name = fork("dqn")
    edit(f"{name}.py", "self.make_encoder(encoder)", "self.make_encoder(nn.Linear(4, 5))")
    cli("train", *tiny_flags(name, "dqn", max_env_steps=90), "--run-dir", "run")
    assert load_policy("run").critic[0].weight.shape == (5, 4)
    edit(
        f"{name}.py",
        "        **options: Any,",
        "        scale: float = 1.0,\n        **options: Any,",
    )
    edit(f"{name}.py", "Policy, **config", "Policy, scale=3.0, **config")
    cli("train", *tiny_flags(name, "dqn", max_env_steps=90), "--run-dir", "scaled")
    with pytest.raises(CheckpointError, match="into=policy"):
        load_policy("scaled")


def test_the_tutorials_edit_fits_the_fork(fork):
    page = (Path(__file__).parents[2] / "docs/tutorial.md").read_text(encoding="utf-8")
    old, new = re.search(r"```diff\n-(.*)\n\+(.*)\n", page).groups()
    edit(file := Path(f"{fork('ppo')}.py"), old, new)
    loss = runpy.run_path(file)["ppo_loss"]
    assert loss(torch.tensor([3.0]), torch.tensor([2.0]), 0.2) == -6


def test_the_files_are_clean_and_whole_and_import_only_public_names(fork):
    texts = {base: Path(f"{fork(base)}.py").read_text(encoding="utf-8") for base in FORKABLE}
    assert {*EDITS} <= texts.keys()
    for base in ("td3", "sac"):
        for step in ("critic_optimizer.minimize(", "actor_optimizer.minimize(", "def td_loss("):
            assert step in texts[base]
    for file in Path().glob("*.py"):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rlweave"):
                assert {x.name for x in node.names} <= {*import_module(node.module).__all__}
    rules = "--select=E,F,W,I,B,UP,SIM,C4,RUF", "--ignore=RUF001,RUF002,RUF003", "--line-length=100"
    for words in (["check"], ["check", *rules], ["format", "--diff", rules[-1]]):
        command = [sys.executable, "-m", "ruff", *words, "--isolated"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def test_the_test_file_passes(fork, tmp_path):
    name = fork("ppo")
    sys.path.append(str(tmp_path))
    tests = runpy.run_path(f"test_{name}.py")
    tests["test_it_trains_and_resumes_exactly"](tmp_path)
    tests["test_it_learns_to_act_on_what_it_sees"]()


@pytest.mark.slow
def test_every_test_file_passes_under_pytest(fork, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    files = [f"test_{fork(base)}.py" for base in FORKABLE]
    done = subprocess.run([sys.executable, "-m", "pytest", *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("name", "base", "shown"),
    [
        *((name, "sac", "cannot be imported") for name in ("my-sac", "2sac", "class", "a/b", "")),
        ("__main__", "sac", "cannot be imported"),
        ("random", "sac", "Python has a module called random"),
        ("torch", "sac", "`import torch` already finds"),
        ("lab", "sac", "`import lab` already finds"),
        ("old", "sac", "old.py exists already"),
        ("tested", "sac", "test_tested.py exists already"),
        ("link", "sac", "link.py exists already"),
        ("mine", "sacc", "did you mean 'sac'?"),
        (
            "mine",
            "ppo-rnd",
            "joins several policies or learners; start from one of pg, ppo, dqn, td3, sac",
        ),
    ],
)
def test_a_refusal_writes_nothing(cli, name, base, shown):
    Path("lab").mkdir()
    Path("link.py").symlink_to("nowhere.py")
    for file in ("old.py", "test_tested.py"):
        Path(file).write_text("kept")
    before = sorted(Path().iterdir())
    assert shown in cli("new", name, "--from", base, code=2).err
    assert sorted(Path().iterdir()) == before
    assert Path("old.py").read_text() == Path("test_tested.py").read_text() == "kept"
