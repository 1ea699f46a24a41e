"""Rows 1 to 7 of the faults, on the tensor path, with and without last observations."""

import pytest
import torch

from rlweave import OnlineRLContext, linear
from rlweave.envs import make_env
from rlweave.framework.batch import as_dict
from rlweave.middleware import collector, reward_clipper, train_schedule
from tests.policies.cases import RAW
from tests.tensor.fakes import Counter, Forgetful
from tests.tensor.pipelines import KINDS, build

BOTH = pytest.mark.parametrize("base", [Counter, Forgetful])
ALL = pytest.mark.parametrize("name", KINDS)
QUICK_TARGETS = {
    "ppo": {"steps": 10, "max_grad_norm": None},
    "dqn": {"steps": 2, "target_period": 1},
    "td3": {"steps": 2, "tau": 1.0, "actor_period": 1},
    "sac": {"steps": 2, "tau": 1.0, "temperature": 0.0, "learn_temperature": False},
}


def simulator(name, base, overrides=(), **options):
    made = type("Toy", (base,), dict(overrides))(2, discrete=name == "dqn", **options)
    return make_env(made, vector="tensor")


def learned_value(name, base, updates, **episode):
    env = simulator(name, base, {"observe": lambda self: torch.ones(2, 1)}, **episode)
    decay = train_schedule(learning_rate=linear(0.05, 0.0, train_iters=updates))
    options = {"gamma": 0.9, "activation": "tanh", "batch_size": 20, "updates": 4}
    run = build(name, env, decay, **options, **QUICK_TARGETS[name])
    run.task.run(max_train_iters=updates)
    obs, policy = torch.ones(1, 1), run.policy
    if name == "ppo":
        return policy.values({"obs": obs, "next_obs": obs, "reward": torch.ones(1)})[0].item()
    if name == "dqn":
        return policy.q_values(obs).max().item()
    return policy.q_values(obs, policy.collect(obs, deterministic=True)[0]).mean().item()


@BOTH
@pytest.mark.parametrize("name", QUICK_TARGETS)
def test_row_01_a_time_limit_is_not_the_end_of_the_task(name, base):
    value = learned_value(name, base, 200, lengths=(5,), ending=(False, True))
    assert value == pytest.approx(1 / (1 - 0.9), abs=0.3)


@BOTH
@pytest.mark.parametrize("name", QUICK_TARGETS)
def test_row_01_termination_wins_over_truncation(name, base):
    value = learned_value(name, base, 80, lengths=(1,), ending=(True, True))
    assert value == pytest.approx(1, abs=0.1)


@BOTH
@ALL
def test_row_02_rewards_do_not_leak_into_the_episode_before(name, base):
    def estimates(later):
        reward = {
            "reward": lambda self, action: torch.full((2,), 1.0 if self.total <= 3 else later)
        }
        run = build(name, simulator(name, base, reward), n_step=3, **RAW)
        run.task.run(max_iterations=1)
        if run.buffer is None:
            return run.ctx.trajectories.advantage[run.ctx.trajectories.valid]
        return run.buffer[:].reward.sum(1)

    (first, second), (same, other) = estimates(1.0).chunk(2), estimates(100.0).chunk(2)
    assert torch.equal(first, same) and (other - second).min() > 98


@ALL
def test_row_03_a_step_without_a_target_reaches_no_loss_but_is_counted(name):
    run = build(name, simulator(name, Forgetful, ending=(False, True)), normalize_observations=True)
    run.task.run(max_iterations=2)
    for batch in (*run.learned, *([run.buffer[:]] if run.buffer is not None else [])):
        pairs = zip(batch.obs.ravel().tolist(), batch.next_obs.ravel().tolist(), strict=True)
        assert set(pairs) <= {(0, 1), (1, 2)}
    assert run.buffer is None or len(run.buffer) == 16
    assert (run.ctx.env_step, run.ctx.env_episode) == (24, 8)
    ((_, normalizer),) = run.policy.prepare.normalizers()
    assert (normalizer.moments.count, normalizer.moments.mean.item()) == (24, pytest.approx(1))


def test_row_03_the_step_before_one_without_a_target_bootstraps():
    env = simulator("ppo", Forgetful, ending=(False, True))
    run = build("ppo", env, gamma=0.5, learning_rate=0.0)
    data = run.task.run(max_iterations=1).trajectories
    assert torch.allclose(data.returns[1], 1 + 0.5 * data.value[2])
    run = build("sac", simulator("sac", Forgetful, ending=(False, True)), n_step=3)
    run.task.run(max_iterations=1)
    first = run.buffer[0]
    assert (first.steps.item(), first.next_obs.item(), first.terminated.item()) == (2, 2, False)


@BOTH
@ALL
def test_row_04_logs_show_the_simulators_own_rewards(name, base):
    run = build(name, simulator(name, base), reward_clipper(0.1), scaled=True, steps=4)
    summary = run.task.run(max_iterations=3).metrics.summary()
    assert all((batch.reward != 1).all() for batch in run.learned)
    assert summary["episode/return"] == summary["episode/length"] == (8, 3, 0, 3, 3)


@ALL
def test_row_05_a_simulator_may_reuse_its_tensors(name):
    kept = {}

    def step(self, action):
        *results, info = Counter.step(self, action)
        every = enumerate([*results, info["final_obs"]])
        *results, last = (kept.setdefault(k, x.clone()).copy_(x) for k, x in every)
        return *results, {"final_obs": last}

    runs = [build(name, simulator(name, Counter, own)) for own in ({"step": step}, {})]
    for run in runs:
        run.task.run(max_iterations=2)
    torch.testing.assert_close(*([*map(as_dict, run.learned)] for run in runs), atol=0, rtol=0)


@ALL
def test_row_06_the_normaliser_covers_the_last_observation(name):
    sizes, encoder = [], torch.nn.Flatten()
    encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].abs().max().item()))
    env = simulator(name, Counter, {"observe": lambda self: 1000 + self.steps[:, None]})
    run = build(name, env, encoder=encoder, normalize_observations=True, batch_size=32)
    run.task.run(max_iterations=3)
    assert max(batch.next_obs.max() for batch in run.learned) == 1003
    assert 1 < max(sizes) < 5


def test_row_07_an_episode_that_spans_collections_keeps_its_beginning():
    env, ctx, seen = simulator("ppo", Counter, lengths=(2, 7)), OnlineRLContext(), []
    collect = collector(build("ppo", env).policy, env, episodes=3)
    for _ in range(3):
        collect(ctx)
        seen += [episode.obs.ravel().tolist() for episode in ctx.episodes]
    short, long = [0, 1], [0, 1, 2, 3, 4, 5, 6]
    assert seen == [short, short, short, long, short, short, short, short, long]


@BOTH
def test_a_recurrent_policy_forgets_at_each_end_and_its_first_ratio_is_1(base):
    base = type("Toy", (base,), {"observe": lambda self: 1 + self.steps[:, None]})
    run = build(
        "recurrent", simulator("recurrent", base, lengths=(3, 4)), learning_rate=0.0, steps=9, **RAW
    )
    data = run.task.run(max_iterations=2).trajectories
    assert torch.equal(data.inference_output.state.abs().sum(2) == 0, data.episode_step == 0)
    assert run.ctx.metrics.summary()["train/approx_kl"].max < 1e-9
