import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.framework import ConfigError
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.middleware import checkpointer
from rlweave.policies import DQNPolicy, SACPolicy, TD3Policy
from rlweave.policies.algorithms.shield import ShieldedPolicy
from tests.policies.cases import RAW
from tests.runs import differences

OBS, ACTIONS = spaces.Box(-9, 9, (2,)), spaces.Box(0, 4, (1,))
KINDS = pytest.mark.parametrize("kind", [SACPolicy, TD3Policy])


def wire(shield, proposal=-0.5, rescue=0.5):
    """Give networks with no hidden layers known weights. Actions are in [-1, 1].

    The danger is sigmoid(obs[0] − 2·action), and the inner and rescue policies are constant.
    """
    with torch.no_grad():
        shield.critic.head[0].weight.copy_(torch.tensor([[1.0, 0.0, -2.0]]))
        shield.critic.head[0].bias.zero_()
        for network, action in ((shield.inner.actor, proposal), (shield.rescue, rescue)):
            network[1][0].weight.zero_()
            network[1][0].bias.fill_(np.arctanh(action))
    return shield


def linear(kind=SACPolicy, obs=OBS, actions=ACTIONS, **options):
    return ShieldedPolicy(kind(obs, actions, hidden_sizes=(), **RAW), hidden_sizes=(), **options)


# The proposal is 1 and the rescue 3. The proposal's danger reaches 0.7 at obs[0] = -0.153.
ROWS, EXPECTED = np.float32([[-3, 0], [-0.16, 0], [-0.15, 0], [5, 0]]), [1, 1, 3, 3]


@KINDS
def test_the_rescue_acts_from_the_threshold_on(kind):
    shield = wire(linear(kind))
    action, output = shield.collect(ROWS, deterministic=True)
    np.testing.assert_allclose(action[:, 0], EXPECTED, atol=1e-5)
    assert output["overridden"].tolist() == [False, False, True, True]
    np.testing.assert_allclose([shield.act(row)[0] for row in ROWS], EXPECTED, atol=1e-5)
    danger = shield.danger(torch.tensor([[1.0, 0.0]]), torch.tensor([[3.0]]))
    assert danger.tolist() == [0.5]


@KINDS
def test_exploration_is_shielded_too(kind):
    action, output = wire(linear(kind)).collect(np.float32([[5, 0]] * 200))
    assert action.min() == pytest.approx(3)
    assert (np.isclose(action[:, 0], 3) == output["overridden"]).all()


def test_a_rescue_that_is_rated_worse_is_not_taken():
    action, output = wire(linear(), rescue=-0.9).collect(ROWS, deterministic=True)
    np.testing.assert_allclose(action, 1, atol=1e-5)
    assert not output["overridden"].any()


def test_an_untrained_shield_overrides_nothing():
    shield = ShieldedPolicy(SACPolicy(OBS, ACTIONS, hidden_sizes=(8,)), threshold=0)
    action, output = shield.collect(ROWS)
    assert not output["overridden"].any()
    assert (action == SACPolicy(OBS, ACTIONS, hidden_sizes=(8,)).collect(ROWS)[0]).all()


def test_nested_actions_are_overridden_whole():
    actions = spaces.Dict(grid=spaces.Box(-1, 1, (2, 2)), one=spaces.Box(-1, 1, ()))
    shield = linear(obs=spaces.Dict(x=OBS), actions=actions)
    with torch.no_grad():
        shield.critic.head[0].weight.copy_(torch.tensor([[1.0, 0, -1, -1, -1, -1, -1]]))
        shield.rescue[1][0].weight.zero_()
        shield.rescue[1][0].bias.fill_(20)
        obs = {"x": torch.tensor([[-5.0, 0], [5, 0]])}
        action, _ = shield.guard(obs, {"grid": torch.zeros(2, 2, 2), "one": torch.zeros(2)})
    assert action["grid"].sum((1, 2)).tolist() == [0, 4]
    assert action["one"].tolist() == [0, 1]


def batch_where_low_actions_kill(rng):
    """They do where obs[0] > 0."""
    obs, action = rng.uniform(-1, 1, (128, 2)).astype("f"), rng.uniform(0, 4, (128, 1)).astype("f")
    danger = np.float32(0.9) * ((obs[:, 0] > 0) & (action[:, 0] < 2))
    return as_batch({"obs": obs, "action": action, "danger": danger})


def test_it_learns_the_danger_and_a_way_out_and_leaves_the_inner_policy_alone():
    inner, rng = TD3Policy(OBS, ACTIONS, hidden_sizes=(8,)), np.random.default_rng(0)
    inner.fit_normalizer(np.float32([[-1, -1], [1, 1]]))
    before = {key: x.clone() for key, x in inner.state_dict().items()}
    shield = ShieldedPolicy(inner, hidden_sizes=(32,), learning_rate=0.02)
    for _ in range(250):
        shield.learn(batch_where_low_actions_kill(rng))
    obs, proposal = torch.tensor([[0.6, 0], [0.6, 0], [-0.6, 0]]), torch.tensor([[1.0], [3], [1]])
    np.testing.assert_allclose(as_arrays(shield.danger(obs, proposal)), [0.9, 0, 0], atol=0.1)
    action, overridden = shield.guard(obs, proposal)
    assert overridden.tolist() == [True, False, False]
    assert action[0] > 2.5
    assert not differences(before, dict(inner.state_dict()))


def test_the_losses_are_a_squared_error_and_the_rescues_danger_in_dead_states():
    batch = {
        "obs": torch.tensor([[0.0, 0], [1, 0]]),
        "action": torch.tensor([[2.0], [3]]),
        "danger": torch.tensor([0, 0.8]),
    }
    output = wire(linear(learning_rate=0)).learn(batch)  # the critic says 0.5 for both
    assert output["critic_loss"].item() == pytest.approx((0.5**2 + 0.3**2) / 2)
    assert output["rescue_loss"].item() == pytest.approx(0.5)


@pytest.mark.slow
def test_compiled_it_acts_and_learns_the_same():
    eager, compiled = (wire(linear(compile=flag)) for flag in (False, True))
    for shield in (eager, compiled):
        np.testing.assert_allclose([shield.act(row)[0] for row in ROWS], EXPECTED, atol=1e-5)
        rng = np.random.default_rng(0)
        for _ in range(5):
            shield.learn(batch_where_low_actions_kill(rng))
    torch.testing.assert_close(compiled.weights(), eager.weights())


@KINDS
def test_it_is_in_force_after_load_policy(tmp_path, kind):
    saver = checkpointer(tmp_path, policy=wire(linear(kind, threshold=0.9)))
    Task(OnlineRLContext()).use(saver).run(max_iterations=1)
    loaded = load_policy(tmp_path)
    assert (type(loaded), type(loaded.inner)) == (ShieldedPolicy, kind)
    np.testing.assert_allclose([loaded.act(row)[0] for row in ROWS], [1, 1, 1, 3], atol=1e-5)


def test_it_needs_bounded_boxes():
    with pytest.raises(ConfigError, match="a shield needs Box actions"):
        ShieldedPolicy(DQNPolicy(OBS, spaces.Discrete(2), hidden_sizes=()))


def batch_of_a_slow_fall(rng):
    """The action moves obs[0] by at most 0.01, too little to show in noisy labels."""
    obs, action = rng.uniform(-1, 1, (128, 2)).astype("f"), rng.uniform(0, 4, (128, 1)).astype("f")
    after = obs + (action - 2) * np.float32([0.005, 0])
    danger = np.float32(rng.random(128) < (1 - after[:, 0]) / 2)
    return as_batch({"obs": obs, "action": action, "next_obs": after, "danger": danger})


def look_ahead(**options):
    inner = TD3Policy(OBS, ACTIONS, hidden_sizes=(8,))
    return ShieldedPolicy(inner, look_ahead=True, hidden_sizes=(16,), learning_rate=0.01, **options)


def test_looking_ahead_finds_an_effect_that_the_labels_hide(tmp_path):
    shield, rng = look_ahead(), np.random.default_rng(0)
    for _ in range(300):
        shield.learn(batch_of_a_slow_fall(rng))
    obs = torch.tensor([[-0.7, 0.0], [0.0, 0.0], [0.7, 0.0]])
    down, up = (as_arrays(shield.danger(obs, torch.full((3, 1), x))) for x in (0.0, 4.0))
    np.testing.assert_allclose(down, [0.85, 0.5, 0.15], atol=0.07)
    np.testing.assert_allclose(down - up, 0.01, atol=0.006)  # 0.02 apart, on a slope of a half
    action, overridden = shield.guard(obs, torch.zeros(3, 1))
    assert overridden.tolist() == [True, False, False]
    assert action[0] > 3.5

    Task(OnlineRLContext()).use(checkpointer(tmp_path, policy=shield)).run(max_iterations=1)
    assert load_policy(tmp_path).act([-0.7, 0]) == pytest.approx(action[0].item())


@pytest.mark.slow
def test_compiled_it_looks_ahead_the_same():
    eager, compiled = (look_ahead(compile=flag) for flag in (False, True))
    for shield in (eager, compiled):
        rng = np.random.default_rng(0)
        for _ in range(5):
            shield.learn(batch_of_a_slow_fall(rng))
    torch.testing.assert_close(compiled.weights(), eager.weights(), atol=1e-4, rtol=1e-4)


def test_looking_ahead_needs_next_observations_without_images():
    with pytest.raises(ConfigError, match="keep_next_obs=True"):
        look_ahead().learn(batch_where_low_actions_kill(np.random.default_rng(0)))
    with pytest.raises(ConfigError, match="cannot hold images"):
        linear(obs=spaces.Box(0, 255, (3, 36, 36), np.uint8), look_ahead=True)
