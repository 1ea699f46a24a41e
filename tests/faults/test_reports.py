"""Rows 64 to 68: a figure is of what it seems, and an error or a profile names the real cause."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, Task
from rlweave.envs import make_env
from rlweave.framework import ConfigError, NonFiniteError, RlweaveWarning, WiringError
from rlweave.middleware import collector, epochs, gae_estimator, trainer
from rlweave.policies import PPOPolicy
from rlweave.runs.comparison import figure
from rlweave.runs.comparison.analysis import compare
from rlweave.runs.plots import curves
from rlweave.runs.plots.learning import draw
from rlweave.runs.sweeps.results import RunResult, Setting
from tests.cli.conftest import TINY_PPO, cli  # noqa: F401
from tests.cli.test_compare import scored
from tests.cli.test_plot import RETURN, groups, write_run

# ruff: noqa: F811


def test_row_64_every_command_says_that_a_fork_has_changed(cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    cli("new", "rescored", "--from", "ppo")
    cli("train", "rescored:recipe", *TINY_PPO[1:], "--snapshots", "--run-dir", "r")
    Path("rescored.py").write_text(Path("rescored.py").read_text() + "EDITED = True\n")
    del sys.modules["rescored"]
    for command in ("eval r --episodes 1", "demos r --episodes 1", "compare r --episodes 1"):
        with pytest.warns(RlweaveWarning, match="rescored.py has changed since .*r last trained"):
            out = cli(*command.split()).out
    assert "note: " in out and "has changed" in out


def test_row_64_an_unfinished_run_is_marked_everywhere_and_ranked_last(cli):
    for name, flags in {"whole": (), "cut": ("--epochs", 1), "won": ("--stop-value", 1)}.items():
        cli("train", *TINY_PPO, *flags, "--seed", len(name), "--run-dir", f"runs/{name}")
    config = Path("runs/cut/config.toml")
    config.write_text(config.read_text().replace("max_env_steps = 128", "max_env_steps = 999"))
    runs = curves.find_runs([Path("runs")])
    assert [run.shortfall for run in runs] == ["128 of 999 steps", None, None]
    assert "unfinished: its policy is from 128 of 999 steps" in cli("eval", "runs/cut").err
    report = json.loads(cli("compare", "a=runs/cut", "b=runs/whole", "--json").out)
    assert [group["name"] for group in report["groups"]] == ["b", "a"]
    assert report["improvement"][0]["verdict"] == "some runs are unfinished"
    legend = draw(runs, RETURN, 0).axes[0].get_legend().get_texts()
    assert ["unfinished" in text.get_text() for text in legend] == [True, False]


@pytest.mark.parametrize("count", [2, 4, 5])
def test_row_64_plot_sweep_and_compare_need_as_many_runs_for_an_interval(count):
    scores = [float(x * x) for x in range(count)]
    band = curves.band([(np.zeros(1), np.array([x])) for x in scores])
    setting = Setting(1, {}, dict.fromkeys(range(count)), runs=[*map(RunResult, scores)])
    result = compare(scored(a={"A": scores}), {})
    has = [np.isfinite(band.low[0]), setting.interval, result.groups[0].iqm.interval]
    has.append("intervals" in figure.draw(result, "steps").get_suptitle())
    assert [*map(bool, has)] == [count >= 5] * 4


def test_row_64_a_group_has_one_colour_in_every_figure(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", recipe="dqn")
    plotted = draw(curves.find_runs([tmp_path]), RETURN, 0).axes[0].lines
    compared = figure.draw(compare(scored(ppo={"A": [9]}, dqn={"A": [1]}), {}), "steps")
    for axes in (compared.axes[0], compared.axes[-1]):
        assert [x.get_color() for x in axes.lines] == [x.get_color() for x in plotted]


def test_row_64_a_plot_mixes_no_unlike_runs_and_counts_no_copy(cli):
    write_run("runs/a", env_kwargs={"g": 2})
    write_run("runs/b", recipe="dqn")
    write_run("runs/c", recipe="dqn", max_env_steps=7)
    assert [*groups(Path("runs"))] == [
        *("ppo, env_kwargs.g=2", "dqn, max_env_steps=100000", "dqn, max_env_steps=7")
    ]
    shutil.copytree("runs/a", "runs/copy")
    with pytest.warns(RlweaveWarning, match="repeat another run's config and seed"):
        assert "of 3 runs" in cli("plot", "runs", "--output", "a.pdf").out
    assert b"/Type3" not in Path("a.pdf").read_bytes()


def test_row_64_an_export_names_the_wrappers_that_it_leaves_out(cli):
    wrappers = "FrameStackObservation(2)", "NormalizeObservation", "NormalizeReward"
    cli("train", *TINY_PPO, "--wrappers", *wrappers, "--run-dir", "r")
    assert "in the units of the wrappers FrameStackObservation(2), which" in cli("export", "r").out


def test_row_65_seeds_that_each_have_their_own_source_are_one_group(tmp_path):
    for seed, name in enumerate(["x", "y"]):
        write_run(source := tmp_path / "first" / name, seed=seed)
        write_run(other := tmp_path / "other" / name, seed=seed, epochs=2)
        more = {"seed": seed, "info_keys": ["cost"] * seed}
        write_run(tmp_path / "runs" / f"tuned-{name}", init_from=str(source), **more)
        write_run(tmp_path / "runs" / f"other-{name}", init_from=str(other), **more)
        write_run(tmp_path / "runs" / f"lost-{name}", init_from=f"/gone/a-seed{seed}", **more)
        write_run(tmp_path / "runs" / f"bc-{name}", [1], "bc", dataset=f"{source}/demos", seed=seed)
    assert [*groups(tmp_path / "runs").values()] == [
        [f"{name}-x", f"{name}-y"] for name in ("bc", "lost", "other", "tuned")
    ]


def test_row_65_a_name_joins_any_runs_and_says_so(cli):
    for passes in (1, 2):
        cli("train", *TINY_PPO, "--epochs", passes, "--run-dir", f"runs/{passes}")
    report = json.loads(cli("compare", "mine=runs", "--json", "--episodes", 1).out)
    assert [(x["name"], len(x["runs"])) for x in report["groups"]] == [("mine", 2)]
    assert "mine joins runs of several configs" in report["notes"][0]


def pipeline(step, vector="separate", profile=False, **options):
    env = make_env("CartPole-v1", 2, vector=vector)
    policy = PPOPolicy(env.observation_space, env.action_space, hidden_sizes=(4,), **options)
    task = Task(OnlineRLContext(), profile=profile)
    task.use(collector(policy, env, steps=4, info_keys=["cost"] * (step is penalty)))
    return task.use(gae_estimator(policy), step, epochs(trainer(policy), batch_size=8))


def penalty(ctx):
    ctx.trajectories.advantage = ctx.trajectories.advantage - ctx.trajectories.info.cost


def overflow(ctx):
    ctx.trajectories.returns = ctx.trajectories.returns / 0


def typo(ctx):
    return ctx.trajectories.advantages


@pytest.mark.parametrize("vector", ["separate", "tensor"])
@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (penalty, NonFiniteError, r"gives no info\['cost'\]"),
        (overflow, NonFiniteError, "the batch's returns is not finite; correct the middleware"),
        (typo, WiringError, "typo reads 'advantages' from a Batch .* did you mean 'advantage'"),
    ],
)
def test_row_66_an_error_names_its_cause(step, error, message, vector):
    with pytest.raises(error, match=message) as caught:
        pipeline(step, vector).run(max_iterations=1)
    assert "learning rate" not in str(caught.value)


def test_row_66_learn_is_not_stable_baselines():
    with pytest.raises(ConfigError, match=r"not 1,000 steps; .*task\.run"):
        pipeline(typo).objects["policy"].learn(1000)


def test_row_67_grouping_reads_each_runs_settings_a_few_times():
    class Counted(dict):
        reads = 0

        def get(self, *inputs):
            Counted.reads += 1
            return super().get(*inputs)

    runs = [curves.LoggedRun(Path(str(k)), [], Counted(recipe="ppo", rate=k)) for k in range(300)]
    assert len(curves.grouped(runs)) == 300 and Counted.reads < 20 * 300


def test_row_68_a_profile_says_which_path_ran_and_why():
    (task := pipeline(lambda ctx: None, profile=True)).run(max_iterations=1)
    assert "PPOPolicy, update: eager, because " in str(task.profile)
    task = pipeline(lambda ctx: None, profile=True, encoder=torch.nn.Hardshrink())
    task.run(max_iterations=1)
    assert "PPOPolicy, acting: eager, because it has a layer that NumPy" in str(task.profile)


def test_row_64_a_policys_file_is_scored_on_its_runs_task(cli):
    cli("train", *TINY_PPO, "--env-kwargs", "max_episode_steps=3", "--run-dir", "r")
    assert json.loads(cli("eval", "r/policies/best.pt", "--json").out)["mean_return"] == 3
