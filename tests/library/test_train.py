"""`rlweave.train` and the run that it returns."""

import contextlib
import inspect
import json
import logging
import os
import pydoc
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import rlweave
from rlweave import framework, middleware, open_run, policies, recipes, train
from rlweave.data import load_demonstrations
from rlweave.framework import ConfigError, RlweaveWarning, WiringError
from rlweave.recipes import RECIPES, preset_config
from tests.library.shop import FLAGS, TINY, Shop, clipped, small_shop, unannotated
from tests.runs import assert_same_run

HOME = "tests.library.shop"


def notebooks_class():
    class Kiosk(Shop):
        pass

    return Kiosk


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (
            {"env": "Acrobot-v1", "env_kwargs": {"max_episode_steps": 9}},
            "--env Acrobot-v1 --env-kwargs max_episode_steps=9",
        ),
        ({"env": Shop, "env_kwargs": {"price": 3.0}}, f"--env {HOME}:Shop --env-kwargs price=3.0"),
        ({"env": small_shop, "edit": clipped}, f"--env {HOME}:small_shop --edit {HOME}:clipped"),
    ],
)
def test_it_equals_the_commands_run_and_each_opens_the_others(cli, given, words):
    run = train("ppo", **given, **TINY, run_dir="python")
    cli("train", "ppo", *words.split(), *FLAGS, "--run-dir", "command")
    assert_same_run(run.path, Path("command"))
    files = [{x.relative_to(top) for x in Path(top).rglob("*")} for top in ("python", "command")]
    assert files[0] == files[1]
    assert Path("python/config.toml").read_text() == Path("command/config.toml").read_text()
    assert json.loads(cli("eval", "python", "--json").out) == open_run("command").evaluate()
    cli("resume", "python", "--max-env-steps", "160")
    assert open_run("command").resume(max_env_steps=160).metrics()["env_step"].max() == 160
    assert_same_run(run.path, Path("command"))


def test_a_recipe_or_a_config_serves_as_its_name(cli):
    named = train("ppo", env=Shop, **TINY)
    assert named.path == Path("runs/ppo-tests.library.shop-Shop-seed0")
    assert_same_run(named.path, train(RECIPES["ppo"], env=Shop, **TINY).path)
    assert_same_run(named.path, train(preset_config("ppo", "Any-v0"), env=Shop, **TINY).path)
    assert_same_run(named.path, train(config=named).path)


def test_what_cannot_be_imported_is_refused_by_name_until_it_is_given(cli):
    given = {"env": notebooks_class(), "edit": lambda task: clipped(task)}
    settings = TINY | {"decay_to": 1}
    run = train("ppo", **given, **settings, env_workers=1)
    assert run.path == Path("runs/ppo-Kiosk-seed0") and run.policy.act([0]) in range(3)
    assert "the env Kiosk was given in Python" in cli("eval", run.path, code=2).err
    assert "open_run(path, edit=…)" in cli("resume", run.path, code=2).err
    assert (
        json.loads(cli("eval", run.path, "--env", f"{HOME}:Shop", "--json").out) == run.evaluate()
    )
    for command in ("diagnose", "plot"):
        cli(command, run.path)
    with pytest.raises(ConfigError, match="the run's env is <Kiosk>, and not"):
        open_run(run, env=Shop)
    open_run(run, **given).resume(max_env_steps=160)
    whole = train("ppo", **given, **settings | {"max_env_steps": 160}, env_workers=1)
    assert_same_run(run.path, whole.path)
    assert whole.metrics()["train/value"].abs().max() <= 0.5 / (1 - 0.9)  # so it was clipped
    with pytest.warns(RlweaveWarning, match="<lambda> has changed since"):
        open_run(run, env=given["env"], edit=lambda task: None).resume(max_env_steps=192)


def test_a_runs_config_calls_only_what_is_plainly_an_environment_or_an_edit(cli):
    run = train("ppo", env=unannotated, **TINY)
    assert run.evaluate()["lengths"] == [6] * 10
    assert "function annotated to return one" in cli("eval", run.path, code=2).err
    assert open_run(run, env=unannotated).evaluate() == open_run(run, trust_code=True).evaluate()
    file = train("ppo", env=Shop, edit=clipped, **TINY).path / "config.toml"
    file.write_text(file.read_text().replace(f"{HOME}:clipped", "shutil:rmtree"))
    assert "edit 'shutil:rmtree'" in cli("resume", file.parent, code=2).err


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"env": Shop()}, ConfigError, "give its class"),
        ({"env": Shop, "max_env_step": 9}, ConfigError, "did you mean 'max_env_steps'"),
        ({"env": Shop, "gamma": 0.9}, ConfigError, "did you mean 'policy.gamma'"),
        ({"env": f"{HOME}:Shopp"}, ConfigError, "module:Class"),
        ({"env": Shop, "edit": 3}, ConfigError, "edit must be"),
        ({"env": Shop, "edit": lambda task: task.remove("gae")}, WiringError, "has no 'gae'"),
        ({"env": Shop, "edit": lambda task: task.remove("gae_estimator")}, WiringError, "reads"),
    ],
)
def test_bad_input_raises_and_leaves_no_folder(cli, keywords, error, words):
    with pytest.raises(error, match=words):
        train("ppo", **keywords)
    assert not list(Path().iterdir())


def process_state():
    root = logging.getLogger()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    streams = sys.stdout, sys.stderr, root.level, list(root.handlers)
    return torch.get_num_threads(), list(sys.path), dict(os.environ), handlers, generators, streams


def test_the_process_is_left_as_it_was_found(cli, capfd, request):
    train("ppo", env=Shop, **TINY).plot()  # libraries set variables of their own as they load
    torch.set_num_threads(2)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    before, _ = process_state(), capfd.readouterr()
    run = train("ppo", env="CartPole-v1", **TINY, quiet=True).resume(max_env_steps=128, quiet=True)
    assert capfd.readouterr() == ("", "")
    run.evaluate(episodes=1, video="a.gif"), run.policy, run.plot(), rlweave.compare(run)
    with pytest.raises(ConfigError):
        train("ppo", env="Nothing-v0")
    assert process_state() == before


def test_an_interrupted_call_keeps_its_run(cli, capfd):
    def interrupt(ctx):
        if ctx.iteration == 1 and not Path("once").exists():
            Path("once").touch()
            signal.raise_signal(signal.SIGINT)

    def edit(task):
        task.insert(interrupt, after="collector")

    with pytest.raises(KeyboardInterrupt):
        train("ppo", env=Shop, edit=edit, **TINY, run_dir="cut")
    assert "rlweave.open_run('cut', edit=…).resume()" in capfd.readouterr().err
    resumed = open_run("cut", edit=edit).resume()
    assert_same_run(resumed.path, train("ppo", env=Shop, edit=edit, **TINY).path)


def test_it_trains_in_a_thread(cli):
    thread = threading.Thread(target=train, args=["ppo"], kwargs={"env": Shop, **TINY})
    thread.start()
    thread.join()
    assert len(list(Path("runs").glob("*/policies/latest.pt"))) == 1


def test_a_policy_in_memory_starts_a_run_and_is_kept_in_it(cli):
    start = policies.PPOPolicy(Shop.observation_space, Shop.action_space, hidden_sizes=(3,), seed=5)
    run = train("ppo", env=Shop, init_from=start, max_env_steps=0)
    again = train(config=run, run_dir=run, overwrite=True)
    assert torch.equal(again.policy.actor[0].weight, start.actor[0].weight)
    assert run.config.policy.hidden_sizes == (3,) and (run.path / "given/policy.pt").is_file()


def test_a_finished_run_is_recorded_without_snapshots(cli):
    run = train("ppo", env=Shop, **TINY)
    shown = load_demonstrations(run.demos(episodes=6))
    assert shown.lengths.tolist() == [6] * 6
    assert (shown.ranks.argsort(stable=True) == shown.returns.argsort(stable=True)).all()


def test_a_figure_takes_names_a_title_a_size_and_logarithmic_axes(cli):
    one, two, three = (train("ppo", env=Shop, **TINY, seed=seed) for seed in range(3))
    figure = rlweave.plot(
        {"$a_b$": [one, two]}, f"c={three.path}", title="T", size=(5, 3), log="both"
    )
    (axes,) = figure.axes
    assert [x.get_text() for x in axes.get_legend().texts] == ["$a_b$ (2 runs)", "c (1 run)"]
    assert (figure.get_suptitle(), figure.get_size_inches().tolist()) == ("T", [5, 3])
    assert axes.get_xscale() == "log" and axes.get_yscale() in ("log", "symlog")
    assert figure._repr_png_().startswith(b"\x89PNG") and axes.get_xlim()[0] > 0
    assert not any("mathdefault" in x.get_text() for x in axes.get_xticklabels())
    cli("plot", f"mine={one.path}", "--title", "T", "--size", "5", "3", "--log", "x")
    assert "a width and a height" in cli("plot", "runs", "--size", "800", "600", code=2).err


def test_sweep_and_compare_return_what_json_prints(cli):
    kiosk = notebooks_class()
    swept = rlweave.sweep(
        "ppo", env=kiosk, search={"policy": {"gamma": [0.5, 0.9]}}, seeds=1, **TINY
    )
    (study,) = swept["studies"]
    assert sorted(x["values"]["policy.gamma"] for x in study["settings"]) == [0.5, 0.9]
    assert {x["status"] for x in study["settings"]} == {"finished"}
    assert rlweave.runs.resume_sweep(swept["folder"], env=kiosk) == swept
    assert "the env Kiosk" in cli("resume", swept["folder"], code=2).err
    compared = rlweave.compare(swept["folder"], env=kiosk, episodes=2)
    assert len(compared["groups"]) == 2 and "IQM" in str(compared) and compared.figure.axes
    printed = cli("sweep", "ppo", "--env", f"{HOME}:Shop", *FLAGS, "--seeds", "1", "--json").out
    (own,) = json.loads(printed)["studies"]
    assert own["settings"][0]["iqm"] in [x["iqm"] for x in study["settings"]]
    assert rlweave.compare(own["folder"]) == json.loads(cli("compare", own["folder"], "--json").out)


def test_a_script_applies_the_edit(cli):
    words = "ppo", "--env", f"{HOME}:Shop", "--edit", f"{HOME}:clipped", *FLAGS
    source = cli("script", *words, "--run-dir", "scripted").out
    exec(source, {"__name__": "__main__"})
    assert_same_run(Path("scripted"), train("ppo", env=Shop, edit=clipped, **TINY).path)


def test_help_lists_a_policys_options_with_their_meaning():
    for name in (name for name in policies.__all__ if name.endswith("Policy") and name != "Policy"):
        stem = name.removesuffix("Policy").removesuffix("ed")
        kind, options = getattr(policies, name), getattr(policies, f"{stem}Options")()
        text = pydoc.render_doc(kind, renderer=pydoc.plaintext)
        assert [x for x in (*options.to_dict(), "seed", "compile") if f" {x}: " not in text] == []
    assert "gamma: The discount. Default: `0.99`." in policies.SACPolicy.__doc__


@pytest.mark.parametrize(
    "package", [framework, middleware, policies, rlweave.runs, rlweave.data, rlweave.envs, recipes]
)
def test_a_functions_docstring_names_each_of_its_options(package):
    missing = []
    for name in package.__all__:
        with contextlib.suppress(TypeError, ValueError):
            if inspect.isfunction(function := getattr(package, name)):
                own = inspect.signature(function).parameters.values()
                names = [x.name for x in own if x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD)]
                missing += [f"{name}({x})" for x in names if x not in (function.__doc__ or "")]
    assert missing == []
