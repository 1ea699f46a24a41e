"""What must hold on a GPU. Without one, these are skipped."""

import pytest
import torch
from torch.testing import assert_close

from rlweave import load_policy
from rlweave.cli import main
from rlweave.framework.batch import as_dict
from rlweave.recipes import RECIPES
from tests.policies.cases import KINDS, Encoder, make_batch, make_policy, stay_near_zero
from tests.runs import assert_same_run, tiny_config, train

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
