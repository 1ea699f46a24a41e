import pytest
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from rlweave import load_policy
from rlweave.framework import CheckpointError, ConfigError, StateError
from rlweave.framework.files import write_file
from rlweave.policies import PGPolicy, SACPolicy, ShieldedPolicy

LINE = Box(-1, 1, (1,))
AB, BA = Dict([("a", LINE), ("b", LINE)]), Dict([("b", LINE), ("a", LINE)])


def shielded(observations=AB, actions=AB, **options):
    return ShieldedPolicy(SACPolicy(observations, actions, hidden_sizes=(4,)), **options)


@pytest.fixture
def file(tmp_path):
    write_file(tmp_path / "p.pt", "policy", shielded().snapshot())
    return tmp_path / "p.pt"


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"observations": BA}, "observation_space"),
        ({"actions": BA}, "action_space"),
        ({"threshold": 0.1}, "threshold"),
        ({"activation": "tanh"}, "activation"),
    ],
)
def test_weights_do_not_load_into_a_policy_that_would_act_otherwise(file, other, named):
    load_policy(file, into=shielded())
    with pytest.raises(StateError, match=f"with the {named} "):
        load_policy(file, into=shielded(**other))


def test_a_loaded_shield_still_gives_its_inner_policys_values(file):
    policy = load_policy(file)
    assert policy.q_values == policy.inner.q_values


def test_one_file_has_no_best_policy(file):
    with pytest.raises(CheckpointError, match="give the run's folder"):
        load_policy(file, best=True)


def test_a_later_releases_policy_asks_for_an_upgrade(file):
    write_file(file, "policy", shielded().snapshot() | {"policy": "LaterPolicy"})
    with pytest.raises(CheckpointError, match="no LaterPolicy; upgrade"):
        load_policy(file)


def test_a_critic_that_would_do_nothing_is_named():
    with pytest.raises(ConfigError, match="baseline=True"):
        PGPolicy(LINE, Discrete(2), critic=nn.Linear(1, 1), baseline=False)
