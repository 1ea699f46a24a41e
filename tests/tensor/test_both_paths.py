"""The same transitions give the same advantages, samples and updates, as arrays or as tensors."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from rlweave import OnlineRLContext, chain
from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import Metrics
from rlweave.framework.batch import as_arrays, as_dict
from rlweave.framework.tree import map_leaves
from rlweave.middleware import collector, epochs, gae_estimator, reward_normalizer, trainer
from rlweave.policies import Moments
from rlweave.policies.nn import epsilon_noise, gumbel_noise, normal_noise
from rlweave.policies.nn.noise import DeviceGenerator
from tests.tensor.fakes import Counter, Forgetful
from tests.tensor.pipelines import KINDS, OFF_POLICY, build

CPU = torch.device("cpu")


class Blind:
    """A bundled task without its last observations."""

    def __init__(self, task):
        self.unwrapped, self.reset = task, task.reset

    def step(self, action):
        return *self.unwrapped.step(action)[:4], {}


def bundled(name, num_envs=5, blind=True, device="cpu"):
    task, short = "CartPole-v1" if name == "dqn" else "Pendulum-v1", {"max_episode_steps": 11}
    how = {"env_kwargs": short, "wrappers": [Blind] * blind, "device": device}
    return make_env(task, num_envs, vector="tensor", **how)


def as_copied_arrays(batch):
    return map_leaves(np.copy, as_arrays(batch))


@pytest.mark.parametrize("blind", [False, True])
@pytest.mark.parametrize("options", [{}, {"lstm_size": 4}, {"adaptive_kl": 1e-4}])
def test_ppo_gets_the_same_advantages_and_updates(options, blind):
    env = bundled("ppo", blind=blind)
    spaces = env.observation_space, env.action_space
    policies = [KINDS["ppo"](*spaces, normalize_observations=True, **options) for _ in range(2)]
    contexts, length = [OnlineRLContext(), OnlineRLContext()], options.get("lstm_size")
    collect = collector(policies[0], env, steps=16)
    learners = [
        chain(
            reward_normalizer(0.9),
            gae_estimator(policy),
            epochs(trainer(policy), times=2, batch_size=32, sequence_length=length),
        )
        for policy in policies
    ]
    for _ in range(3):
        collect(contexts[0])
        contexts[1].trajectories = data = as_copied_arrays(contexts[0].trajectories)
        policies[1].refresh_normalizer(data["obs"][0])
        policies[1].observe(data["obs"].reshape(-1, 3))
        for learn, ctx in zip(learners, contexts, strict=True):
            learn(ctx)
        assert data["valid"].all() != blind
        assert_close(*(as_dict(ctx.trajectories) for ctx in contexts), atol=1e-4, rtol=1e-4)
        assert_close(*([*policy.parameters()] for policy in policies), atol=1e-5, rtol=1e-4)
    assert [ctx.data_device for ctx in contexts] == [CPU, None]
    one, other = (ctx.metrics.summary() for ctx in contexts)
    assert all(one[key] == pytest.approx(other[key], rel=1e-3, abs=1e-5) for key in other)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_an_off_policy_learner_gets_the_same_batches_and_updates(name):
    run, host = build(name, bundled(name), n_step=3, steps=7), ReplayBuffer(1000, n_step=3)
    run.task.use(lambda ctx: host.push(as_copied_arrays(ctx.trajectories))).run(max_iterations=4)
    assert (run.buffer.device, host.device) == (CPU, None)
    policies, noise = [run.policy, copy.deepcopy(run.policy)], torch.randn(len(host), 1)
    policies[1].progress.keeps_tensors = False
    for policy, buffer in zip(policies, (run.buffer, host), strict=True):
        policy.normal = lambda *shape: noise  # the one thing that differs: where it is drawn
        for _ in range(3):
            policy.learn(buffer[:])
    assert_close(as_dict(run.buffer[:]), as_dict(host[:]), atol=0, rtol=0)
    assert_close(*([*policy.parameters()] for policy in policies), atol=0, rtol=0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    capacity=st.integers(1, 40),
    n_step=st.integers(1, 4),
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    pushes=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    base=st.sampled_from([Counter, Forgetful]),
)
def test_a_buffer_on_a_device_holds_what_one_on_the_host_does(
    capacity, n_step, lengths, pushes, base
):
    rewarding = type("Toy", (base,), {"reward": lambda self, action: self.total + action[:, 0]})
    env, ctx = make_env(rewarding(3, lengths=lengths), vector="tensor"), OnlineRLContext()
    policy = KINDS["ppo"](env.observation_space, env.action_space, hidden_sizes=())
    resident, host = (ReplayBuffer(capacity, n_step=n_step) for _ in range(2))
    resident.keep_on(CPU)
    for steps in pushes:
        collector(policy, env, steps=steps)(ctx)
        state, resident = (
            copy.deepcopy(resident.state_dict()),
            ReplayBuffer(capacity, n_step=n_step),
        )
        resident.load_state_dict(state)
        for buffer in (resident, host):
            buffer.push(ctx.trajectories)
        assert resident.device == CPU and len(resident) == len(host)
        if len(host):
            assert_close(as_dict(resident[:]), as_dict(host[:]), atol=0, rtol=0)


def test_two_managers_with_one_seed_never_join_their_episodes():
    def offset(by):
        kind = type("Toy", (Counter,), {"observe": lambda self: by + self.steps[:, None]})
        return make_env(kind(1, lengths=(50,)), vector="tensor")

    buffer, envs = ReplayBuffer(100, n_step=3), [offset(0), offset(100)]
    buffer.keep_on(CPU)
    policy = KINDS["ppo"](envs[0].observation_space, envs[0].action_space)
    for env in envs * 4:
        collector(policy, env, steps=2)(ctx := OnlineRLContext())
        buffer.push(ctx.trajectories)
    assert torch.equal((buffer[:].next_obs - buffer[:].obs).ravel(), buffer[:].steps.float())


def test_priorities_on_a_device_set_the_chances_and_the_weights():
    buffer = PrioritizedReplayBuffer(300, alpha=1.0, beta=1.0)
    buffer.keep_on(CPU)
    buffer.push({"reward": torch.arange(40.0)})
    buffer.update_priorities(torch.arange(40), (torch.arange(40) % 20 == 3) * torch.arange(40.0))
    buffer.push({"reward": torch.tensor([40.0])})  # it gets the highest so far, 23
    batch = buffer.sample(4900)
    counts = batch.slot.bincount()
    assert counts[[3, 23, 40]].tolist() == pytest.approx([300, 2300, 2300], abs=2)
    assert torch.equal(batch.reward, batch.slot.float())
    assert_close(batch.weight, torch.where(batch.slot == 3, 1, 3 / 23))


def test_a_buffer_that_was_filled_on_the_host_takes_a_simulators_data_too():
    run = build("sac", bundled("sac", blind=False))
    first = build("sac", bundled("sac", blind=False)).task.run(max_iterations=1).trajectories
    run.buffer.push(first)
    run.task.run(max_iterations=1)
    assert (run.buffer.device, len(run.buffer), run.ctx.train_iter) == (None, 60, 2)


def test_moments_of_tensors_are_those_of_arrays():
    rows, moments = 1e4 + torch.randn(60, 3), Moments((3,))
    for k, part in enumerate(rows.split(10)):
        moments = copy.deepcopy(moments)
        moments.add(part.numpy() if k == 3 else part)
    np.testing.assert_allclose(moments.mean, rows.double().mean(0))
    np.testing.assert_allclose(moments.variance, rows.double().var(0, correction=0))


def test_many_numbers_at_once_are_summed_up_as_one_by_one():
    values, together, apart = np.random.default_rng(0).normal(5, 2, 500), Metrics(), Metrics()
    for part in np.split(values, [100]):
        together.add("x", part)
        apart.add("x", part.tolist())
    assert together.summary()["x"] == pytest.approx(apart.summary()["x"])


def test_noise_on_a_device_has_the_right_distribution_and_follows_the_saved_generator():
    rng = np.random.default_rng(0)
    state, device, shape = rng.bit_generator.state, DeviceGenerator(rng, CPU), (20_000, 3)
    normal = normal_noise(device, shape)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.02)
    chances = torch.tensor([0.1, 0.2, 0.7])
    drawn = (chances.log() + gumbel_noise(device, shape)).argmax(1)
    assert_close(drawn.bincount() / 20_000, chances, atol=0.01, rtol=0)
    drawn = (chances + epsilon_noise(device, shape, 0.3)).argmax(1)
    assert (drawn.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.1, 0.8], abs=0.01)
    assert not torch.equal(normal, normal_noise(device, shape))
    rng.bit_generator.state = state
    assert torch.equal(normal, normal_noise(device, shape))
