import json
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from rlweave import load_policy
from rlweave.framework import RlweaveWarning
from rlweave.recipes import load_config
from tests.cli.conftest import TINY_PPO


def saved(folder):
    return tomllib.loads((Path(folder) / "config.toml").read_text(encoding="utf-8"))


def same_weights(first, second):
    ours, theirs = load_policy(first).weights(), load_policy(second).weights()
    return all(torch.equal(ours[key], theirs[key]) for key in ours)


def logged(folder):
    rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if not k.startswith("speed/")} for row in rows]


def test_help_lists_the_commands_without_loading_torch():
    code = "import sys, rlweave.cli as c; c.main(['--help']); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    for command in ("train", "resume", "eval", "plot", "export", "describe", "script"):
        assert f"\n  {command} " in done.stdout


@pytest.mark.parametrize(
    "command", ["train", "train sac", "resume", "eval", "plot", "export", "describe", "script dqn"]
)
def test_each_command_has_help(cli, command):
    assert f"usage: rlweave {command}" in cli(*command.split(), "--help").out


def test_a_run_folder_is_complete(trained):
    names = {str(path.relative_to(trained)) for path in trained.rglob("*")}
    assert {"versions.json", "log.txt", "policies/latest.pt", "policies/best.pt"} <= names
    assert "checkpoints/iteration-0000000004.pt" in names
    assert [row["env_step"] for row in logged(trained)] == [32, 64, 96, 128]


def test_a_saved_config_repeats_the_run(cli, trained):
    cli("train", "--config", trained / "config.toml", "--run-dir", "again")
    cli("train", "--config", trained / "config.toml", "--run-dir", "other", "--seed", 1)
    assert same_weights(trained, "again")
    assert logged(trained) == logged("again")
    assert saved(trained) == saved("again")
    assert not same_weights(trained, "other")


def test_flags_beat_the_config_which_beats_the_preset(cli):
    Path("my.toml").write_text("epochs = 3\nbatch_size = 8\n[policy]\nlearning_rate = 0.5\n")
    flags = "--epochs", 4, "--policy.clip-range", 0.3, "--max-env-steps", 0, "--run-dir", "run"
    cli("train", "ppo", "--env", "HalfCheetah-v5", "--config", "my.toml", *flags)
    config = saved("run")
    assert (config["epochs"], config["policy"]["clip_range"]) == (4, 0.3)
    assert (config["batch_size"], config["policy"]["learning_rate"]) == (8, 0.5)
    assert (config["gae_lambda"], config["policy"]["gamma"]) == (0.92, 0.98)


def test_preset_none_gives_the_defaults(cli):
    cli("train", *TINY_PPO, "--preset", "none", "--run-dir", "run")
    assert saved("run")["gae_lambda"] == 0.95


def test_numbers_and_keywords_as_people_type_them(cli):
    flags = "--max-env-steps", "1e2", "--buffer-size", "1_000", "--eval-env-steps", "none"
    keywords = "--env-kwargs", "is_slippery=false", "map_name=8x8", '{"desc": null}'
    cli("train", "dqn", "--env", "FrozenLake-v1", *flags, *keywords, "--run-dir", "run")
    config = saved("run")
    assert (config["max_env_steps"], config["buffer_size"]) == (100, 1000)
    assert config["eval_env_steps"] == "None"
    assert config["env_kwargs"] == {"is_slippery": False, "map_name": "8x8", "desc": "None"}
    assert load_policy("run").observation_space.n == 64


def test_profile_counts_each_middlewares_calls(cli):
    lines = cli("train", *TINY_PPO, "--profile").out.splitlines()
    calls = {words[0]: words[1] for words in map(str.split, lines)}
    assert (calls["inferencer"], calls["gae_estimator"], calls["trainer"]) == ("64", "4", "8")


def test_default_folders_never_collide(cli):
    for _ in range(2):
        out = cli("train", *TINY_PPO, "--seed", 3).out
    names = sorted(path.name for path in Path("runs").iterdir())
    assert names == ["ppo-CartPole-v1-seed3", "ppo-CartPole-v1-seed3-2"]
    assert "rlweave eval runs/ppo-CartPole-v1-seed3-2" in out


def test_the_suggested_command_is_quoted(cli):
    assert "rlweave eval 'my $run'" in cli("train", *TINY_PPO, "--run-dir", "my $run").out


def test_overwrite_is_needed_and_deletes_only_the_run(cli):
    cli("train", *TINY_PPO, "--run-dir", "run")
    own = [Path("run/notes.txt"), Path("run/policies/mine.py")]
    for path in own:
        path.write_text("mine")
    assert "--overwrite" in cli("train", *TINY_PPO, "--run-dir", "run", "--seed", 1, code=2).err
    cli("train", "dqn", "--env", "Pendulum-v1", "--run-dir", "run", "--overwrite", code=2)
    assert (saved("run")["seed"], len(logged("run"))) == (0, 4)
    cli("train", *TINY_PPO, "--run-dir", "run", "--max-env-steps", 32, "--overwrite")
    assert len(logged("run")) == 1
    assert [p.name for p in Path("run/checkpoints").iterdir()] == ["iteration-0000000001.pt"]
    assert not Path("run/policies/best.pt").exists()
    assert all(path.read_text() == "mine" for path in own)


def test_a_module_in_the_working_directory(cli):
    Path("my_lab.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Brief-v0', 'gymnasium.envs.classic_control:CartPoleEnv', "
        "max_episode_steps=3)\n"
    )
    try:
        cli("train", *TINY_PPO, "--env", "my_lab:Brief-v0")
        result = cli("eval", "runs/ppo-my_lab-Brief-v0-seed0", "--json", "--episodes", 2)
    finally:
        sys.modules.pop("my_lab", None)
        gym.registry.pop("Brief-v0", None)
    assert json.loads(result.out)["returns"] == [3, 3]


PPO = "train ppo --env CartPole-v1"
BAD_INPUT = {
    "trian": "did you mean 'train'?",
    "train": "pg, ppo, dqn, td3, sac",
    "train pop --env CartPole-v1": "did you mean 'ppo'?",
    "train ppo": "--env CartPole-v1",
    "train ppo --env": "expected one argument",
    "train ppo --env CartPol-v1": "did you mean 'CartPole-v1'?",
    "train ppo --env absent_module:X-v0": "cannot import 'absent_module'",
    "train dqn --env Pendulum-v1": "DQN needs a Discrete action space",
    "train sac --env CartPole-v1": "SAC needs Box actions",
    "train dqn --env CartPole-v1 --buffer-size 1e14": "buffer_size",
    f"{PPO} --policy.lerning-rate 1": "--policy.learning-rate",
    f"{PPO} --num-envs -1": "num_envs must be at least 1",
    "train dqn --env CartPole-v1 --updates 1e9": "updates must be at least 1 and at most",
    f"{PPO} --epochs 1e9": "epochs must be at least 1 and at most",
    f"{PPO} --policy.hidden-sizes -4": "hidden_sizes must be at least 1",
    f"{PPO} --max-env-steps 1.5": "'1.5' is not a whole number",
    f"{PPO} --policy.gamma high": "'high' is not a number",
    f"{PPO} --device cuda:99": "cannot use the device 'cuda:99'",
    f"{PPO} --device gpu": "cannot use the device 'gpu'",
    f"{PPO} --env-kwargs nope": "write key=value",
    f"{PPO} --env-kwargs nope=1": "unexpected keyword argument 'nope'",
    f"{PPO} --wrappers FrameStack(4)": "did you mean 'FrameStackObservation'?",
    f"{PPO} --wrappers FrameStackObservation": "stack_size",
    f"{PPO} --wrappers TimeLimit(5": "cannot read the wrapper",
    f"{PPO} --config absent.toml": "absent.toml: No such file",
    f"{PPO} --preset nothing-like-it": "no preset",
    f"{PPO} --stop-value 9 --eval-env-steps None": "stop_value needs evaluations",
}


@pytest.mark.parametrize("folder", [[], ["--run-dir", "new/run"]], ids=["default", "named"])
@pytest.mark.parametrize("line", BAD_INPUT)
def test_bad_input_gets_one_message_and_leaves_nothing(cli, tmp_path, line, folder):
    result = cli(*line.split(), *folder, code=2)
    assert BAD_INPUT[line] in " ".join(result.err.replace("│", " ").split())
    assert result.err.count("rlweave: error:") + result.err.count("╭") == 1
    assert not result.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "env", "extra"),
    [("mujoco", "HalfCheetah-v5", "mujoco"), ("ale_py", "ALE/Pong-v5", "atari")],
)
def test_a_missing_extra_names_its_command(cli, tmp_path, monkeypatch, module, env, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "rlweave[{extra}]"' in cli("train", "ppo", "--env", env, code=1).err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", ["notes", "notes/run"])
def test_a_run_dir_that_is_a_file(cli, folder):
    Path("notes").write_text("mine")
    assert "notes is a file" in cli("train", *TINY_PPO, "--run-dir", folder, code=2).err
    assert Path("notes").read_text() == "mine"


def test_an_overwritten_run_comes_back_if_the_new_one_fails_before_a_checkpoint(cli):
    def contents():
        files = (path for path in Path("run").rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files if path.suffix != ".lock"}

    cli("train", *TINY_PPO, "--run-dir", "run")
    before, again = contents(), ("--run-dir", "run", "--overwrite")
    cli("train", "dqn", "--env", "CartPole-v1", "--buffer-size", "1e12", *again, code=2)
    assert contents() == before
    for name in ("policy.onnx", "policies/rescued.pt"):
        Path("run", name).write_text("of the old run")
    cli("train", *TINY_PPO, *again)
    assert contents().keys() == before.keys()


def test_a_run_that_outlasts_its_learning_rate_is_warned_of(cli):
    with pytest.warns(RlweaveWarning, match="reaches 0 at 64 steps"):
        cli("train", *TINY_PPO, "--decay-env-steps", 64, "--decay-to", 0)


def test_keywords_for_the_environment_are_laid_over_the_files(cli):
    Path("a.toml").write_text("env_kwargs = { max_episode_steps = 3, sutton_barto_reward = false }")
    flags = "--config", "a.toml", "--env-kwargs", "sutton_barto_reward=true", "--run-dir", "run"
    cli("train", *TINY_PPO, *flags)
    assert saved("run")["env_kwargs"] == {"max_episode_steps": 3, "sutton_barto_reward": True}


def test_a_warm_start_keeps_its_whole_path_and_repeated_keys_are_joined(cli):
    cli("train", *TINY_PPO, "--run-dir", "first")
    cli("train", *TINY_PPO, "--init-from", "first", "--run-dir", "second")
    assert load_config("second/config.toml").init_from == str(Path("first").absolute())
    assert "without --init-from" in cli("train", *TINY_PPO, "--init-random", code=2).err
    source = cli("script", "ppo", "--info-keys", "a", "--info-keys", "b").out
    assert 'info_keys=("a", "b")' in source
