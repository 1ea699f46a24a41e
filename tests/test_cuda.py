"""What must hold on a GPU. Without one, these are skipped."""

import copy
import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.testing import assert_close

from rlweave import load_policy
from rlweave.cli import main
from rlweave.framework.batch import as_dict
from rlweave.policies import DQNPolicy, PPOPolicy, TD3Policy
from rlweave.policies.compiling import CompiledUpdate
from rlweave.policies.cuda_graphs import MOST_CAPTURES
from rlweave.recipes import RECIPES
from tests.policies.cases import KINDS, make_batch, make_policy
from tests.policies.test_acting import HYBRID, MIXED
from tests.policies.test_compiling import Encoder, stay_near_zero
from tests.policies.test_export import exported, make
from tests.runs import assert_same_run, tiny_config, train

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning"),
]
CUDA = torch.device("cuda")
CLOSE = {"atol": 1e-4, "rtol": 1e-3, "check_device": False}


def launches(function, *arguments):
    """How many graphs a call launches, and how many single kernels."""
    with torch.profiler.profile() as profile:
        function(*arguments)
    names = [event.name for event in profile.events()]
    return names.count("cudaGraphLaunch"), sum("LaunchKernel" in name for name in names)


def assert_learns_as_on_the_cpu(name, compile, options=dict, **batch_options):
    cpu = make_policy(name, **options())
    cuda = make_policy(name, device=CUDA, compile=compile, **options())
    outputs, expected = [], []
    for seed, rate in enumerate([1e-2, 1e-3, 5e-3, 0.0, 1e-3, 2e-3, 1e-3, 1e-3]):
        batch = make_batch(name, seed=seed, **batch_options)
        with torch.compiler.set_stance("default" if seed < 2 else "fail_on_recompile"):
            outputs.append(as_dict(cuda.learn(batch, learning_rate=rate)))
        expected.append(as_dict(cpu.learn(batch, learning_rate=rate)))
        assert_close(*[as_dict(policy.collect(batch.obs)[0]) for policy in (cuda, cpu)], **CLOSE)
    assert_close(outputs, expected, **CLOSE)  # at the end, in case a replay overwrote one
    assert_close(cuda.state_dict(), cpu.state_dict(), **CLOSE)
    if compile:
        graphs, kernels = launches(cuda.learn, batch)
        assert graphs == 1 and kernels <= 4  # those set dials and copy results


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_a_policy_learns_and_acts_as_on_the_cpu(name, compile):
    assert_learns_as_on_the_cpu(name, compile)


@pytest.mark.parametrize("compile", [False, True])
def test_a_recurrent_policy_learns_as_on_the_cpu(compile):
    assert_learns_as_on_the_cpu("ppo", compile, lambda: {"lstm_size": 4}, lstm_size=4)


def test_a_users_encoder_and_loss_join_the_graph():
    assert_learns_as_on_the_cpu(
        "ppo", True, lambda: {"encoder": Encoder(), "extra_loss": stay_near_zero}
    )


@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_stays_near_float32(compile):
    batch, options = make_batch("sac"), {"hidden_sizes": (16, 16), "device": CUDA}
    full = make_policy("sac", **options)
    half = make_policy("sac", precision="bfloat16", compile=compile, **options)
    for _ in range(4):
        norms = [policy.learn(batch).critic_grad_norm for policy in (full, half)]
        assert norms[0] != norms[1]
        assert_close(*norms, rtol=0.02, atol=0)


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_graph_follows_batches_and_weights_wherever_they_lie(is_stock):
    weight, total = torch.ones(3, device=CUDA), torch.zeros(3, device=CUDA)

    def update(batch):
        total.add_(batch["x"] * weight)
        return {"sum": total.sum(), "kept": torch.dropout(weight.repeat(99), 0.5, train=True) > 0}

    compiled, outputs = CompiledUpdate(update, CUDA, lambda: is_stock), []
    for k in range(1, 7):
        if k == 5:
            weight.data, total.data = weight * 10, torch.zeros_like(total)
        outputs.append(compiled({"x": (torch.arange(6.0, device=CUDA) * k)[::2]}))
    assert [output["sum"].item() for output in outputs] == [6, 18, 36, 60, 300, 660]
    assert len({tuple(output["kept"].tolist()) for output in outputs}) == 6
    assert launches(compiled, {"x": torch.ones(6, device=CUDA)[::2]})[0] == 1


def test_a_batch_that_the_update_edits_is_edited_where_it_lies():
    def update(batch):
        return {"sum": batch["x"].add_(1).sum()}

    compiled = CompiledUpdate(update, CUDA, lambda: True)
    for k in range(MOST_CAPTURES + 4):
        x = torch.full((3,), float(k), device=CUDA)
        assert compiled({"x": x})["sum"] == x.sum() == 3 * (k + 1)


@pytest.mark.parametrize("obstacle", ["counts on the CPU", "waits for the GPU"])
def test_an_update_that_no_graph_can_hold_is_run_whole(obstacle):
    count = torch.zeros(2, device="cpu" if "CPU" in obstacle else CUDA)

    def update(batch):
        count.add_(1)
        x = batch["x"]
        return {"y": x.diag().inverse().sum() if "waits" in obstacle else (1 / x).sum()}

    compiled = CompiledUpdate(update, CUDA, lambda: True)
    for k in (1, 2, 4, 8):
        assert compiled({"x": torch.full((2,), 1 / k, device=CUDA)})["y"] == 2 * k
    assert count.tolist() == [4, 4] and not compiled.is_eager
    assert torch.rand(2, device=CUDA).unique().numel() == 2  # a broken capture breaks the generator


def test_acting_is_one_graph_for_nested_spaces_masks_and_memory():
    options = {"hidden_sizes": (8,), "lstm_size": 5, "normalize_observations": True}
    cpu, cuda = (PPOPolicy(MIXED, HYBRID, device=device, **options) for device in ("cpu", CUDA))
    rng, chosen = np.random.default_rng(0), []
    for rows in range(1, MOST_CAPTURES + 3):
        for _ in range(3):
            obs, mask = cpu.observations.sample(rng, rows, None), rng.random((rows, 5)) < 0.7
            mask[:, ::2] = True
            chosen.append([policy.collect(obs, action_mask=mask) for policy in (cpu, cuda)])
        for policy in (cpu, cuda):
            policy.reset(np.ones(rows, bool))
    assert_close(*zip(*chosen, strict=True), **CLOSE)  # at the end, in case one was overwritten
    policy = make_policy("sac", device=CUDA)
    policy.act([0.0, 1.0, 0.0])
    assert launches(policy.act, [1.0, 0.0, 0.0]) == (1, 0)


def test_acting_follows_weights_that_get_new_memory_and_a_copy_has_its_own():
    policy = TD3Policy(Box(-1, 1, (1,)), Box(-1, 1, (1,)), hidden_sizes=(), device=CUDA)
    before, twin = policy.act([0.0]), copy.deepcopy(policy)
    weights = torch.tensor([0.0, -100.0], device=CUDA)
    nn.utils.vector_to_parameters(weights, policy.actor.parameters())
    assert (policy.act([0.0]), twin.act([0.0])) == (-1, before)


def test_a_policy_exports_to_onnx(tmp_path):
    policy = make(DQNPolicy, space := Box(-1, 1, (3,)), Discrete(4, start=-1))
    cuda = DQNPolicy(space, policy.action_space, hidden_sizes=(16,), device=CUDA)
    cuda.copy_from(policy)
    obs = np.stack([space.sample() for _ in range(20)])
    assert exported(cuda, tmp_path)({"obs": obs})["action"].tolist() == [*map(policy.act, obs)]


def assert_resumes_exactly(config, folder):
    limit = f"max_{config.unit}"
    half, whole = (30, 60) if config.unit == "train_iters" else (330, 660)
    train(config.merged({limit: whole}), folder / "whole")
    parts = train(config.merged({limit: half}), folder / "parts")
    assert main(["resume", str(parts), f"--{limit.replace('_', '-')}", str(whole)]) == 0
    assert_same_run(folder / "whole", parts)
    for device in ("cpu", "cuda"):
        weights = load_policy(parts, device=device).weights().values()
        assert {x.device.type for x in weights} == {device}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_resumes_exactly_and_its_policy_loads_anywhere(recipe, compile, tmp_path):
    assert_resumes_exactly(tiny_config(recipe, device="cuda", compile=compile), tmp_path)


@pytest.mark.parametrize("compile", [False, True])
def test_a_run_on_images_resumes_exactly_with_worker_processes(compile, tmp_path):
    config = tiny_config("dqn", "rlweave/Catch-v0", device="cuda", compile=compile, env_workers=2)
    assert_resumes_exactly(config, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "least"),
    [
        ("ppo --env CartPole-v1", 490),
        ("ppo --env rlweave/Catch-v0", 0.9),
        ("sac --env Pendulum-v1", -180),
        ("sac --env Pendulum-v1 --policy.precision bfloat16", -180),
    ],
)
def test_a_compiled_preset_learns(tmp_path, capsys, command, least):
    flags = [*command.split(), "--device", "cuda", "--compile", "--run-dir", str(tmp_path)]
    assert main(["train", *flags]) == 0
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--episodes", "50", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] >= least
