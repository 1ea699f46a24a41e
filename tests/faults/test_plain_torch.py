"""Faults 49 to 52: a policy is an `nn.Module`, and behaves as one."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.framework import CheckpointError, ConfigError
from rlweave.framework.files import read_file, write_file
from rlweave.middleware import collector, epochs, evaluator, gae_estimator, trainer
from rlweave.policies import RewardEnsemble, RNDModel
from tests.faults.modules import (
    KINDS,
    actions,
    batch_for,
    compiled_kinds,
    encoder_with,
    env_of,
    learn,
    make,
    plain_actions,
)
from tests.policies.cases import differing, make_batch, make_policy

every_kind = pytest.mark.parametrize("name", KINDS)


def new_layer():
    layer = nn.Linear(6, 6)
    layer.weight.data, layer.bias.data = torch.linspace(-3, 2, 36).view(6, 6), torch.ones(6)
    return layer


def negated(policy):
    return {
        k: -x if k.endswith("weight") else x for k, x in copy.deepcopy(policy.weights()).items()
    }


def new_parameter(policy, encoder):
    encoder[-1].weight = new_layer().weight


CHANGES = {
    "hook": lambda _, encoder: encoder.register_forward_hook(lambda m, x, y: -3 * y),
    "pre-hook": lambda _, encoder: encoder[-1].register_forward_pre_hook(lambda m, x: -3 * x[0]),
    "swapped layer": lambda _, encoder: encoder.__setitem__(-1, new_layer()),
    "added layer": lambda _, encoder: encoder.append(new_layer()),
    "new parameter": new_parameter,
    "new data": lambda _, encoder: setattr(encoder[-1].weight, "data", new_layer().weight.data),
    "own forward": lambda _, encoder: setattr(encoder[1], "forward", lambda x: -3 * x.sin()),
    "attribute": lambda _, encoder: setattr(encoder[1], "negative_slope", -9.0),
    "pruned": lambda _, encoder: prune.l1_unstructured(encoder[0], "weight", 0.8),
    "parametrised": lambda _, encoder: parametrizations.orthogonal(
        encoder[-1], use_trivialization=False
    ),
    "assigned": lambda policy, _: policy.load_state_dict(negated(policy), False, assign=True),
    "loaded": lambda policy, _: policy.load_weights(negated(policy)),
}


def pair(name, compile=False, **options):
    encoders = [encoder_with(nn.LeakyReLU()) for _ in range(2)]
    return [
        (make(name, encoders[0], compile=compile, **options), encoders[0]),
        (make(name, encoders[1], **options), encoders[1]),
    ]


@every_kind
@pytest.mark.parametrize("change", CHANGES)
def test_row_49_a_change_takes_effect_whenever_it_is_made(name, change):
    if (name, change) == ("own-torch", "added layer"):
        pytest.skip("refused, as tested below")
    (late, late_encoder), (early, early_encoder) = pair(name)
    batch = batch_for(name, late)
    for policy in (late, early) if name == "dqn" else ():
        policy.critic[1][0].weight.data *= 30  # or one action would be the best everywhere
    for policy in (late, early) if name == "rainbow" else ():
        policy.critic.head.layers[0].layer.weight.data *= 100
    obs, before = batch["obs"], plain_actions(late, batch["obs"])
    assert_close(actions(late, obs), before)  # by now it is recorded
    CHANGES[change](late, late_encoder)
    CHANGES[change](early, early_encoder)
    assert_close(actions(late, obs), plain_actions(late, obs), atol=1e-4, rtol=1e-4)
    assert not torch.equal(plain_actions(late, obs), before)
    weights = copy.deepcopy(dict(late_encoder.named_parameters()))
    for policy in (late, early, late, early):
        learn(policy, batch)
    assert not differing(late.weights(), early.weights())
    for key, weight in late_encoder.named_parameters():
        assert not torch.equal(weight, weights[key]), f"{key} is not trained"
    assert_close(actions(late, obs), plain_actions(late, obs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", compiled_kinds("dqn"))
def test_row_49_changes_reach_a_compiled_policy(name):
    # A bias before a batch norm has only rounding for a gradient, which Adam would make a step of.
    policies = pair(name, compile=True, **({"eps": 1e-4} if name == "crossq" else {}))
    (compiled, _), (eager, _) = policies
    batch = batch_for(name, eager)

    def halve_gradient(_, encoder):
        encoder[0].bias.register_hook(lambda grad: grad * 0)

    changes = "swapped layer", "new parameter", "new data", "assigned", "hook", "attribute"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*eagerly")
        for change in (lambda *_: None, *map(CHANGES.get, changes), halve_gradient):
            for policy, encoder in policies:
                change(policy, encoder)
                for _ in range(2):
                    learn(policy, batch, learning_rate=1e-3)
            assert_close(compiled.weights(), eager.weights(), atol=2e-4, rtol=1e-3)
            got = actions(compiled, batch["obs"])
            assert_close(got, plain_actions(compiled, batch["obs"]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("change", [x for x in CHANGES if x not in ("new data", "loaded")])
def test_row_49_a_target_follows_its_changed_network(change):
    policy = make("dqn", encoder := encoder_with(nn.LeakyReLU()), target_period=2)
    batch = batch_for("dqn", policy)
    policy.learn(batch)
    lagging = policy.target.network[1][0].weight.clone()
    CHANGES[change](policy, encoder)
    policy.act([1.0, 0.0, 0.0])
    assert torch.equal(policy.target.network[1][0].weight.abs(), lagging.abs())
    policy.learn(batch)
    assert_close(policy.target(batch["obs"]), policy.critic(batch["obs"]))


def test_row_49_a_whole_network_may_be_replaced_or_unfrozen():
    policy = make("dqn", encoder := encoder_with().requires_grad_(False), target_period=1)
    batch, first = batch_for("dqn", policy), encoder[0].weight.clone()
    policy.learn(batch)
    assert torch.equal(encoder[0].weight, first)
    encoder.requires_grad_(True)
    policy.learn(batch)
    assert not torch.equal(encoder[0].weight, first)
    policy.critic = nn.Linear(3, 5)
    first = policy.critic.weight.clone()
    policy.learn(batch)
    assert not torch.equal(policy.critic.weight, first)
    assert torch.equal(policy.target.network.weight, policy.critic.weight)


def test_row_49_a_weight_that_nothing_would_train_is_refused_whenever_it_comes():
    policy = make("own-torch", encoder := encoder_with())
    policy.learn(batch := batch_for("own-torch", policy))
    encoder.append(new_layer())
    with pytest.raises(ConfigError, match=r"trains actor\.0\.3\.weight"):
        policy.learn(batch)
    policy.adam.add_param_group({"params": encoder[3].parameters(), "initial_lr": 0.01})
    policy.schedulers[0] = torch.optim.lr_scheduler.StepLR(policy.adam, 1)
    assert policy.learn(batch).loss.isfinite()


def test_row_49_a_hook_sees_every_call_once():
    policy, seen = make_policy("td3"), []
    policy.act([1.0, 0.0, 0.0])
    with policy.actor.register_forward_hook(lambda m, x, y: seen.append(x[0][0, 2].item())):
        for k in range(3):
            policy.act([1.0, 0.0, k])
    policy.act([1.0, 0.0, 9.0])
    assert seen == [0, 1, 2]


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.actor.register_forward_hook(lambda m, x, y: -y),
        lambda p: p.actor[1].__setitem__(1, nn.Tanh()),
    ],
)
def test_row_49_a_changed_policy_is_not_loaded_as_the_stock_one(change, tmp_path):
    policy, other = make_policy("td3"), make_policy("td3", seed=1)
    change(policy)
    write_file(tmp_path / "p.pt", "policy", policy.snapshot())
    with pytest.raises(CheckpointError, match="into=policy"):
        load_policy(tmp_path / "p.pt")
    change(other)
    assert load_policy(tmp_path / "p.pt", into=other).act([1, 0, 0]) == policy.act([1, 0, 0])


def assert_trains_only_in_updates(name, **options):
    live, frozen = nn.BatchNorm1d(6), nn.BatchNorm1d(6).requires_grad_(False)
    policy = make(name, encoder_with(live, nn.Dropout(), frozen), **options)
    assert not any(module.training for module in policy.modules())
    batch = batch_for(name, policy)
    policy.train()
    with env_of(name) as env:
        evaluator(policy, env, episodes=2)(OnlineRLContext())
        collector(policy, env, steps=2)(OnlineRLContext())
    assert live.num_batches_tracked == 0
    learn(policy, batch)
    assert not any(module.training for module in policy.modules())
    assert (live.num_batches_tracked > 0) != policy.is_on_policy
    assert frozen.num_batches_tracked == 0 and not frozen.running_mean.any()
    assert torch.equal(actions(policy, batch["obs"]), actions(policy, batch["obs"]))
    return policy, batch


@every_kind
def test_row_50_modules_train_only_in_updates_and_frozen_ones_never(name):
    assert_trains_only_in_updates(name)


def test_row_50_a_layer_that_comes_later_acts_in_eval_mode():
    policy = make("td3", encoder := encoder_with())
    before = policy.act([1.0, 0.0, 3.0])
    encoder.insert(1, nn.Dropout())
    assert all(policy.act([1.0, 0.0, 3.0]) == before for _ in range(5))


def test_row_50_a_class_with_its_own_train_method_decides():
    class Backbone(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    held, live = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    policy = make("bc", Backbone(held, live))
    policy.learn(batch_for("bc", policy))
    assert (held.num_batches_tracked, live.num_batches_tracked, live.training) == (0, 1, False)


@pytest.mark.parametrize("lstm_size", [None, 4])
def test_row_50_at_a_rate_of_zero_every_ratio_is_one(lstm_size):
    encoder = encoder_with(nn.BatchNorm1d(6), nn.Dropout())
    policy = make("ppo", encoder, learning_rate=0.0, lstm_size=lstm_size)
    feed = epochs(trainer(policy), times=2, batch_size=8, sequence_length=lstm_size)
    with Task(OnlineRLContext()) as task:
        task.use(collector(policy, env_of("ppo"), steps=16), gae_estimator(policy), feed)
        assert task.run(max_iterations=2).metrics.summary()["train/approx_kl"].max < 1e-9


class Noisy(nn.Module):
    """It draws when acting too, on the global generator and on one of its own."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + 0.1 * (torch.randn(x.shape) + torch.randn(x.shape, generator=self.generator))


def assert_resumes_exactly(first, second, batch, path):
    for _ in range(2):
        learn(first, batch)
        first.collect(batch["obs"])
    write_file(path, "checkpoint", first.state_dict())
    second.load_state_dict(read_file(path, "checkpoint"))
    chosen = []
    for seed, policy in enumerate((first, second)):
        outside = torch.manual_seed(seed).get_state()
        for _ in range(3):
            learn(policy, batch)
        chosen.append(policy.collect(batch["obs"])[0])
        assert torch.equal(torch.get_rng_state(), outside)
    assert torch.equal(*chosen)
    assert not differing(first.state_dict(), second.state_dict())


@every_kind
@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_row_51_resume_is_exact_with_random_layers_and_any_optimiser(name, optimizer, tmp_path):
    layers = (nn.BatchNorm1d(6), nn.Dropout(), Noisy())
    first, second = (
        make(name, encoder_with(*copy.deepcopy(layers)), seed=seed, optimizer=optimizer)
        for seed in (0, 1)
    )
    assert_resumes_exactly(first, second, batch_for(name, first), tmp_path / "state.pt")


@pytest.mark.parametrize("name", compiled_kinds("own"))
def test_row_50_51_52_hold_when_compiled(name, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*eagerly")
        assert_given_weights_are_kept(name, compile=True)
        (first, batch), (second, _) = (
            assert_trains_only_in_updates(name, compile=True, seed=seed) for seed in (0, 1)
        )
        assert_resumes_exactly(first, second, batch, tmp_path / "state.pt")


def test_row_51_a_held_optimiser_and_scheduler_are_reset_scheduled_and_no_weights():
    policy = make("own-torch", encoder_with())
    batch, keys = batch_for("own-torch", policy), policy.weights().keys()
    for _ in range(2):
        policy.learn(batch)
    assert policy.adam.param_groups[0]["lr"] == 0.005 and policy.weights().keys() == keys
    before = copy.deepcopy(policy.actor.state_dict())
    for name in ("learning_rate", "adam_learning_rate"):
        policy.learn(batch, **{name: 0.0})
    assert not differing(before, policy.actor.state_dict())
    assert policy.adam.param_groups[0]["lr"] == 0.0025  # the scheduler went on meanwhile
    policy.reset_optimizers()
    assert not policy.adam.state and policy.schedulers[0].last_epoch == 0
    assert policy.adam.param_groups[0]["lr"] == 0.01


def test_row_51_a_learner_inside_another_module_keeps_its_state():
    first, second = (nn.ModuleList([make("own-torch", encoder_with())]) for _ in range(2))
    first[0].learn(batch_for("own-torch", first[0]))
    second.load_state_dict(first.state_dict())
    assert second[0].schedulers[0].last_epoch == 1 and len(second[0].adam.state) == 6


def test_row_51_the_other_learners_keep_any_optimiser():
    space, obs = make_policy("sac").observation_space, make_batch("sac").obs
    pairs = {"obs": obs.view(1, 4, 2, 4, 3), "valid": torch.ones(1, 4, 2, 4)}
    for build, batch in (
        (lambda: RNDModel(space, optimizer="adamw"), {"next_obs": obs}),
        (lambda: RewardEnsemble(space, space, members=1, optimizer="rmsprop"), pairs),
    ):
        first, second = build(), build()
        first.fit_normalizer(obs)
        first.learn(batch)
        second.load_state_dict(first.state_dict())
        first.learn(batch)
        second.learn(batch)
        assert not differing(first.state_dict(), second.state_dict())


def assert_given_weights_are_kept(name, **options):
    encoder = nn.Linear(3, 7)
    nn.init.constant_(encoder.weight, 0.125)
    copies = [x for x in make(name, encoder, **options).weights().values() if x.shape == (7, 3)]
    assert copies and all((x == 0.125).all() for x in copies)


@every_kind
def test_row_52_a_given_encoder_is_kept_in_every_copy(name):
    assert_given_weights_are_kept(name)


@pytest.mark.parametrize("name", ["td3", "sac"])
def test_row_52_a_given_critic_is_kept_in_both_twins_and_they_still_part(name):
    critic, other = nn.Linear(4, 1), nn.Linear(4, 1)
    given, batch = critic.weight.detach().clone(), make_batch(name)
    policy = make_policy(name, critic=critic)
    for twins in (policy.critic, policy.target_critic.network):
        assert torch.equal(twins.first.weight, given) and torch.equal(twins.second.weight, given)
    for _ in range(3):
        policy.learn(batch)
    assert not torch.equal(policy.critic.first.weight, policy.critic.second.weight)
    assert make_policy(name, critic=(critic, other)).critic.second is other


def converted(policy):
    policy.critic.double().float()
    return policy


def changed_in_inference_mode(policy):
    policy.critic[0][0] = copy.deepcopy(policy.critic[0][0])
    with torch.inference_mode():
        policy.act([1.0, 0.0, 0.0])
    return policy


@pytest.mark.parametrize(
    "detour",
    [
        lambda policy: pickle.loads(pickle.dumps(policy)),
        lambda policy: policy.requires_grad_(False).requires_grad_(True),
        converted,
        changed_in_inference_mode,
    ],
)
def test_row_49_what_changes_no_weight_changes_no_update(detour):
    plain, other = (make("dqn", encoder_with(), max_grad_norm=0.1) for _ in range(2))
    batch = batch_for("dqn", plain)
    for updates in (0, 2):
        other = detour(other) if not updates or detour is not changed_in_inference_mode else other
        for policy in (plain, other) * (updates + 1):
            policy.learn(batch)
    assert not differing(plain.weights(), other.weights())


def test_row_49_another_memory_format_trains_alike():
    def build():
        torch.manual_seed(0)
        spread = nn.Linear(3, 18), nn.Unflatten(1, (2, 3, 3))
        return make("dqn", nn.Sequential(*spread, nn.Conv2d(2, 3, 2), nn.Flatten()))

    plain, turned = build(), build()
    batch = batch_for("dqn", plain)
    for policy in (plain, turned) * 3:
        policy.learn(batch)
        turned.to(memory_format=torch.channels_last)
    assert_close(plain.weights(), turned.weights(), atol=1e-4, rtol=1e-3)


class Quirky(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.cap, self.gain = torch.sin, None, torch.ones(6)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count = self.count + self.training
        return self.act(x).clamp(-9, self.cap) * self.gain * self.mask.exp().sum()

    def get_extra_state(self):
        return {"cap": self.cap}

    def set_extra_state(self, state):
        self.cap = state["cap"]


def test_row_49_a_target_shares_plain_attributes_and_lags_in_its_buffers():
    policy = make("dqn", encoder_with(layer := Quirky()), target_period=3, double=False)
    batch = batch_for("dqn", policy)
    for _ in range(2):
        policy.learn(batch)
        assert policy.target.network[0][1].count == 0
    layer.act, layer.cap, layer.gain = torch.tanh, 0.1, torch.full((6,), 3.0)
    policy.learn(batch)
    assert policy.target.network[0][1].count == 3
    assert_close(policy.target(batch["obs"]), policy.critic(batch["obs"]))
    policy.load_weights(policy.snapshot()["weights"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("name", ["bc", "ppo"])
def test_row_50_a_scripted_module_trains_only_in_updates(name):
    policy = make(name, encoder := torch.jit.script(encoder_with(nn.BatchNorm1d(6))))
    policy.learn(batch_for(name, policy))
    assert encoder.state_dict()["1.num_batches_tracked"] == (name == "bc")
    assert not encoder.training


def test_row_49_a_lazy_layer_that_comes_later_is_refused_by_name():
    policy = make("dqn", encoder := encoder_with())
    encoder[-1] = nn.LazyLinear(6)
    with pytest.raises(ConfigError, match=r"critic\.0\.2\.weight is lazy"):
        policy.act([1.0, 0.0, 0.0])


def test_row_50_a_frozen_layer_ignores_a_gradient_from_its_pretraining():
    encoder = encoder_with()
    encoder(torch.ones(1, 3)).sum().backward()
    policy = make("dqn", encoder.requires_grad_(False), optimizer="adamw")
    before = copy.deepcopy(encoder.state_dict())
    policy.learn(batch_for("dqn", policy))
    assert not differing(before, encoder.state_dict())


def test_row_51_a_reset_goes_back_to_the_start_of_a_warm_up():
    policy, batch = make_policy("pg"), make_batch("pg")
    policy.warm_up = torch.optim.lr_scheduler.LinearLR(policy.optimizer.torch_optimizer, 0.1)
    policy.learn(batch)
    policy.warm_up.step()
    policy.reset_optimizers()
    assert policy.learn(batch).learning_rate.item() == pytest.approx(1e-4)
