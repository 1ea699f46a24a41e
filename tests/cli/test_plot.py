import json
from pathlib import Path

import matplotlib
import numpy as np
import pytest

from rlweave.framework import RlweaveWarning
from rlweave.recipes import preset_config, save_config
from rlweave.runs.plots.curves import band, find_runs, grouped, smoothed
from rlweave.runs.plots.learning import draw

RETURN = "episode/return_mean"


def write_run(folder, values=(1, 2, 3), recipe="ppo", env="CartPole-v1", **settings):
    folder = Path(folder)
    folder.mkdir(parents=True)
    rows = [{"iteration": k, "env_step": 100 * k, RETURN: y} for k, y in enumerate(values, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if recipe:
        save_config(preset_config(recipe, env).merged(settings), folder / "config.toml")


def groups(folder):
    return {k: [run.folder.name for run in v] for k, v in grouped(find_runs([folder])).items()}


def test_runs_of_one_config_are_grouped_and_labels_name_the_difference(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", seed=1, log_env_steps=7, snapshots=True)
    write_run(tmp_path / "c", policy={"learning_rate": 0.01})
    write_run(tmp_path / "d", recipe="dqn")
    assert groups(tmp_path) == {
        "ppo, learning_rate=0.001": ["a", "b"],
        "ppo, learning_rate=0.01": ["c"],
        "dqn": ["d"],
    }


def test_hand_built_runs_are_grouped_by_name_without_the_seed(tmp_path):
    for name in ("mine-seed0", "mine-seed1", "ppo/seed_0", "ppo/seed_1", "width64", "width8"):
        write_run(tmp_path / name, recipe=None)
    write_run(tmp_path / "stock")
    assert groups(tmp_path) == {
        "mine": ["mine-seed0", "mine-seed1"],
        "ppo/": ["seed_0", "seed_1"],
        "ppo": ["stock"],
        "width64": ["width64"],
        "width8": ["width8"],
    }


def test_a_run_that_is_being_overwritten_is_left_out(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "a" / ".overwritten")
    assert groups(tmp_path) == {"ppo": ["a"]}


def test_a_run_given_twice_counts_once(tmp_path):
    write_run(tmp_path / "a")
    assert len(find_runs([tmp_path, tmp_path / "a", tmp_path / "a" / "metrics.jsonl"])) == 1


def test_few_runs_have_a_mean_and_no_band():
    x = np.array([0.0, 10.0, 20.0])
    short = np.array([0.0, 10.0]), np.array([3.0, 3.0])
    result = band([(x, np.full(3, 1.0)), (x[::2], np.array([0.0, 4.0])), short])
    assert result.runs.tolist() == [3, 3, 2]
    assert result.mean == pytest.approx([4 / 3, 2, 2.5])
    assert np.isnan([result.low, result.high]).all()


def test_the_band_of_many_runs_is_two_standard_errors():
    result = band([(np.zeros(1), np.array([sign])) for sign in [-1.0, 1.0] * 200])
    assert [*result.low, *result.high] == pytest.approx([-1.96 / 20, 1.96 / 20], abs=0.008)


def test_smoothing_has_no_lag():
    x = np.arange(7.0)
    spike = np.array([0, 0, 0, 9, 0, 0, 0.0])
    assert smoothed((x, spike), 2)[1].tolist() == [0, 0, 3, 3, 3, 0, 0]
    assert smoothed((x, spike), 0)[1].tolist() == spike.tolist()
    assert smoothed((x, x), 4)[1][:5].tolist() == [0, 1, 2, 3, 4]


def test_each_environment_has_a_panel(tmp_path):
    write_run(tmp_path / "a", [1, None, 3])
    write_run(tmp_path / "b", [3, 4, 5], seed=1)
    write_run(tmp_path / "c", [-9], env="Pendulum-v1")
    first, second = draw(find_runs([tmp_path]), RETURN, 0).axes
    assert (first.get_title(), second.get_title()) == ("CartPole-v1", "Pendulum-v1")
    assert first.lines[0].get_xydata().tolist() == [[100, 2], [200, 3], [300, 4]]
    assert [text.get_text() for text in first.get_legend().get_texts()] == [
        "ppo (2 runs, 2 unfinished)"
    ]
    assert second.lines[0].get_marker() == "."  # or its one point would not show


def test_plot_writes_a_picture_and_changes_no_setting(cli, trained):
    before = matplotlib.rcParams.copy()
    assert f"curves.png: {RETURN} of 1 run" in cli("plot", trained.parent).out
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    out = cli("plot", trained, "--metric", "eval/return", "--output", "new/a.pdf").out
    assert "eval/return_mean" in out
    assert Path("new/a.pdf").read_bytes().startswith(b"%PDF")
    assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_users_text_is_not_mathtext(cli):
    name = r"_a $\nope{$"
    write_run(name, recipe=None)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cli("plot", name, "--output", "a.svg")
    assert f">{name} (1 run)<" in Path("a.svg").read_text(encoding="utf-8")


def write_designs(folder, *records, **settings):
    write_run(folder, recipe="coadapt", env="rlweave/DesignPoint-v0", **settings)
    rows = [dict(zip(("kind", "design", "return"), record, strict=True)) for record in records]
    Path(folder, "designs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def points(axes):
    return [each.get_offsets().tolist() for each in axes.collections]


def test_designs_are_drawn_by_kind_with_each_runs_best(tmp_path):
    write_designs(tmp_path / "a", ("fixed", [0, 1], 2), ("optimized", [3, 7], 9))
    write_designs(tmp_path / "b", ("fixed", [0, 1], 4), ("mine", [5, 5], 1), seed=1)
    runs = find_runs([tmp_path])
    figure = draw(runs, RETURN, 0, [("title", [run.designs() for run in runs])])
    returns, places = figure.subfigs[1].axes
    assert points(returns) == [[[1, 2], [1, 4]], [[2, 9]], [[2, 1]], [[2, 9], [1, 4]]]
    assert points(places) == [[[0, 1], [0, 1]], [[3, 7]], [[5, 5]], [[3, 7], [0, 1]]]
    labels = [each.get_label() for each in returns.collections]
    assert labels == ["fixed (mean 3)", "optimized (mean 9)", "mine (mean 1)", "a run's best"]


def test_longer_designs_have_a_column_for_each_number(tmp_path):
    write_designs(tmp_path / "a", ("random", [4, 5, 6], 2))
    (run,) = find_runs([tmp_path])
    places = draw([run], RETURN, 0, [("title", [run.designs()])]).subfigs[1].axes[1]
    assert np.round(points(places)).tolist() == [[[0, 4], [1, 5], [2, 6]]] * 2


def test_plot_adds_the_designs_unless_a_metric_is_asked_for(cli):
    write_designs("a", (r"_$\nope{$", [0, 1], 2))
    write_designs("b", seed=1)  # none is finished yet
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert "and the designs of 2 runs" in cli("plot", ".", "--output", "a.svg").out
    assert r">_$\nope{$ (mean 2)<" in Path("a.svg").read_text(encoding="utf-8")
    assert "designs" not in cli("plot", ".", "--output", "a.svg", "--metric", RETURN).out
    write_designs("c", ("fixed", [0, 1], 2), ("fixed", [0], 2))
    assert "record 2 of c/designs.jsonl" in cli("plot", "c", code=2).err


def test_a_remote_evaluation_stands_where_its_weights_were_taken(tmp_path):
    row = {"env_step": 900, "eval/env_step": 500, "eval/return_mean": 1, RETURN: 2}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(row))
    (run,) = find_runs([tmp_path])
    assert [run.curve("env_step", y)[0].item() for y in ("eval/return_mean", RETURN)] == [500, 900]


def test_only_the_last_line_may_be_cut_off(cli):
    write_run("a")
    with open("a/metrics.jsonl", "a") as file:
        file.write('{"iteration": 4, "env_st')
    assert find_runs([Path("a")])[0].curve("env_step", RETURN)[1].tolist() == [1, 2, 3]
    with open("a/metrics.jsonl", "a") as file:
        file.write("\n{}\n")
    assert "line 4 of a/metrics.jsonl" in cli("plot", "a", code=2).err


def test_a_run_without_the_metric_is_named(cli):
    write_run("a")
    write_run("b", [])
    with pytest.warns(RlweaveWarning, match=f"there is no {RETURN} in b"):
        assert "of 1 run" in cli("plot", "a", "b", "--output", "a.svg").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no folder is given"),
        ("a nowhere", "there is no folder nowhere"),
        ("empty", "there is no metrics.jsonl in empty"),
        ("new", "logged nothing yet"),
        ("a --metric episode/retrun_mean", f"did you mean '{RETURN}'?"),
        ("a --output a/config.toml", ".png or .svg or .pdf"),
        ("a --smooth 2", "between 0 and 1"),
    ],
)
def test_bad_input(cli, line, message):
    write_run("a")
    write_run("new", [])
    Path("empty").mkdir()
    assert message in cli("plot", *line.split(), code=2).err
    assert not Path("curves.png").exists()
