import os

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rlweave.framework import ConfigError
from rlweave.policies import DQNPolicy, PGPolicy, PPOPolicy, SACPolicy, TD3Policy
from rlweave.policies.core.export import export_onnx

FAR = spaces.Box(990, 1010, (3,), np.float64)
LOPSIDED = spaces.Box(np.float32([0, -100]), np.float32([1, 50]))
OFFSET = spaces.Discrete(4, start=-1)


def session_of(path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read as the library loads
    import onnxruntime

    with open(path, "rb") as file:  # from bytes, so that no file beside it can help
        return onnxruntime.InferenceSession(file.read())


def named(root, value):
    if not isinstance(value, dict | tuple):
        return {root: np.asarray(value)}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, child in children for k, v in named(f"{root}.{key}", child).items()}


def stacked(root, values):
    rows = [named(root, value) for value in values]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def make(kind, observations, actions, masked=False, **options):
    """A policy whose actions vary widely with its observations."""
    policy = kind(observations, actions, hidden_sizes=(16,), **options)
    generator = torch.Generator().manual_seed(0)
    for weight in policy.parameters():
        if weight.dim() == 2:
            weight.data.normal_(0, 1.5 / weight.shape[1] ** 0.5, generator=generator)
    policy.masked.fill_(masked)
    observations.seed(0)
    return policy


def exported(policy, folder, **options):
    export_onnx(policy, folder / "policy.onnx", **options)
    assert os.listdir(folder) == ["policy.onnx"]
    session = session_of(folder / "policy.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(given, wanted):
    assert given.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(given[name], wanted[name], 1e-4, 1e-4, strict=True)


def compare(policy, run):
    for rows in (1, 7):
        observations = [policy.observation_space.sample() for _ in range(rows)]
        given = run(stacked("obs", observations))
        assert_same(given, stacked("action", map(policy.act, observations)))
    assert any(len(np.unique(leaf, axis=0)) > 1 for leaf in given.values())
    return given


@pytest.mark.parametrize(
    ("kind", "actions"),
    [
        (PGPolicy, OFFSET),
        (PPOPolicy, LOPSIDED),
        (DQNPolicy, OFFSET),
        (TD3Policy, LOPSIDED),
        (SACPolicy, LOPSIDED),
    ],
    ids=["pg", "ppo", "dqn", "td3", "sac"],
)
def test_row_26_exported_and_live_actions_agree(tmp_path, capfd, recwarn, kind, actions):
    policy = make(kind, FAR, actions, normalize_observations=True)
    seen = np.float32([FAR.sample() for _ in range(50)])
    policy.observe(seen)
    policy.collect(torch.from_numpy(seen))  # adopts the statistics
    before = {key: value.clone() for key, value in policy.state_dict().items()}
    run = exported(policy, tmp_path)
    assert capfd.readouterr() == ("", "")
    assert not recwarn
    assert all(torch.equal(value, before[key]) for key, value in policy.state_dict().items())
    assert all(action in actions for action in compare(policy, run)["action"])
    assert b"site-packages" not in (tmp_path / "policy.onnx").read_bytes()


def test_row_26_dict_observations_and_hybrid_actions(tmp_path):
    observations = spaces.Dict(
        camera=spaces.Box(0, 255, (12, 12, 3), np.uint8),
        rest=spaces.Tuple(
            [
                spaces.MultiDiscrete([2, 3], start=[5, -1]),
                spaces.MultiBinary([2, 3]),
                spaces.Box(0, 3, (), np.uint16),
                OFFSET,
            ]
        ),
    )
    actions = spaces.Dict(
        choice=spaces.MultiDiscrete([2, 5], np.int32, start=[-3, 7]),
        flags=spaces.MultiBinary(2),
        narrow=spaces.Box(-0.1, 0.1, (2, 2), np.float64),
        whole=spaces.Box(-5, 5, (2,), np.int16),
        free=spaces.Box(-np.inf, np.inf, ()),
    )
    policy = make(PPOPolicy, observations, actions)
    narrow = compare(policy, exported(policy, tmp_path))["action.narrow"]
    assert np.abs(narrow).max() == 0.1


def test_row_26_recurrent_and_masked(tmp_path):
    policy = make(PPOPolicy, spaces.Box(-1, 1, (3,)), spaces.Tuple([OFFSET, LOPSIDED]), True,
                  lstm_size=4)  # fmt: skip
    run, rng = exported(policy, tmp_path), np.random.default_rng(0)
    for rows in (1, 7):
        obs = rng.uniform(-1, 1, (rows, 3, 3)).astype(np.float32)  # [row, time, feature]
        masks = rng.permuted(np.broadcast_to([True, True, False, False], (rows, 3, 4)), axis=2)
        live = []
        for row in range(rows):
            policy.reset()
            live.append([policy.act(obs[row, t], action_mask=masks[row, t]) for t in range(3)])
        state = np.zeros((rows, 8), np.float32)
        for t in range(3):
            given = run({"obs": obs[:, t], "action_mask": masks[:, t], "state": state})
            state = given.pop("next_state")
            assert_same(given, stacked("action", [episode[t] for episode in live]))
            assert masks[np.arange(rows), t, given["action.0"] + 1].all()


@pytest.mark.parametrize("key", ["action_mask", pytest.param("legal", marks=pytest.mark.slow)])
def test_row_26_a_mask_in_the_observation_is_not_another_input(tmp_path, key):
    observations = spaces.Dict({key: spaces.MultiBinary(4), "x": spaces.Box(-1, 1, (2,))})
    run = exported(make(DQNPolicy, observations, OFFSET, True), tmp_path, mask_key=key)
    given = run({f"obs.{key}": np.eye(4, dtype=np.int8), "obs.x": np.ones((4, 2), np.float32)})
    assert given["action"].tolist() == [-1, 0, 1, 2]


@pytest.mark.slow
def test_a_users_encoder_is_exported_as_it_acts(tmp_path):
    encoder = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    policy = make(SACPolicy, spaces.Box(-1, 1, (3,)), LOPSIDED, encoder=encoder)
    compare(policy, exported(policy, tmp_path))


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class FixedBatch(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", [Branching, FixedBatch])
def test_a_network_that_onnx_cannot_hold_is_refused(tmp_path, encoder):
    policy = make(DQNPolicy, spaces.Box(-1, 1, (3,)), OFFSET, encoder=encoder())
    with pytest.raises(ConfigError, match=r"must not branch|fixes the batch size"):
        export_onnx(policy, tmp_path / "policy.onnx")
    assert not os.listdir(tmp_path)


def test_clashing_names_and_other_objects_are_refused(tmp_path):
    observations = spaces.Dict({"a.b": OFFSET, "a": spaces.Dict(b=OFFSET)})
    with pytest.raises(ConfigError, match=r"both be called obs\.a\.b"):
        export_onnx(make(DQNPolicy, observations, OFFSET), tmp_path / "policy.onnx")
    with pytest.raises(ConfigError, match="not Linear"):
        export_onnx(nn.Linear(1, 1), tmp_path / "policy.onnx")
