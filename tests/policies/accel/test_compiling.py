from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlweave.framework import RlweaveWarning
from rlweave.framework.batch import as_dict
from rlweave.policies.accel.compiling import CompiledUpdate
from tests.policies.cases import RAW, Encoder, differing, make_batch, make_policy, stay_near_zero


def assert_compiled_equals_eager(name, make_options, batch, is_replayed=True):
    eager = make_policy(name, **make_options())
    compiled = make_policy(name, compile=True, **make_options())
    for policy in (eager, compiled):
        policy.fit_normalizer(batch.obs)
    made = set()
    for update, rate in enumerate([1e-2, 1e-3, 5e-3, 0.0, 1e-3, 2e-3, 1e-3]):
        # TD3 has two graphs, with and without the actor. After those nothing may compile.
        with torch.compiler.set_stance("default" if update < 2 else "fail_on_recompile"):
            output = compiled.learn(batch, learning_rate=rate)
        expected = eager.learn(batch, learning_rate=rate)
        made.update(compiled._updater.compiled._shortcuts.values())
        assert_close(as_dict(output), as_dict(expected), atol=1e-5, rtol=1e-4)
        assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-5, rtol=1e-4)
        grads = ([p.grad for p in x.parameters() if p.requires_grad] for x in (compiled, eager))
        assert update == 0 or assert_close(*grads, atol=1e-5, rtol=1e-4) is None
    shortcuts = compiled._updater.compiled._shortcuts.values()
    assert len(made) == len(shortcuts), "a schedule or a period has ended a shortcut"
    assert shortcuts and all(x and x.graph.is_replayable == is_replayed for x in shortcuts)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(
            "pg",
            {"optimizer": "radam", "max_grad_value": 0.1, "normalize_advantage": True},
            marks=pytest.mark.slow,
        ),
        ("ppo", {"normalize_observations": True}),
        ("dqn", {"dueling": True, "target_period": 3}),
        pytest.param(
            "dqn",
            {"accumulate": 2, "optimizer": "adamw", "weight_decay": 0.5},
            marks=pytest.mark.slow,
        ),
        pytest.param("td3", {}, marks=pytest.mark.slow),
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


def test_any_other_optimiser_is_called_from_the_graph():
    options = {"optimizer": "rmsprop", "momentum": 0.5}
    assert_compiled_equals_eager("dqn", lambda: options, make_batch("dqn"), is_replayed=False)


def test_short_minibatches_of_any_size_do_not_compile_again():
    policy = make_policy("ppo", compile=True, encoder=Encoder(), extra_loss=stay_near_zero)
    policy.learn(batch := make_batch("ppo"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (*range(2, 14), 32):
            assert policy.learn(batch[:rows]).loss.isfinite()
    assert not policy._updater.compiled.is_eager


@pytest.mark.parametrize(
    "name",
    [
        "torch._inductor.compile_fx.compile_fx_inner",
        "torch._inductor.list_options",
    ],
)
def test_without_a_private_name_public_torch_takes_over(name, monkeypatch):
    module, _, missing = name.rpartition(".")

    def without(path):
        found = vars(import_module(path))
        return (
            SimpleNamespace(**{k: x for k, x in found.items() if (path, k) != (module, missing)})
            if path == module
            else import_module(path)
        )

    monkeypatch.setattr("rlweave.policies.accel.inductor.import_module", without)
    total = torch.zeros(2)
    compiled = CompiledUpdate(lambda batch: {"sum": total.add_(batch["x"]).sum()}, total.device)
    assert [compiled({"x": torch.ones(2)})["sum"] for _ in range(3)] == [2, 4, 6]
    assert not compiled.is_eager and not any(compiled._shortcuts.values())


def test_code_that_cannot_be_compiled_is_named_once_and_runs_eagerly():
    def branching_loss(policy, batch):
        q = policy.q_values(batch["obs"]).mean()
        return q if q > 0 else -q

    eager, batch = make_policy("dqn", extra_loss=branching_loss, **RAW), make_batch("dqn")
    policy = make_policy("dqn", extra_loss=branching_loss, compile=True, **RAW)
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
