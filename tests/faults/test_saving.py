"""Faults 22 to 25: saving and loading. Fault 26 is with the ONNX tests."""

import json
import resource
import subprocess
import sys
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave import load_policy, open_run
from rlweave.cli import main
from rlweave.framework import CheckpointError, RlweaveWarning
from rlweave.framework.checkpoints import list_checkpoints, read_last_checkpoint
from rlweave.policies import Team
from rlweave.recipes import RECIPES, load_config
from tests.runs import ONLINE, assert_same_run, differences, in_new_process, tiny_config, train


def far_from_zero(env):
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return gym.wrappers.TransformObservation(env, lambda obs: obs + 1000, space)


def test_row_22_a_normalising_policy_acts_the_same_in_a_new_process(tmp_path):
    cases, expected = {}, {}
    # The others have two learners, or a dataset of the plain environment.
    for name in ("pg", "ppo", "dqn", "td3", "sac", "td3-vae", "safe-sac"):
        config = tiny_config(name, wrappers=[f"{__name__}:far_from_zero"])
        with RECIPES[name].build(config, tmp_path / name) as task:
            task.run(max_env_steps=300)  # past an evaluation
        policy, (normalizer,) = task.objects["policy"], task.objects["policy"].prepare.steps
        assert normalizer.moments.count == task.ctx.env_step  # evaluation has added nothing
        assert normalizer.mean.sub(1000).abs().max() < 8
        obs = normalizer.mean + policy.normal(20, len(normalizer.mean)) / normalizer.scale
        cases[str(tmp_path / name)] = obs.tolist()
        expected[str(tmp_path / name)] = [policy.act(row).tolist() for row in obs.numpy()]
    program = (
        "import json, sys, rlweave; print(json.dumps({run: [*map(lambda a: a.tolist(), "
        "map(rlweave.load_policy(run).act, rows))] for run, rows in json.load(sys.stdin).items()}))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program], input=json.dumps(cases).encode()
    )
    assert json.loads(printed) == expected


def resume_cases():
    for name in ONLINE:
        yield pytest.param(name, None, {}, id=name)
        variants = {
            "workers": (None, {"env_workers": 2}),
            "compiled": (None, {"compile": True}),
            "compiled-workers": (None, {"compile": True, "env_workers": 2}),
        }
        short = {"env_kwargs": {"max_episode_steps": 90}}
        if name == "coadapt":
            short = {"env_kwargs": {"max_episode_steps": 30}}
            variants["cheetah-workers"] = ("rlweave/DesignCheetah-v0", {**short, "env_workers": 2})
            variants["cheetah"] = ("rlweave/DesignCheetah-v0", short)
        elif name not in ("sac-her", "mappo"):  # these have no goals, and one agent
            is_greedy = name in ("dqn", "rainbow", "pqn")
            lander = f"LunarLander{'' if is_greedy or name in ('pg', 'ppo') else 'Continuous'}-v3"
            variants["lander"] = (lander, {})
            variants["lander-workers"] = (lander, {"env_workers": 2})
            if not is_greedy:
                variants["cheetah"] = ("HalfCheetah-v5", short)
        for label, case in variants.items():
            yield pytest.param(name, *case, id=f"{name}-{label}", marks=pytest.mark.slow)
    for label, name, env, changes in [
        ("recurrent-masked", "ppo", "Taxi-v4", {"policy": {"lstm_size": 8}}),
        ("native", "ppo", None, {"vector": "native"}),
        ("envpool", "dqn", None, {"vector": "envpool"}),
        ("images", "dqn", "rlweave/Catch-v0", {"wrappers": ["FrameStackObservation(2)"]}),
    ]:
        yield pytest.param(name, env, changes, id=f"{name}-{label}", marks=pytest.mark.slow)


@pytest.mark.filterwarnings(
    "ignore:.*precision lowered",
    "ignore:builtin type .* has no __module__",
    "error:this resume is not exact",
)
@pytest.mark.parametrize(("name", "env", "changes"), list(resume_cases()))
def test_row_23_a_resumed_run_is_the_run_left_alone(tmp_path, name, env, changes):
    whole = train(tiny_config(name, env, max_env_steps=660, **changes), tmp_path / "whole")
    halves = train(tiny_config(name, env, max_env_steps=330, **changes), tmp_path / "halves")
    if env or changes or name in ("ppo", "dqn", "sac"):
        in_new_process("resume", halves, "--max-env-steps", 660)
    else:  # starting a process takes longer than the run; each recipe's slow cases do that
        open_run(halves).resume(max_env_steps=660)
    assert_same_run(whole, halves)
    assert load_config(whole / "config.toml") == load_config(halves / "config.toml")
    best = not name.startswith("trex")  # the true reward chooses none of its policies
    assert not differences(*[load_policy(run, best=best).weights() for run in (whole, halves)])


@pytest.mark.parametrize("name", ONLINE)
def test_row_24_after_five_saves_and_loads_everything_still_learns(tmp_path, name):
    config = tiny_config(name, max_env_steps=100)
    folder = train(config, tmp_path / "run")
    text = (folder / "config.toml").read_bytes()
    for _ in range(5):
        assert main(["resume", str(folder)]) == 0
    assert (folder / "config.toml").read_bytes() == text
    with RECIPES[name].build(config, folder).resume(folder) as task:
        policy, loaded = task.objects["policy"], load_policy(folder)
        if isinstance(policy, Team):
            (policy,), (loaded,) = policy.policies.values(), loaded.policies.values()
            keys = {"actor_keys": ["observation"], "critic_keys": ["observation", "world_state"]}
            config = config.merged({"policy": keys})
        for built in (policy, loaded):
            assert getattr(built, "inner", built).options == config.policy
        before = {key: weight.clone() for key, weight in policy.named_parameters()}
        task.run(max_env_steps=400)
    trained = {key: weight for key, weight in policy.named_parameters() if weight.requires_grad}
    assert name != "sac" or "temperature.log" in trained
    assert [key for key, weight in trained.items() if torch.equal(weight, before[key])] == []


@pytest.fixture
def run(tmp_path):
    return train(tiny_config("dqn", max_env_steps=500), tmp_path / "run")


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_weight(path):
    with zipfile.ZipFile(path) as archive:
        tensor = max(
            (i for i in archive.infolist() if "/data/" in i.filename), key=lambda i: i.file_size
        )
    data = bytearray(path.read_bytes())
    data[tensor.header_offset + 500] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [cut_off, flip_a_weight, lambda path: path.write_bytes(b"")])
def test_row_25_a_damaged_checkpoint_is_named_and_the_one_before_it_loads(tmp_path, run, damage):
    last = list_checkpoints(run)[-1]
    damage(last)
    with pytest.raises(CheckpointError, match=f"{last.name} is cut off, damaged"):
        read_last_checkpoint(last)
    with pytest.warns(RlweaveWarning, match="using the checkpoint before it"):
        assert main(["resume", str(run)]) == 0
    assert_same_run(run, train(tiny_config("dqn", max_env_steps=500), tmp_path / "undamaged"))


def test_row_25_a_newer_format_is_refused(run, capsys):
    older, last = list_checkpoints(run)
    torch.save({**torch.load(last), "format": 99}, last)
    assert main(["resume", str(run)]) == 1
    assert "has format 99, and this rlweave reads up to format 3" in capsys.readouterr().err
    assert read_last_checkpoint(older)["context"]["env_step"] == 416


def test_row_25_a_full_disk_is_named_and_loses_nothing(tmp_path, run):
    before, limits = list_checkpoints(run), resource.getrlimit(resource.RLIMIT_FSIZE)
    with RECIPES["dqn"].build(tiny_config("dqn"), run).resume(run) as task:
        # The system now fails any write past this size, as it would on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (before[-1].stat().st_size // 2, limits[1]))
        try:
            with pytest.raises(CheckpointError, match=r"cannot write .*iteration.*free space"):
                task.run(max_env_steps=700)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted((run / "checkpoints").iterdir()) == before
    assert main(["resume", str(run), "--max-env-steps", "700"]) == 0
    assert_same_run(run, train(tiny_config("dqn", max_env_steps=700), tmp_path / "roomy"))


def test_loading_runs_no_code(run):
    class Trap:
        def __reduce__(self):
            return open, (str(run / "sprung"), "w")

    torch.save({"format": 1, "kind": "policy", "content": Trap()}, run / "policies" / "latest.pt")
    with pytest.raises(CheckpointError, match="not an rlweave file"):
        load_policy(run)
    assert not (run / "sprung").exists()
