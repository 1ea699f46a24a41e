"""Commands read values by their plain meaning, and their exit codes and help tell the truth."""

# ruff: noqa: F811
import re
import sys
from pathlib import Path

import pytest

from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.middleware import logger, wandb_sink
from rlweave.policies import PPOPolicy
from rlweave.recipes import load_config, preset_config, save_config
from rlweave.runs.plots.curves import LoggedRun
from rlweave.runs.plots.learning import draw
from rlweave.runs.sweeps.resources import placement
from rlweave.runs.sweeps.run import advance
from rlweave.runs.sweeps.space import read_space
from rlweave.testing import run_middleware
from tests.cli.conftest import TINY_PPO, cli  # noqa: F401
from tests.middleware.test_sinks import history, offline, records  # noqa: F401
from tests.runs import logged, tiny_config

PPO = ["ppo", "--env", "CartPole-v1"]


def parsed(*words):
    return parse_recipe(RecipeFlags, "train", [*PPO, *words])[0]


def test_row_37_every_row_reaches_weights_and_biases(offline, tmp_path):
    # A warm-up that takes no steps, and then a resume that goes back to a checkpoint.
    for steps in ([200, 200, 200, 201, 300], [201, 400]):
        sink = wandb_sink(tmp_path, project="tests")
        for step in steps:
            sink({"iteration": 1, "env_step": step})
        sink.close()
        marker = tmp_path / "wandb-id.txt"
        marker.write_text(marker.read_text() + "\r\n", "utf-8-sig")
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    rows = sorted((row["_step"], row["env_step"]) for file in files for row in history(file))
    assert [step for _, step in rows] == [200, 200, 200, 201, 300, 201, 400]
    assert len(dict(rows)) == 7
    assert len({records(file, "run")[0].run_id for file in files}) == 1
    assert "env_step" in {metric.step_metric for metric in records(files[0], "metric")}


def test_row_37_an_overwritten_log_does_not_go_on_in_the_old_wandb_run(tmp_path):
    (tmp_path / "wandb-id.txt").write_text("old 900")
    run_middleware(logger(tmp_path, overwrite=True, console=False))
    assert not (tmp_path / "wandb-id.txt").exists()


def test_row_37_a_plot_keeps_the_rows_of_a_warm_up():
    rows = [{"iteration": k, "env_step": 200, "train_iter": 0, "vae/loss": k} for k in range(1, 6)]
    (axes,) = draw([LoggedRun(Path("run"), rows, {})], "vae/loss", 0).axes
    assert axes.lines[-1].get_ydata().tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("text", "value"),
    [("FALSE", False), ("tRUE", True), ("NULL", None), ("'FALSE'", "FALSE"), ("9.810", 9.81)],
)
def test_row_40_keywords_have_their_plain_meaning(cli, text, value):
    assert repr(parsed("--env-kwargs", f"a={text}").env_kwargs) == repr({"a": value})


@pytest.mark.parametrize(
    ("words", "cause"),
    {
        "--max-env-steps 100.000": "could be 100 or 100000",
        "--max-env-steps 1.000.000": "not a whole number",
        "--policy.hidden-sizes 1.000": "could be 1 or 1000",
        "--env-kwargs size=10,000": "size: 10,000 could be one number or a list",
        "--env-kwargs g=9,81": "g: 9,81 could be one number or a list",
        "--env-kwargs a=false, b=1": "only a space",
        "--env-kwargs a=false,b=1": "only a space",
        "--env-kwargs a={b:false}": "write it as JSON",
    }.items(),
)
def test_row_40_an_ambiguous_flag_is_refused(cli, words, cause):
    error = cli("train", *PPO, *words.split(), code=2).err
    assert cause in " ".join(error.replace("│", " ").split())


def test_row_40_an_ambiguous_count_is_refused_in_files_and_searches(cli):
    for line in ("max_env_steps = 100.000", "policy.hidden_sizes = [1.000]"):
        Path("a.toml").write_text(line)
        with pytest.raises(ConfigError, match=f"{line.split()[0]}: 1.*000 could be"):
            parsed("--config", "a.toml")
    Path("a.toml").write_text("max_env_steps = 1.5e3\nreward_clip = 1.000\nenv_kwargs.g = 9.810")
    config = parsed("--config", "a.toml")
    assert repr((config.max_env_steps, config.reward_clip, config.env_kwargs)) == repr(
        (1500, 1.0, {"g": 9.81})
    )
    for word in ("buffer-size=10.000,20.000", "random-steps=1,000", "updates=1..2.000"):
        with pytest.raises(ConfigError, match=r"could be|a comma ends"):
            read_space([word], preset_config("dqn", "CartPole-v1"))


def test_row_40_a_repeated_flag_drops_nothing(cli):
    words = "--env-kwargs a=1 --wrappers A --seed 3 --env_kwargs=b=2 --wrappers B C"
    config = parsed(*words.split())
    assert (config.env_kwargs, config.wrappers) == ({"a": 1, "b": 2}, ("A", "B", "C"))


@pytest.mark.parametrize("code", [None, 0, 2])
def test_row_47_an_exit_in_the_middle_of_a_run_is_a_failure(cli, monkeypatch, code):
    monkeypatch.setattr(PPOPolicy, "learn", lambda *_, **__: sys.exit(code))
    error = cli("train", *TINY_PPO, code=1).err
    assert f"{Path(__file__).name} called sys.exit" in error and "interrupted" not in error


def test_row_47_a_run_without_updates_does_not_look_trained(cli):
    dqn = "train", "dqn", "--env", "CartPole-v1", "--max-env-steps"
    assert "would make no update" in cli(*dqn, 2000, "--random-steps", 5000, code=2).err
    with pytest.warns(RlweaveWarning, match="its policy is untrained"):
        assert "to score it" not in cli(*dqn, 16).out
    save_config(tiny_config("dqn", max_env_steps=26), Path("swept/config.toml"))
    assert "untrained" in advance(Path("swept"), 1, Path.cwd()).error


@pytest.mark.parametrize(
    ("words", "needed"),
    {
        "ppo --ray-address auto": "--workers or --remote-eval",
        "ppo --sequence-length 4": "--policy.lstm-size or --policy.gru-size",
        "sac --priority-alpha 0.9": "--prioritized",
        "sac --max-lag 3": "--workers",
    }.items(),
)
def test_row_47_a_flag_that_would_do_nothing_is_refused(cli, words, needed):
    error = cli("train", *words.split(), "--env", "Pendulum-v1", code=2).err
    assert f"{words.split()[1]} does nothing without {needed};" in error


def test_row_47_a_longer_run_learns_to_its_end(cli):
    def decay_steps(*flags):
        config = parsed(*flags)
        return config.span(config.decay_env_steps)["env_steps"]

    assert decay_steps("--max-env-steps", "1e6") == 1_000_000
    assert decay_steps("--max-env-steps", "1e3") == 1_000
    assert decay_steps("--max-env-steps", "1e6", "--decay-env-steps", "1e5") == 100_000
    Path("a.toml").write_text("max_env_steps = 3e5")
    assert decay_steps("--config", "a.toml") == 300_000
    cli("train", *TINY_PPO, "--decay-env-steps", 128, "--decay-to", 0, "--run-dir", "run")
    cli("resume", "run", "--max-env-steps", 256)
    assert load_config("run/config.toml").decay_env_steps == 256
    assert logged(Path("run"))[-2]["train/approx_kl"] > 1e-9


@pytest.mark.parametrize(
    ("line", "hidden", "shown"),
    [
        ("train ppo", "", "workers remote-eval stop-value vector reward-clip"),
        ("train trex", "workers remote-eval ray-address stop-value stop-success", "pairs"),
        ("train sac-her", "reward-clip n-step", "workers max-lag"),
        ("script coadapt", "vector workers", "env-workers"),
        ("describe hyar", "workers asynchronous max-lag", "n-step"),
        ("sweep sac", "workers remote-eval worker-cpus", "ray-address"),
    ],
)
def test_row_47_the_help_lists_only_flags_that_are_taken(cli, line, hidden, shown, monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0.0)  # under pytest, tyro checks its cache by lot
    text = cli(*line.split(), "--help").out
    flags = set(re.findall(r"(?m)^\W*?--([\w.-]+)", text))
    assert flags >= set(shown.split()) and not flags & set(hidden.split())
    assert "Seeds the environments" in text


def test_row_48_a_sweep_shows_ray_only_the_gpu_that_was_asked_for(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert placement("cuda:1", 1, is_local=True) == ("cuda", {"CUDA_VISIBLE_DEVICES": "1"})
    assert placement("cuda", 1, is_local=False) == ("cuda", {})
    with pytest.raises(ConfigError, match="give --device cuda, not cuda:1"):
        placement("cuda:1", 1, is_local=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert placement("cuda:1", 0.5, is_local=True) == ("cuda", {"CUDA_VISIBLE_DEVICES": "6"})
    with pytest.raises(ConfigError, match="there is no cuda:2"):
        placement("cuda:2", 1, is_local=True)
