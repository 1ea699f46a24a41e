from functools import partial

import numpy as np
import pytest
import torch

from rlweave.framework import ConfigError, as_batch, as_dict
from rlweave.middleware import collector, epochs, gae_estimator, trainer
from rlweave.policies import DQNPolicy, PGPolicy, PPOPolicy, SACPolicy, TD3Policy
from rlweave.testing import (
    BestAction,
    CheckError,
    ConstantReward,
    Discount,
    Memory,
    ObservedAction,
    ObservedValue,
    TimeLimit,
    check_policy,
)
from rlweave.testing.check_module import RULES

SMALL = {"hidden_sizes": (16,), "learning_rate": 0.01, "gamma": 0.8}
VALUES = {"ConstantReward", "ObservedValue", "Discount", "TimeLimit"}
ACTIONS = {"BestAction", "ObservedAction"}
BOTH = ("discrete", "box")
dqn = partial(DQNPolicy, **SMALL | {"learning_rate": 0.003}, target_period=5)
ppo = partial(PPOPolicy, **SMALL)
td3 = partial(TD3Policy, **SMALL | {"learning_rate": 0.003}, critic_learning_rate=0.01, tau=0.2)
sac = partial(SACPolicy, **SMALL, tau=0.2)


def passed(report):
    return {(x.probe, x.actions) for x in report.passed if x.probe not in RULES}


def failures(make_policy, **options):
    with pytest.raises(CheckError) as caught:
        check_policy(make_policy, **options)
    return {result.probe: result.detail for result in caught.value.report.failed}


@pytest.mark.parametrize(
    ("make_policy", "probes", "kinds"),
    [
        pytest.param(partial(PGPolicy, **SMALL), ACTIONS, BOTH, id="pg"),
        pytest.param(ppo, VALUES | ACTIONS, BOTH, id="ppo"),
        pytest.param(dqn, VALUES | ACTIONS, ["discrete"], id="dqn"),
        pytest.param(td3, VALUES | ACTIONS, ["box"], id="td3"),
        pytest.param(sac, VALUES | ACTIONS, ["box"], id="sac"),
    ],
)
def test_stock_policies_pass_every_probe_that_applies(make_policy, probes, kinds):
    report = check_policy(make_policy)
    assert passed(report) == {(probe, kind) for probe in probes for kind in kinds}
    assert len(report.skipped) == 14 + len(RULES) - len(report.passed)
    assert {"EvalMode", "NewWeights", "Resume"} <= {result.probe for result in report.passed}


@pytest.mark.slow
@pytest.mark.parametrize("policy", [PGPolicy, PPOPolicy, DQNPolicy, TD3Policy, SACPolicy])
def test_stock_policies_pass_with_their_default_options(policy):
    assert {probe for probe, _ in passed(check_policy(policy))} >= ACTIONS


def test_a_recurrent_policy_is_given_the_memory_probe():
    report = check_policy(partial(ppo, lstm_size=8), actions="discrete")
    assert passed(report) == {(probe, "discrete") for probe in VALUES | ACTIONS | {"Memory"}}


def test_a_policy_without_memory_fails_that_probe_if_asked():
    failed = failures(ppo, actions="discrete", probes=[Memory], max_train_iters=64)
    assert "cannot remember an earlier observation" in failed["Memory"]


def test_the_pipeline_can_be_chosen_by_name():
    baseline = partial(PGPolicy, **SMALL, baseline=True)
    report = check_policy(baseline, actions="discrete", probes=[Discount], pipeline="episodes")
    assert passed(report) == {("Discount", "discrete")}


class Table:
    """Q-learning in a table: a user's policy that inherits nothing, with a fault to switch on."""

    gamma = 0.8

    def __init__(self, observation_space, action_space, fault=None):
        self.q, self.fault = np.zeros((9, action_space.n)), fault
        self.rng = np.random.default_rng(0)

    def rows(self, obs):
        return (obs.numpy() @ [3, 1] * (self.fault != "blind") + 4).astype(int)

    def q_values(self, obs):
        return torch.from_numpy(self.q[self.rows(obs)])

    def collect(self, obs, deterministic=False):
        q = self.q_values(obs) * (-1 if self.fault == "wrong sign" else 1)
        noise = 0 if deterministic else torch.from_numpy(self.rng.normal(size=q.shape))
        return (q + noise).argmax(1), None

    def learn(self, batch):
        ended = {
            "stops at time limits": batch.terminated | batch.truncated,
            "never stops": torch.zeros_like(batch.terminated),
        }.get(self.fault, batch.terminated)
        gamma = {"no discount": 1.0, "discounts twice": 0.64}.get(self.fault, self.gamma)
        target = batch.reward + gamma * ~ended * self.q_values(batch.next_obs).amax(1)
        taken = self.rows(batch.obs), batch.action.numpy()
        if self.fault != "never learns":
            self.q[taken] += 0.1 * (target.numpy() - self.q[taken])
        return as_batch({"loss": torch.tensor(np.nan if self.fault == "diverges" else 0.0)})


def test_a_policy_of_the_users_own_passes():
    report = check_policy(Table, actions="discrete")
    assert passed(report) == {(probe, "discrete") for probe in VALUES | ACTIONS}
    assert "skipped  discrete  Memory          the policy is not recurrent" in str(report)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("stops at time limits", {"TimeLimit"}),
        ("never stops", {"ConstantReward"}),
        ("no discount", {"Discount", "TimeLimit"}),  # its value passes 0.8 on the way to 1
        ("discounts twice", {"Discount", "TimeLimit"}),
        ("blind", {"ObservedValue", "Discount", "TimeLimit", "ObservedAction"}),
        ("wrong sign", ACTIONS),
        ("never learns", VALUES | ACTIONS),
        ("diverges", VALUES | ACTIONS),
    ],
)
def test_each_fault_fails_its_own_probes_and_no_others(fault, expected):
    failed = failures(partial(Table, fault=fault), actions="discrete", max_train_iters=192)
    assert set(failed) == expected


def test_the_error_gives_the_ability_the_answer_and_what_was_seen():
    with pytest.raises(CheckError) as caught:
        check_policy(partial(Table, fault="no discount"), actions="discrete", max_train_iters=192)
    assert str(caught.value).startswith("the policy failed Discount, TimeLimit\n")
    assert "cannot discount a later reward: expected value 0.8, -0.8, saw 1, -1" in str(
        caught.value
    )


def test_a_lucky_first_guess_does_not_pass():
    def lucky(*spaces):
        policy = Table(*spaces, fault="never learns")
        policy.q[:, 2] = 1
        return policy

    failed = failures(lucky, actions="discrete", probes=[BestAction], max_train_iters=64)
    assert "expected action 0, saw 2" in failed["BestAction"]


def spoiled(make_policy, **changes):
    """A stock policy that learns from batches in which these fields are recomputed."""

    def make(*spaces):
        policy = make_policy(*spaces)
        learn = policy.learn
        policy.learn = lambda b: learn(as_dict(b) | {k: new(b) for k, new in changes.items()})
        return policy

    return make


@pytest.mark.parametrize(
    ("make_policy", "actions", "probe"),
    [
        (spoiled(sac, terminated=lambda b: b.terminated | b.truncated), "box", TimeLimit),
        (spoiled(td3, next_obs=lambda b: b.obs), "box", Discount),
        (spoiled(dqn, obs=lambda b: b.obs.flip(0)), "discrete", ObservedValue),
        (spoiled(ppo, advantage=lambda b: -b.advantage), "box", BestAction),
        (spoiled(ppo, obs=lambda b: b.obs.abs()), "discrete", ObservedAction),
    ],
)
def test_broken_networks_are_caught(make_policy, actions, probe):
    failed = failures(make_policy, actions=actions, probes=[probe], max_train_iters=160)
    assert f"cannot {probe.ability}: expected" in failed[probe.__name__]


def test_a_pipeline_of_the_users_own_is_checked_with_the_policy():
    def pipeline(policy, env):
        feed = epochs(trainer(policy), times=4, batch_size=64)
        return [collector(policy, env, steps=8), gae_estimator(policy, gamma=0.5), feed]

    options = {"actions": "discrete", "probes": [Discount], "pipeline": pipeline}
    assert set(failures(ppo, **options, max_train_iters=128)) == {"Discount"}
    assert passed(check_policy(ppo, **options, gamma=0.5)) == {("Discount", "discrete")}


def test_a_discount_too_near_one_to_see_is_pointed_out():
    patient = type("Patient", (Table,), {"gamma": 0.99})
    (result,) = check_policy(patient, actions="discrete", probes=[Discount]).passed
    assert "no discount at all would pass too" in result.detail


def test_skipping_everything_is_no_pass():
    with pytest.raises(CheckError, match=r"(?s)nothing was checked.*DQN needs a Discrete"):
        check_policy(dqn, actions="box")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actions": "continuous"}, "actions cannot be"),
        ({"pipeline": "replai"}, "did you mean 'replay'"),
        ({"probes": ["Discount"]}, "probes takes classes"),
        ({"max_train_iters": 0}, "max_train_iters must be at least 1"),
        ({"pipeline": lambda policy, env: [lambda ctx: None]}, "makes no updates"),
        ({"make_policy": Table(None, ConstantReward().action_space)}, "a new policy for each"),
        ({"make_policy": type("Vague", (Table,), {"gamma": None})}, "has no gamma"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        check_policy(**{"make_policy": Table, "actions": "discrete", **options})
