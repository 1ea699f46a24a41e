"""What must hold on a GPU. Without one, these are skipped."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from rlweave import load_policy
from rlweave.cli import main
from rlweave.envs import make_env
from rlweave.framework.batch import as_dict
from rlweave.recipes import RECIPES
from tests.policies.cases import KINDS, Encoder, make_batch, make_policy, stay_near_zero
from tests.runs import assert_same_run, tiny_config, train
from tests.tensor import test_device, test_runs, test_tasks
from tests.tensor.pipelines import build
from tests.tensor.test_both_paths import bundled

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning"),
    pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores"),
]


def assert_learns_as_on_the_cpu(name, compile, options=dict):
    cpu = make_policy(name, **options())
    cuda = make_policy(name, device="cuda", compile=compile, **options())
    outputs, expected = [], []
    for seed, rate in enumerate([1e-2, 1e-3, 5e-3, 0.0, 1e-3, 2e-3]):
        batch = make_batch(name, seed=seed)
        with torch.compiler.set_stance("default" if seed < 2 else "fail_on_recompile"):
            outputs.append(as_dict(cuda.learn(batch, learning_rate=rate)))
        expected.append(as_dict(cpu.learn(batch, learning_rate=rate)))
    close = {"atol": 1e-4, "rtol": 1e-3, "check_device": False}
    assert_close(outputs, expected, **close)  # at the end, in case a replay overwrote one
    assert_close(cuda.state_dict(), cpu.state_dict(), **close)
    for obs in batch.obs[:3].numpy():
        assert_close(cuda.act(obs, deterministic=False), cpu.act(obs, deterministic=False), **close)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_a_policy_learns_and_acts_as_on_the_cpu(name, compile):
    assert_learns_as_on_the_cpu(name, compile)


def test_a_users_encoder_and_loss_compile():
    assert_learns_as_on_the_cpu(
        "ppo", True, lambda: {"encoder": Encoder(), "extra_loss": stay_near_zero}
    )


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_resumes_exactly_and_its_policy_loads_on_the_cpu(recipe, compile, tmp_path):
    config = tiny_config(recipe, device="cuda", compile=compile)
    limit = f"max_{config.unit}"
    half, whole = (30, 60) if config.unit == "train_iters" else (330, 660)
    train(config.merged({limit: whole}), tmp_path / "whole")
    parts = train(config.merged({limit: half}), tmp_path / "parts")
    assert main(["resume", str(parts), f"--{limit.replace('_', '-')}", str(whole)]) == 0
    assert_same_run(tmp_path / "whole", parts)
    assert {x.device.type for x in load_policy(parts).weights().values()} == {"cpu"}


@pytest.mark.parametrize("name", test_tasks.TASKS)
def test_a_bundled_task_follows_gymnasium(name):
    assert test_tasks.assert_follows_gymnasium(name, "cuda")


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(("recipe", "changes"), test_runs.RECIPES)
def test_a_run_on_a_simulator_resumes_exactly(recipe, changes, compile, tmp_path):
    test_runs.assert_resumes_exactly(recipe, tmp_path, device="cuda", compile=compile, **changes)
    assert main(["eval", str(tmp_path / "whole")]) == 0  # on the CPU


def tensor_run(case, compile, **sizes):
    name, options = test_device.CASES[case]
    keywords = test_device.EVERYTHING | options() | sizes
    return build(name, bundled(name, device="cuda"), compile=compile, **keywords)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("case", test_device.CASES)
def test_the_host_waits_no_more_often_for_more_steps_and_updates(case, compile):
    waits = []
    for steps, updates in ((12, 1), (36, 4)):
        run = tensor_run(case, compile, steps=steps, updates=updates)
        run.task.run(max_iterations=6)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                run.task.run(max_iterations=7)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing" in str(each.message) for each in caught))
    assert 0 < waits[1] <= waits[0]


@pytest.mark.parametrize("case", ["ppo", "recurrent", "adaptive", "dqn", "sac", "td3"])
def test_acting_and_the_update_replay_as_graphs_and_learn_as_eagerly(case):
    eager, compiled = (tensor_run(case, compile, batch_size=32) for compile in (False, True))
    eager.task.run(max_iterations=7)
    compiled.task.run(max_iterations=6)
    before = compiled.ctx.train_iter
    with torch.profiler.profile() as profile:
        compiled.task.run(max_iterations=7)
    launches = sum(event.name == "cudaGraphLaunch" for event in profile.events())
    assert launches >= 6 + compiled.ctx.train_iter - before
    assert_close(*([*run.policy.parameters()] for run in (eager, compiled)), atol=1e-3, rtol=1e-2)


def test_a_batch_of_frames_is_copied_as_bytes_without_a_wait():
    run = build("dqn", make_env("rlweave/Catch-v0", 2), device="cuda")
    run.task.run(max_iterations=1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        obs = run.policy.on_device(run.buffer.sample(8))["obs"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (obs.device.type, obs.dtype) == ("cuda", torch.uint8)
