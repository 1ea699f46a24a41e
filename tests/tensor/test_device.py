"""Data stay on their device: few host reads, and no mixing with the host's tensors."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlweave import OnlineRLContext, Task, repeat
from rlweave.data import RolloutStorage
from rlweave.envs import make_env
from rlweave.framework import NonFiniteError
from rlweave.middleware import evaluator, inferencer, logger, rolloutor, trainer
from rlweave.policies import SACPolicy
from rlweave.recipes import RECIPES
from tests.policies.cases import NEEDS_ACCEL
from tests.runs import logged, tiny_config, train
from tests.tensor.fakes import Counter
from tests.tensor.far import FAR, far_device, same_noise  # noqa: F401
from tests.tensor.pipelines import KINDS, build
from tests.tensor.reads import HostReads
from tests.tensor.test_both_paths import bundled

EVERYTHING = {"normalize_observations": True, "n_step": 3, "prioritized": True, "scaled": True}
pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")


class OwnSAC(SACPolicy):
    """A user's policy, whose noise is NumPy's."""

    def draw_noise(self, rng, rows):
        return rng.laplace(size=(rows, self.noise_size)).astype(np.float32)


def own_parts():
    layers = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Dropout(0.1))
    return {"encoder": layers, "extra_loss": lambda policy, batch: batch["reward"].mean() * 0}


CASES = {
    **{name: (name, dict) for name in KINDS},
    "adaptive": ("ppo", lambda: {"adaptive_kl": 0.01}),
    "own parts": ("recurrent", own_parts),
    "own policy": ("sac", lambda: {"kind": OwnSAC, **own_parts()}),
}


def reads_of_an_iteration(case, folder, steps, updates):
    name, options = CASES[case]
    run = build(name, bundled(name), steps=steps, updates=updates, **EVERYTHING, **options())
    run.task.use(logger(folder, env_steps=1, console=False)).run(max_iterations=1)
    with HostReads() as reads:
        run.task.run(max_iterations=2)
    return reads.counts


@pytest.mark.parametrize("case", CASES)
def test_host_reads_do_not_grow_with_the_steps_or_the_updates(case, tmp_path, monkeypatch):
    # Only on the CPU does `values` look for the observations that it has met already.
    every_row = lambda data, shape, stride: torch.arange(shape.numel())  # noqa: E731
    monkeypatch.setattr("rlweave.policies.core.actor_critic._new_rows", every_row)
    few = reads_of_an_iteration(case, tmp_path / "few", 12, 1)
    assert few == reads_of_an_iteration(case, tmp_path / "many", 36, 4)
    assert 2 <= few.total() <= 8


def test_the_counter_sees_a_read():
    with HostReads() as reads:
        x = torch.ones(3)
        _ = x.sum().item(), bool(x[0]), np.asarray(x), x[x > 0], x.nonzero(), x * 2
    assert reads.counts.total() == 5


def test_a_hand_made_loop_reads_once_an_iteration_too():
    env, storage = bundled("sac"), RolloutStorage(2)
    policy = build("sac", env).policy
    steps = repeat(inferencer(policy, env), rolloutor(policy, env, storage), times=22)
    with HostReads() as reads:
        ctx = Task(OnlineRLContext()).use(steps).run(max_iterations=1)
    assert (reads.counts.total(), ctx.env_episode, len(storage)) == (1, 10, 22)


def test_a_loop_that_waits_for_an_episode_sees_it_at_once():
    env, ctx = bundled("sac"), OnlineRLContext()
    policy = build("sac", env).policy
    step = inferencer(policy, env), rolloutor(policy, env, RolloutStorage())
    repeat(*step, until=lambda ctx: ctx.env_episode)(ctx)
    assert (ctx.env_step, ctx.env_episode) == (55, 5)


def test_a_loss_that_is_not_finite_ends_the_iteration_before_anything_is_saved():
    class Diverging:
        updates = 0

        def learn(self, batch):
            self.updates += 1
            return {"loss": torch.tensor(torch.nan if self.updates == 2 else 1.0)}

    run, saved = build("sac", bundled("sac")), []
    later = repeat(trainer(Diverging(), name="other"), times=3)
    with pytest.raises(NonFiniteError, match=r"other/loss is nan in update 4 \(env_step 30\)"):
        run.task.use(later, lambda ctx: ctx.defer(saved.append)).run(max_iterations=1)
    assert not saved


def trained(case, device, policy_device=None):
    """Two iterations, then two more in a new pipeline that has loaded the first one's state."""
    state, (name, options) = None, CASES[case]
    for iterations in (2, 4):
        torch.manual_seed(0)
        env = bundled(name, blind=False, device=device)
        env.simulator.given.step = _without_some_last_observations(env.simulator.given.step)
        keywords = EVERYTHING | options() | {"device": policy_device or device}
        run = build(name, env, batch_size=16, random_steps=20 * (name == "sac"), **keywords)
        run.task.use(evaluator(run.policy, env, episodes=2))
        if state is not None:
            run.task.load_state_dict(state)
        run.task.run(max_iterations=iterations)
        state = _on_the_host(run.task.state_dict(copy=False))
    return run.ctx.eval_value, {k: x.cpu() for k, x in run.policy.named_parameters()}


def _without_some_last_observations(step):
    def wrapped(action):
        *results, info = step(action)
        return *results, info | {"_final_obs": torch.arange(5, device=action.device) < 3}

    return wrapped


def _on_the_host(value):
    if isinstance(value, dict):
        return {key: _on_the_host(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_on_the_host, value))
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


@pytest.mark.parametrize("case", [*KINDS, "adaptive"])
@pytest.mark.usefixtures("same_noise")
def test_on_another_device_a_run_trains_resumes_and_scores_as_on_the_cpu(case):
    with far_device():
        far = trained(case, FAR)
    assert_close(far, trained(case, "cpu"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("devices", [(FAR, "cpu"), ("cpu", FAR)])
@pytest.mark.parametrize("case", ["recurrent", "sac"])
@pytest.mark.usefixtures("same_noise")
def test_the_simulator_and_the_policy_may_be_on_different_devices(case, devices):
    with far_device():
        far = trained(case, *devices)
    assert_close(far, trained(case, "cpu"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_frames_of_ordinary_environments_are_bytes_until_they_are_on_the_device(name):
    with far_device() as device:
        env = make_env("rlweave/Catch-v0", 2)
        run = build(name, env, device=FAR)
        device.uploads.clear()
        run.task.run(max_iterations=2)
    shape = env.observation_space.shape
    assert {dtype for dtype, size in device.uploads if size[-len(shape) :] == shape} == {
        torch.uint8
    }
    assert run.ctx.train_iter > 0


def test_pictures_from_a_simulator_stay_bytes_in_the_buffer():
    class Camera(Counter):
        def observe(self):
            return self.steps.byte()[:, None, None, None].expand(-1, 32, 32, 3)

    camera = Camera(discrete=True)
    camera.single_observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    run = build("dqn", make_env(camera, vector="tensor"), n_step=2)
    run.task.run(max_iterations=2)
    held = run.buffer[:]
    assert held.obs.dtype == torch.uint8
    assert torch.equal(held.next_obs[:, 0, 0, 0].long(), held.episode_step + held.steps)


@NEEDS_ACCEL
@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
@pytest.mark.parametrize(
    "case", [x if x == "adaptive" else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_compiled_acting_and_updates_are_the_eager_ones_and_compile_once(case):
    weights, (name, options) = [], CASES[case]
    for compile in (False, True):
        torch.manual_seed(0)
        keywords = EVERYTHING | options() | {"compile": compile}
        run = build(name, bundled(name), batch_size=16, **keywords)
        for module in run.policy.modules():
            module.p = 0.0  # a compiled dropout draws other numbers
        run.task.run(max_iterations=2)
        with torch.compiler.set_stance("fail_on_recompile" if case != "own parts" else "default"):
            run.task.run(max_iterations=5)
        weights.append([*run.policy.parameters()])
    assert_close(*weights, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("vector", ["separate", "tensor"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_recipe_mixes_devices(recipe, vector, tmp_path):
    config = tiny_config(recipe)
    if vector == "tensor":
        config = config.merged({"env": "CartPole-v1"} if recipe == "ppo-rnd" else {})
        if config.env not in ("CartPole-v1", "Pendulum-v1"):
            pytest.skip("its task has no tensor version")
    limit = {f"max_{config.unit}": 30 if config.unit == "train_iters" else 330}
    with far_device():
        folder = train(config.merged({"device": FAR, "vector": vector, **limit}), tmp_path / "run")
    assert logged(folder)[-1]["train_iter"] > 0
