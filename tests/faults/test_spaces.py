"""Rows 8 to 12: every kind of observation and action."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from rlweave.framework import RlweaveError
from rlweave.framework.batch import as_arrays
from rlweave.framework.tree import flatten
from tests.faults.pipelines import (
    ALL,
    GREEDY,
    OFF_POLICY,
    ON_POLICY,
    assert_finite,
    build,
    on,
    toys,
)
from tests.faults.toys import any_value, constant

VECTOR = Box(-1, 1, (2,))
OFFSET = {
    "discrete": Discrete(3, start=-1),
    "multi_discrete": MultiDiscrete([2, 3], start=[5, -4]),
}
BOXES = {
    "scalar": Box(-1, 1, ()),
    "matrix": Box(-1, 1, (2, 3)),
    "nested_boxes": Dict(a=VECTOR, b=Tuple([Box(0, 5, ()), Box(2, 3, (1,))])),
}
OTHERS = {
    "multi_binary": MultiBinary([2, 3]),
    "multi_discrete_2d": MultiDiscrete([[2, 3], [4, 2]]),
    "hybrid_tuple": Tuple([Discrete(3), VECTOR]),
    "nested_dict": Dict(a=Dict(b=Discrete(2, start=1), c=VECTOR), d=Tuple([MultiBinary(2)])),
    "method_names": Dict(keys=VECTOR, values=Discrete(3), shape=Dict(items=Box(0, 1, (1,)))),
}
IMAGES = {
    "channels_first": Box(0, 255, (3, 32, 34), np.uint8),
    "channels_last": Box(0, 255, (32, 34, 3), np.uint8),
    "grey": Box(0, 255, (32, 32), np.uint8),
}


def each(name, spaces):
    return pytest.mark.parametrize(name, spaces.values(), ids=list(spaces))


def parts(value):
    """The arrays in one of an environment's values, in order."""
    if isinstance(value, dict | tuple):
        inner = value.values() if isinstance(value, dict) else value
        return [array for part in inner for array in parts(part)]
    return [np.asarray(value)]


def train(algorithm, observations=None, actions=None, reward=None, **options):
    """Train past the warm-up, and check what holds for any spaces."""
    looks = {"observation_space": observations, "observe": any_value}
    env, (toy,) = toys(algorithm, {}, actions=actions, reward=reward, **looks)
    run = build(algorithm, env, random_steps=8 * (algorithm in OFF_POLICY), updates=1, **options)
    before = [weight.clone() for weight in run.policy.parameters()]
    run.go(2)

    assert_finite(run.policy)
    assert not all(map(torch.equal, before, run.policy.parameters()))
    assert all(toy.action_space.contains(action) for _, action, _ in toy.log)
    assert toy.action_space.contains(run.policy.act(toy.obs))
    for place, name in enumerate(("obs", "action")):
        stored = flatten(run.collected[name]).values()
        real = zip(*(parts(step[place]) for step in toy.log), strict=True)
        for column, values in zip(stored, real, strict=True):
            rounding = 0.5 if values[0].dtype.kind in "iu" else 1e-6
            np.testing.assert_allclose(column, values, atol=rounding)
    return run, toy


@each("space", OFFSET)
@on(*ALL)
def test_row_08_observations_that_do_not_start_at_zero(algorithm, space):
    """Try: offset discrete observations. Right: each value lights up an input of its own."""
    run, _ = train(algorithm, observations=space)
    obs = run.collected["obs"]
    inputs = run.policy.prepare(torch.from_numpy(obs))
    assert (inputs.sum(1) == obs[0].size).all()
    assert len(inputs.unique(dim=0)) == len(np.unique(obs, axis=0)) > 2


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [*((a, kind) for a in ON_POLICY for kind in OFFSET), *((a, "discrete") for a in GREEDY)],
)
@pytest.mark.parametrize("random_steps", [0, 1000], ids=["the policy", "warm-up"])
@pytest.mark.filterwarnings("ignore:.*leave out random_steps")
def test_row_08_actions_that_do_not_start_at_zero(algorithm, kind, random_steps):
    """Try: offset discrete actions. Right: all of them are taken, and nothing else is."""
    env, (toy,) = toys(algorithm, {}, actions=OFFSET[kind], length=16)
    run = build(algorithm, env, steps=64, batch_size=64, random_steps=random_steps)
    run.task.ctx.collect_kwargs = {"epsilon": 0.5} if algorithm in GREEDY else {}
    run.go(1)
    taken = {tuple(np.ravel(action)) for _, action, _ in toy.log}
    pairs = {(first, second) for first in (5, 6) for second in (-4, -3, -2)}
    assert taken == ({(-1,), (0,), (1,)} if kind == "discrete" else pairs)


@on(*ON_POLICY, "dqn")
def test_row_08_the_reward_is_credited_to_the_offset_action(algorithm):
    """Try: reward only -1 among -1, 0 and 1. Right: that is the action that is learned."""
    env, _ = toys(algorithm, actions=OFFSET["discrete"], length=1, reward=lambda _, a: a == -1)
    warm_up = 32 * (algorithm == "dqn")
    run = build(algorithm, env, random_steps=warm_up, learning_rate=0.05).go(20)
    assert run.policy.act(np.zeros(1, np.float32)) == -1


@each("space", BOXES | OTHERS | {"image_in_a_dict": Dict(values=IMAGES["grey"], keys=VECTOR)})
@on(*ALL, "ppo_lstm")
def test_row_09_any_observation_trains(algorithm, space):
    """Try: nested, scalar and many-axis observations, and keys that are names of methods.

    Right: it trains, on the values that the environment gave.
    """
    run, _ = train(algorithm, observations=space, normalize_observations=True)
    assert run.task.ctx.train_iter >= 2


@each("space", IMAGES)
@on(*ALL)
def test_row_09_images_get_a_cnn_and_stay_bytes(algorithm, space):
    """Try: images in either channel order. Right: uint8 in storage, and channels first in a CNN."""
    run, _ = train(algorithm, observations=space)
    stored = [run.collected, run.learned, *([as_arrays(run.buffer[:])] if run.buffer else [])]
    assert {data[name].dtype.name for data in stored for name in ("obs", "next_obs")} == {"uint8"}
    image = run.collected["obs"][0]
    planes = (
        image.transpose(2, 0, 1) if image.shape[-1] == 3 else image.reshape(-1, *image.shape[-2:])
    )
    seen = torch.tensor(image[None])
    raw = type(run.policy)(space, run.policy.action_space, normalize_observations=False)
    np.testing.assert_allclose(raw.prepare(seen)[0], planes / 255, 1e-6)
    run.policy.refresh_normalizer(run.collected["obs"])
    pixels = raw.prepare(torch.tensor(run.collected["obs"])).numpy().swapaxes(0, 1)
    z = [(x / 255 - all.mean()) / all.std() for x, all in zip(planes, pixels, strict=True)]
    wanted = np.sign(z) * np.log1p(np.abs(z))
    np.testing.assert_allclose(run.policy.prepare(seen)[0], wanted, atol=1e-4)
    first = next(m for m in run.policy.modules() if isinstance(m, torch.nn.Conv2d))
    assert first.in_channels == len(planes)


@each("space", BOXES | OTHERS | {"vector": VECTOR, "unbounded": Box(-np.inf, np.inf, (2,))})
@on(*ON_POLICY, "ppo_lstm")
def test_row_09_pg_and_ppo_take_any_action(algorithm, space):
    """Try: every kind of action, hybrids too. Right: it trains, and explores in every part."""
    run, _ = train(algorithm, actions=space)
    assert all(len(np.unique(part)) > 1 for part in flatten(run.collected["action"]).values())


@each("space", BOXES)
@on("td3", "sac")
def test_row_09_td3_and_sac_take_any_bounded_box(algorithm, space):
    """Try: scalar, matrix and nested Box actions. Right: it trains, and explores in every part."""
    run, _ = train(algorithm, actions=space)
    assert all(len(np.unique(part[8:])) > 1 for part in flatten(run.collected["action"]).values())


@each("space", BOXES | OTHERS | {"multi_discrete": OFFSET["multi_discrete"]})
def test_row_09_dqn_refuses_other_actions(space):
    """Try: DQN on anything but Discrete. Right: refused when built, with a recipe that can."""
    with pytest.raises(RlweaveError, match=r"(?s)DQN needs a Discrete.*use .*ppo") as caught:
        build("dqn", toys("dqn", actions=space)[0])
    assert str(space) in str(caught.value)


@pytest.mark.parametrize(
    ("space", "named"),
    [
        (Discrete(3), "action is Discrete(3)"),
        (OTHERS["multi_binary"], "action is MultiBinary"),
        (OTHERS["multi_discrete_2d"], "action is MultiDiscrete"),
        (OTHERS["hybrid_tuple"], "action[0] is Discrete(3)"),
        (OTHERS["nested_dict"], "action['a']['b'] is Discrete(2, start=1)"),
    ],
)
@on("td3", "sac")
def test_row_09_td3_and_sac_refuse_discrete_parts(algorithm, space, named):
    """Try: a discrete part anywhere. Right: refused when built, naming it and a recipe that can."""
    with pytest.raises(RlweaveError, match=r"use .*ppo") as caught:
        build(algorithm, toys(algorithm, actions=space)[0])
    assert named in str(caught.value)


@on(*ALL)
def test_row_09_a_space_that_nothing_can_use_is_named(algorithm):
    """Try: text inside an observation. Right: refused when built, naming the part."""
    with pytest.raises(RlweaveError, match=r"obs\['note'\] is Text"):
        build(algorithm, toys(algorithm, observation_space=Dict(note=Text(5), x=VECTOR))[0])


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32, np.uint16])
@on(*ALL)
def test_row_10_dtypes_are_converted_both_ways(algorithm, dtype):
    """Try: float64 or integer observations, actions and rewards, until after the warm-up.

    Right: float32 in the networks, and the declared dtype in the environment.
    """
    seen, encoder = set(), torch.nn.Flatten()
    encoder.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    box = Box(0, 9, (2,), dtype)
    choice = Discrete(3, dtype=np.int64 if dtype is np.float64 else dtype)
    actions = choice if algorithm in GREEDY else box
    run, toy = train(algorithm, box, actions, lambda *_: dtype(2), encoder=encoder)
    assert seen == {torch.float32}
    assert {action.dtype for _, action, _ in toy.log} == {actions.dtype}
    assert run.learned["reward"].dtype == np.float32
    assert (run.learned["reward"] == 2).all()


LOW, HIGH = np.array([0, -100], np.float32), np.array([1, 50], np.float32)
BEST = np.array([0.2, -70], np.float32)


def closeness(env, action):
    return 1 - 4 * np.linalg.norm((action - BEST) / (HIGH - LOW))


GRADIENT = {"updates": 4, "learning_rate": 0.002, "initial_log_std": -1.5}
REPLAY = {"steps": 16, "updates": 10, "random_steps": 320, "critic_learning_rate": 0.02}
SETTINGS = {
    "pg": GRADIENT | {"episodes": 32, "normalize_advantage": True},
    "ppo": GRADIENT | {"steps": 32},
    "td3": REPLAY
    | {"learning_rate": 0.002, "exploration_noise": 0.3, "activation": "elu", "updates": 20},
    "sac": REPLAY | {"learning_rate": 0.005, "temperature": 0.2},
}


@pytest.mark.parametrize("random_steps", [0, 1000], ids=["the policy", "warm-up"])
@on(*SETTINGS)
@pytest.mark.filterwarnings("ignore:.*leave out random_steps")
def test_row_11_exploration_spans_uneven_bounds(algorithm, random_steps):
    """Try: actions from (0, -100) to (1, 50). Right: both ends are neared, and never passed."""
    env, (toy,) = toys(algorithm, {}, actions=Box(LOW, HIGH), length=100, observe=constant)
    wide = {"exploration_noise": 1.0} if algorithm == "td3" else {}
    build(algorithm, env, steps=400, batch_size=400, random_steps=random_steps, **wide).go(1)
    share = (np.array([action for _, action, _ in toy.log]) - LOW) / (HIGH - LOW)
    assert share.min() >= 0
    assert share.max() <= 1
    assert share.min(0) == pytest.approx([0, 0], abs=0.05)
    assert share.max(0) == pytest.approx([1, 1], abs=0.05)


@on(*SETTINGS)
def test_row_11_uneven_bounds_are_learned_in_one_set_of_units(algorithm):
    """Try: actions from (0, -100) to (1, 50), with the best one near the low corner.

    Right: the best action is found, and the critic values the stored actions rightly.
    """
    env, _ = toys(algorithm, actions=Box(LOW, HIGH), length=1, observe=constant, reward=closeness)
    run = build(algorithm, env, batch_size=64, **SETTINGS[algorithm]).go(30)

    assert (np.abs(run.policy.act(np.ones(1, np.float32)) - BEST) < 0.1 * (HIGH - LOW)).all()
    if run.buffer:
        stored = run.buffer[:]
        true = torch.tensor([closeness(None, action) for action in stored.action.numpy()])
        torch.testing.assert_close(stored.reward, true)
        assert (run.policy.q_values(stored.obs, stored.action) - true).abs().mean() < 0.25


@pytest.mark.parametrize("top", [np.inf, np.finfo(np.float32).max])
@pytest.mark.parametrize("both_ends", [True, False])
@on("td3", "sac")
def test_row_12_unbounded_actions_are_refused(algorithm, top, both_ends):
    """Try: a bound that is infinite, or float32's largest. Right: refused when built, and why."""
    high = np.array([1, top], np.float32)
    actions = Box(-high if both_ends else np.zeros(2, np.float32), high)
    with pytest.raises(RlweaveError, match=r"scales its actions.*unbounded.*real bounds"):
        build(algorithm, toys(algorithm, actions=actions)[0])
