import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rlweave.cli import main
from rlweave.framework.files import read_file, write_file
from rlweave.recipes import RunConfig
from rlweave.runs.comparison import tables
from rlweave.runs.comparison.analysis import compare
from rlweave.runs.comparison.entries import Entry
from rlweave.runs.comparison.figure import draw
from rlweave.runs.comparison.series import learning_curves, profiles, timed
from rlweave.runs.plots.curves import LoggedRun
from rlweave.runs.plots.figures import make_figure
from tests.cli.conftest import TINY_PPO


def scored(steps=None, **groups):
    """Each group's runs climb in a straight line to their scores, at 50 steps a second."""

    def entry(name, task, seed, score):
        budget = (steps or {}).get(name, (steps or {}).get(task, 100))
        rows = [
            {
                "env_step": x,
                "eval/return_mean": score * x / budget,
                "speed/env_steps_per_second": 50,
            }
            for x in (budget // 2, budget)
        ]
        run = LoggedRun(Path(name, task, str(seed)), rows, {})
        return Entry(run, RunConfig(env=task), seed, budget, "steps", score)

    return {
        name: {task: [entry(name, task, *x) for x in enumerate(xs)] for task, xs in tasks.items()}
        for name, tasks in groups.items()
    }


def test_one_task_is_compared_in_its_own_returns():
    groups = scored(lucky={"A": [1, 2, 3, 4, 900]}, steady={"A": [10, 11, 12, 13, 14]})
    assert tables.text(compare(groups, {}), 20).splitlines()[2:8] == [
        "group   runs   IQM  95% interval",
        "steady     5  12.0  10.0 to 14.0",
        "lucky      5   3.0  1.0 to 900.0",
        "",
        "group   against  P(improvement)  95% interval  verdict",
        "steady  lucky              0.80  0.20 to 1.00  cannot tell at these seeds",
    ]


def test_tasks_are_normalised_before_they_are_pooled():
    groups = scored(
        new={"A": [60, 70, 80, 90, 100], "B": [-6, -5, -4, -3, -2]},
        old={"A": [0, 10, 20, 30, 40], "B": [-12, -11, -10, -9, -8]},
    )
    result = compare(groups, {})
    assert result.scales == {"A": (0, 100), "B": (-12, -2)} and "--scale" in result.notes[0]
    assert [group.iqm.value for group in result.groups] == pytest.approx([0.8, 0.2])
    assert [(x.name, x.chance.value, x.verdict) for x in result.pairs] == [("new", 1, "better")]
    fixed = compare(groups, {"A": (0, 200), "B": (-12, 8)}, baseline="new")
    assert [group.iqm.value for group in fixed.groups] == pytest.approx([0.4, 0.1])
    assert (fixed.pairs[0].name, fixed.pairs[0].verdict, fixed.notes) == ("old", "worse", [])


def test_it_says_when_seeds_are_too_few_or_budgets_differ():
    result = compare(scored({"b": 200}, a={"A": [7, 8, 9, 10]}, b={"A": [1, 2, 3, 4, 5]}), {})
    assert [group.iqm.interval for group in result.groups] == [None, (1, 5)]
    assert result.pairs[0].verdict == "too few seeds to tell"
    assert result.notes[0] == "the budgets differ on A: a 100 steps; b 200 steps"
    assert result.notes[1].startswith("too few seeds for an interval: a.")


def test_profiles_and_curves_match_known_answers():
    result = compare(scored(a={"A": [0, 20, 40, 60, 1000]}), {})
    (profile,) = profiles(result)
    assert np.interp([-20, 30, 500, 1020], profile.x, profile.y).tolist() == [1, 0.6, 0.2, 0]
    for against, ends in (("steps", [50, 100]), ("time", [1, 2])):
        (line,), *_ = learning_curves(result, against)
        assert (line.x[[0, -1]].tolist(), line.y[[0, -1]].tolist()) == (ends, [20, 40])
    both = compare(scored({"B": 800}, a={"A": [4], "B": [30]}), {"A": (0, 8), "B": (0, 30)})
    (line,), name, _ = learning_curves(both, "steps")
    assert (line.x[-1], line.y[-1]) == (1, 0.75) and "share" in name


def test_time_counts_updates_while_nothing_is_collected():
    speeds = "speed/env_steps_per_second", "speed/updates_per_second"
    names = "env_step", "train_iter", *speeds
    rows = [
        dict(zip(names, x, strict=True)) for x in [(10, 0, 5, 0), (10, 6, 0, 2), (30, 8, 20, 2)]
    ]
    assert [row["seconds"] for row in timed(LoggedRun(Path(), rows, {})).rows] == [2, 5, 6]


def test_names_stay_text(tmp_path):
    names = ["=cmd|' /C calc'!A0", r"[a_b] & $\x^$ 5%", "_two\nlines\x1b[0m"]
    result = compare(scored(**{x: {"A": [9 - k, 5 - k]} for k, x in enumerate(names)}), {})
    rows = list(csv.DictReader(tables.csv(result).splitlines()))
    assert [row["group"] for row in rows[:3]] == [f"'{names[0]}", names[1], r"_two\nlines\x1b[0m"]
    escaped = r"{[}a\_b{]} \& \$\textbackslash{}x\textasciicircum{}\$ 5\% & 2 & $6.00$ & - \\"
    assert escaped in tables.tex(result).splitlines()
    assert "\x1b" not in tables.text(result, 1) + tables.tex(result)
    assert [group["name"] for group in tables.data(result, 1)["groups"]] == names
    make_figure(lambda: draw(result, "steps"), tmp_path / "a.png")  # as maths, one would fail
    assert draw(result, "steps").axes[0].get_yticklabels()[1].get_text() == names[1]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    for name, flags in {
        "a0": "--seed 0",
        "a1": "--seed 1",
        "b0": "--epochs 1",
        "long": "--max-env-steps 250",
    }.items():
        assert main(["train", *TINY_PPO, *flags.split(), "--run-dir", str(folder / name)]) == 0
    return folder


@pytest.fixture
def report(cli, originals):
    shutil.copytree(originals, "runs")
    return lambda *words: json.loads(cli("compare", *words, "--episodes", 3, "--json").out)


def test_the_command_groups_runs_and_writes_each_form(cli, report):
    shutil.copytree("runs/a0", "runs/copy")
    shutil.copytree("runs/a1", "runs/failed", ignore=shutil.ignore_patterns("policies"))
    found = report("runs", "--csv", "t.csv", "--latex", "t.tex", "--against", "time")
    assert {x["name"]: [run["budget"] for run in x["runs"]] for x in found["groups"]} == {
        "ppo, epochs=2, max_env_steps=128": [128, 128],
        "ppo, epochs=1, max_env_steps=128": [128],
        "ppo, epochs=2, max_env_steps=250": [256],
    }
    for words in ("saved no policy", "repeat another run", "budgets differ", "too few seeds"):
        assert any(words in note for note in found["notes"])
    with open("t.csv") as file:
        assert float(next(csv.DictReader(file))["value"]) == found["groups"][0]["iqm"]
    assert r"\toprule" in Path("t.tex").read_text()
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")


def test_it_scores_the_final_policy_on_episodes_that_nothing_else_plays(cli, report, monkeypatch):
    seeds, usual = [], RunConfig.make_env
    monkeypatch.setattr(
        RunConfig, "make_env", lambda *a, seed: seeds.append(seed) or usual(*a, seed=seed)
    )
    Path("runs/a0/policies/best.pt").write_text("never read")
    saved = read_file(latest := Path("runs/a0/policies/latest.pt"), "policy")
    *_, bias = (x for key, x in saved["weights"].items() if "actor" in key and "bias" in key)
    bias[0] = 1e6  # it always pushes left, and falls within a dozen steps
    write_file(latest, "policy", saved)
    (group,) = report("mine=runs/a0", "mine=runs/a1")["groups"]
    assert group["name"] == "mine" and 8 <= group["runs"][0]["return"] <= 11
    assert seeds == [3_000_000, 3_000_001]


def test_a_hand_built_run_needs_only_its_environment(cli, report):
    Path("runs/a0/config.toml").unlink()
    assert "add --env" in cli("compare", "runs/a0", code=2).err
    names = {x["name"] for x in report("runs/a0", "runs/a1", "--env", "CartPole-v1")["groups"]}
    assert names == {"a0", "ppo"}


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("", "no folder is given"),
        ("nowhere", "there is no folder"),
        ("runs --baseline dqn", "no group 'dqn'"),
        ("runs --scale Other-v0=0..1", "lacks CartPole-v1"),
        ("runs --scale CartPole-v1=5..1", "from a lower"),
        ("runs --scale CartPole-v1=0,500", "ENV=LOW..HIGH"),
        ("runs --csv runs/a0/config.toml", "ends in .csv"),
        ("runs --episodes 0", "at least 1"),
    ],
)
def test_a_mistake_is_refused_before_any_episode(cli, report, words, fix):
    error = cli("compare", *words.split(), code=2).err
    assert fix in error and "scoring" not in error


def test_a_received_run_runs_no_code(cli, report):
    file = Path("runs/a0/config.toml")
    file.write_text(file.read_text().replace("wrappers = []", "wrappers = ['os:system']"))
    assert "--trust-code" in cli("compare", "runs", code=2).err
