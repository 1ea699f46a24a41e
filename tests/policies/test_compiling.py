import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlweave.framework import RlweaveWarning
from rlweave.framework.batch import as_dict
from tests.policies.cases import differing, make_batch, make_policy


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 5)
        for weight in self.parameters():
            weight.data = torch.linspace(-1, 1, weight.numel()).view_as(weight)

    def forward(self, x):
        return self.layer(x).sin()


def stay_near_zero(policy, batch):
    return policy.assess(batch)[0].mean.square().mean()


def assert_compiled_equals_eager(name, make_options, batch):
    eager = make_policy(name, **make_options())
    compiled = make_policy(name, compile=True, **make_options())
    for policy in (eager, compiled):
        policy.fit_normalizer(batch.obs)
    for update, rate in enumerate([1e-2, 1e-3, 5e-3, 0.0, 1e-3, 2e-3, 1e-3]):
        # TD3 has two graphs, with and without the actor. After those nothing may compile.
        with torch.compiler.set_stance("default" if update < 2 else "fail_on_recompile"):
            output = compiled.learn(batch, learning_rate=rate)
        expected = eager.learn(batch, learning_rate=rate)
        assert_close(as_dict(output), as_dict(expected), atol=1e-5, rtol=1e-4)
        assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-5, rtol=1e-4)
    assert not compiled._update.is_eager
    assert all(compiled._update._shortcuts.values()) == ("extra_loss" not in make_options())
    assert all(x._graph.is_replayable for x in compiled._update._shortcuts.values() if x)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pg", {"optimizer": "radam", "max_grad_value": 0.1, "normalize_advantage": True}),
        ("ppo", {"normalize_observations": True}),
        ("dqn", {"dueling": True, "target_period": 3}),
        ("td3", {}),
        ("sac", {"target_period": 2}),
        pytest.param("ppo", {"lstm_size": 4}, marks=pytest.mark.slow),
    ],
)
def test_compiled_updates_equal_eager_ones_and_never_recompile(name, options):
    assert_compiled_equals_eager(name, lambda: options, make_batch(name, n_step=3, **options))


def test_a_users_encoder_and_loss_compile_with_the_rest():
    def options():
        return {"encoder": Encoder(), "extra_loss": stay_near_zero}

    assert_compiled_equals_eager("ppo", options, make_batch("ppo"))


def test_code_that_cannot_be_compiled_is_named_once_and_runs_eagerly():
    def branching_loss(policy, batch):
        q = policy.q_values(batch["obs"]).mean()
        return q if q > 0 else -q

    eager, batch = make_policy("dqn", extra_loss=branching_loss), make_batch("dqn")
    policy = make_policy("dqn", extra_loss=branching_loss, compile=True)
    with pytest.warns(RlweaveWarning, match=r"branching_loss \(.*test_compiling.py:\d+") as seen:
        for _ in range(2):
            policy.learn(batch)
            eager.learn(batch)
    assert len(seen) == 1
    assert not differing(policy.state_dict(), eager.state_dict())


def test_without_a_compiler_there_is_one_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(RlweaveWarning, match=r"no C\+\+ compiler") as seen:
        policy = make_policy("dqn", compile=True)
        assert policy.learn(make_batch("dqn")).loss.isfinite()
    assert len(seen) == 1


def test_a_batch_of_another_form_never_takes_the_last_ones_graph():
    options = {"dueling": True, "target_period": 3}
    eager, compiled = make_policy("dqn", **options), make_policy("dqn", compile=True, **options)
    batch = as_dict(make_batch("dqn", n_step=3))
    strided = {**batch, "obs": batch["obs"].T.contiguous().T}
    for given in (batch, batch, strided, {**batch, "weight": torch.linspace(0, 1, 32)}, batch):
        assert_close(as_dict(compiled.learn(given)), as_dict(eager.learn(given)))


def test_compiled_values_equal_eager_ones_for_any_number_of_rows():
    options = {"hidden_sizes": (64, 64), "normalize_observations": True}
    eager, compiled = make_policy("ppo", **options), make_policy("ppo", compile=True, **options)
    for steps in (1, 128, 200):
        obs = torch.randn(steps + 1, 2, 3, generator=torch.Generator().manual_seed(steps)) * 3
        data = {"obs": obs[:-1], "next_obs": obs[1:], "reward": torch.zeros(steps, 2)}
        for policy in (eager, compiled):
            policy.fit_normalizer(obs[0])
            policy.critic[0].bias.data += 0.1
        assert_close(compiled.values(data), eager.values(data))
    assert [x.is_native for x in compiled._value_in_c._lowered.values()] == [True]


def test_compiled_values_follow_replaced_weights_and_new_hooks():
    policy, other = make_policy("ppo", compile=True), make_policy("ppo", seed=1)
    batch = make_batch("ppo")
    before = policy.values(batch)[0]
    policy.load_state_dict(other.state_dict(), assign=True)
    assert_close(policy.values(batch), other.values(batch))
    assert not torch.allclose(policy.values(batch)[0], before)
    policy.critic.register_forward_hook(lambda _, x, y: y * 0)
    assert not policy.values(batch)[0].any()


def test_compiled_acting_follows_a_computed_weight():
    actor = nn.Sequential(nn.Linear(3, 1))
    nn.utils.parametrize.register_parametrization(actor[0], "weight", nn.Tanh())
    policy, obs = make_policy("td3", actor=actor, compile=True), torch.tensor([0.1, 0.2, 0.3])
    for _ in range(2):
        assert_close(torch.from_numpy(policy.act(obs.numpy())), 2 * actor(obs).tanh())
        actor[0].parametrizations.weight.original.data += 0.5
