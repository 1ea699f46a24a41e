"""The parts of a sweep that need no Ray. The rest is in tests/cluster."""

import json
import re
from pathlib import Path

import pytest

from rlweave.cli.recipe_flags import parse_recipe
from rlweave.cli.sweep import SweepFlags
from rlweave.cluster.connection import Cluster
from rlweave.framework import ConfigError
from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.recipes import RECIPES, load_config, preset_config, save_config
from rlweave.runs.sweeps import report
from rlweave.runs.sweeps.results import RunResult, Setting, best_of, ranked
from rlweave.runs.sweeps.run import advance
from rlweave.runs.sweeps.space import Choices, Span, grid, read_space, size, try_out, with_values
from rlweave.runs.sweeps.study import Study
from tests.cli.conftest import TINY_PPO
from tests.runs import assert_same_run, logged, tiny_config, train

PPO = preset_config("ppo", "CartPole-v1")


@pytest.fixture(autouse=True)
def ray_must_not_start(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(Cluster, "connect", lambda self: pytest.fail("Ray was started"))


@pytest.mark.parametrize(
    ("word", "key", "expected"),
    [
        ("batch-size=64,1e3", "batch_size", Choices((64, 1000))),
        ("--batch_size = 64, 128", "batch_size", Choices((64, 128))),
        ("epochs=2..2e1", "epochs", Span(2, 20, False)),
        ("gae-lambda=0..1", "gae_lambda", Span(0.0, 1.0, False)),
        ("gae-lambda=.5 .. .9", "gae_lambda", Span(0.5, 0.9, False)),
        ("policy.learning-rate=1e-4..1e-2:log", "policy.learning_rate", Span(1e-4, 1e-2, True)),
        ("policy.hidden-sizes=[8],[8, 4]", "policy.hidden_sizes", Choices(((8,), (8, 4)))),
        ("policy.activation=relu,'tanh'", "policy.activation", Choices(("relu", "tanh"))),
        ("normalize-rewards=TRUE,false", "normalize_rewards", Choices((True, False))),
        ("reward-clip=none,1", "reward_clip", Choices((None, 1.0))),
        ("env-kwargs.wind=-1..2.5", "env_kwargs.wind", Span(-1.0, 2.5, False)),
        ("wrappers=[],[\"A(1, ']')\"]", "wrappers", Choices(((), ("A(1, ']')",)))),
    ],
)
def test_a_search_is_read_in_the_types_of_the_config(word, key, expected):
    assert repr(read_space([word], PPO)) == repr({key: expected})


def test_a_finite_space_is_counted_and_listed():
    space = read_space(["epochs=1..3", "batch-size=8,4"], PPO)
    assert size(space) == 6
    assert [tuple(v.values()) for v in grid(space)] == [(e, b) for e in (1, 2, 3) for b in (8, 4)]
    assert size(read_space(["gae-lambda=0..1"], PPO)) == float("inf")


def test_a_searched_keyword_joins_the_environments_others():
    config = with_values(PPO.merged({"env_kwargs": {"a": 1, "b": 2}}), {"env_kwargs.b": 3})
    assert config.env_kwargs == {"a": 1, "b": 3}


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("epochs", "KEY=A,B,C"),
        ("epochs=1, 2", "without spaces"),
        ("epochs=[1,2]", "that is one value"),
        ("epochs=1,2.5", "whole number"),
        ("epochs=1,1.0", "listed twice"),
        ("epochs=0..4", "at least 1"),
        ("epochs=9..4", "from a lower number"),
        ("epochs=1..4:lg", "only :log"),
        ("epochs.x=1,2", "epochs must be"),
        ("gae-lambda=0...1", "two dots"),
        ("gae-lambda=0..1:log", "above 0"),
        ("policy.gamma=0.9..1.1", "between 0 and 1"),
        ("policy.activation=relu,tan", "did you mean 'tanh'"),
        ("policy.hidden-sizes=8,16", "such as [8]"),
        ("policy.hidden-sizes=[8],[16", "bracket"),
        ("policy={},{}", "policy.NAME"),
        ("seed=0..4", "--seeds"),
        ("max-env-steps=10,20", "same budget"),
    ],
)
def test_a_mistake_in_the_space_is_named_with_its_fix(words, fix):
    with pytest.raises(ConfigError, match=f"^--search {re.escape(words.split()[0])}") as caught:
        read_space(words.split(), PPO)
    assert fix in str(caught.value)


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("--search learning-rate=1,2", "did you mean 'policy.learning_rate'"),
        ("--search epochs=1,2 --search epochs=3,4", "searched twice"),
        ("--search env-kwargs.gravty=1,2", "--search env_kwargs.gravty=1: "),
        ("--search wrappers=[],['Nope()']", '--search wrappers=["Nope()"]: '),
        ("--search epochs=1,2 --env CartPol-v1", "ppo on CartPol-v1: "),
        ("--env CartPole-v1", "would be trained twice"),
        ("--gpus-per-run 999", "lower --gpus-per-run"),
        ("--search epochs=1..3 --settings 1e9", "between 1 and 1,000"),
        ("--settings 3", "add --search"),
        ("--workers 2", "--workers 0"),
        ("--seeds 0", "--seeds must be"),
        ("--cpus-per-run 1.5", "whole number"),
        ("--cpus 1 --threads 2", "raise --cpus"),
        ("--ray-address nowhere", "HOST:PORT"),
        ("--ray-address ray://127.0.0.1:1", "--ray-address auto"),
    ],
)
def test_a_mistake_is_refused_with_its_fix_before_ray_starts(cli, words, fix):
    assert fix in cli("sweep", *TINY_PPO, *words.split(), code=2).err
    assert not list(Path().iterdir())


def test_a_value_that_suits_only_some_of_the_others_is_allowed():
    config = preset_config("ppo", "CartPole-v1", preset="none")
    space = read_space(["vector=separate,native", "wrappers=[],['TimeLimit(9)']"], config)
    try_out(space, config)
    with pytest.raises(ConfigError, match="--search wrappers"):
        try_out({"wrappers": space["wrappers"]}, config.merged({"vector": "native"}))


def test_a_folder_that_holds_anything_is_refused(cli):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    assert "--overwrite" in cli("sweep", *TINY_PPO, "--run-dir", "mine", code=2).err
    assert "is a file" in cli("sweep", *TINY_PPO, "--run-dir", "mine/notes.txt/x", code=2).err
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


def prepared(config, folder):
    save_config(config, folder / "config.toml")
    return folder


def test_a_run_trained_in_stages_is_the_run_that_train_makes(tmp_path):
    config = tiny_config("ppo", max_env_steps=520, eval_env_steps=260, eval_episodes=3)
    staged = prepared(config, tmp_path / "staged")
    results = [advance(staged, share, tmp_path) for share in (0.25, 0.5, 1)]
    assert [result.is_whole for result in results] == [False, False, True]
    whole = train(config, tmp_path / "whole")
    assert_same_run(staged, whole)
    evaluations = [row["eval/return_mean"] for row in logged(whole) if "eval/return_mean" in row]
    assert [result.score for result in results[1:]] == pytest.approx(evaluations)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_in_stages_and_gets_a_score(recipe, tmp_path):
    config = tiny_config(recipe, max_train_iters=60)
    if "max_env_steps" in config.to_dict():  # offline recipes count only updates
        config = config.merged({"max_env_steps": 600})
    folder = prepared(config, tmp_path)
    arguments = ["--config", str(folder / "config.toml"), "--ray-address", "auto", "--seeds", "2"]
    parsed, flags = parse_recipe(SweepFlags, "sweep", arguments)
    assert (parsed, flags.seeds) == (config.merged({"ray_address": "auto"}), 2)
    for share in (0.25, 1):
        result = advance(folder, share, tmp_path)
        assert (result.error, result.warnings) == (None, ())
    assert result.is_whole and result.score is not None


def test_a_run_that_reaches_its_stop_value_is_whole(tmp_path):
    config = tiny_config("ppo", max_env_steps=4000, eval_env_steps=52, stop_value=1)
    assert advance(prepared(config, tmp_path), 0.25, tmp_path).is_whole
    assert read_last_checkpoint(tmp_path)["context"]["env_step"] == 52


def test_a_worker_that_cannot_see_the_folder_says_so_and_makes_none(tmp_path):
    assert "mount at the same path" in advance(tmp_path / "elsewhere", 1, tmp_path).error
    assert not list(tmp_path.iterdir())


def setting(number, status, *stages, values=None):
    folders = {seed: Path(f"seed-{seed}") for seed in range(len(stages[0]))}
    made = Setting(number, values or {"epochs": number}, folders, status)
    for k, scores in enumerate(stages, 1):
        runs = [RunResult(s, error="boom" if s is None else None) for s in scores]
        made.record(k / (len(stages) if status == "finished" else 4), runs)
    return made


def test_only_a_finished_setting_can_be_the_best_and_luck_does_not_make_it_so():
    others = [
        setting(1, "stopped", [90, 90, 90, 90]),
        setting(2, "failed", [99, None, 99, 99]),
        setting(3, "interrupted", [95, 95, 95, 95]),
    ]
    assert best_of(others) is None
    lucky, steady = setting(4, "finished", [1, 2, 4, 999]), setting(5, "finished", [8, 9, 11, 12])
    assert report.table([*others, lucky, steady]).splitlines() == [
        "setting  epochs   IQM  95% interval  worst seed  status",
        "      5       5  10.0             -        8.00  best",
        "      4       4  3.00             -        1.00  finished",
        "      1       1  90.0             -        90.0  stopped at 25%",
        "      3       3  95.0             -        95.0  interrupted at 25%",
        "      2       2     -             -           -  failed",
    ]
    assert "8.00 to 12.0" in report.table([setting(1, "finished", [8, 9, 10, 11, 12])])
    assert report.failures(others[1]) == [
        "seed 1: boom",
        "the other seeds scored 99.0, 99.0, 99.0",
    ]


def test_a_tie_goes_to_the_better_worst_seed_and_then_to_the_faster_learner():
    tied = [
        setting(1, "finished", [400] * 4, [9, 500, 500, 500]),
        setting(2, "finished", [100] * 4, [500] * 4),
        setting(3, "finished", [200] * 4, [500] * 4),
    ]
    assert [each.number for each in ranked(tied)] == [3, 2, 1]


def test_the_plot_shows_each_seed_and_keeps_names_as_text(tmp_path):
    settings = [setting(1, "finished", [3, 5], values={"mask_key": r"$\nope_$"})]
    report.write_plot(settings, "$x^$", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    seeds, mean = report.draw(settings, "").axes[0].lines
    assert (list(seeds.get_xdata()), list(mean.get_xdata())) == ([3, 5], [4])


def test_a_sweep_that_was_interrupted_at_once_reports_it_and_can_be_resumed(tmp_path, capsys):
    sweep = Study(PPO, range(3, 5), 10, tmp_path)
    sweep.begin({"epochs": 7})
    sweep.report()
    assert "interrupted" in capsys.readouterr().out
    assert json.loads((tmp_path / "results.json").read_text())["best"] is None
    assert not (tmp_path / "best").exists()
    stored = load_config(tmp_path / "setting-01/seed-4/config.toml")
    assert stored == PPO.merged({"epochs": 7, "seed": 4, "compile": False})
