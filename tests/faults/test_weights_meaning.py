"""Faults 32, 42 and 45 in policies: what weights mean, how leaves are read, and absurd networks."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch import nn
from torch.testing import assert_close

from rlweave import load_policy
from rlweave.cli import main
from rlweave.framework import ConfigError, StateError
from rlweave.framework.files import read_file, write_file
from rlweave.policies import (
    DQNPolicy,
    PPOPolicy,
    RewardEnsemble,
    RNDModel,
    SACPolicy,
    ShieldedPolicy,
    gae,
)
from tests.capped import assert_refused
from tests.policies.cases import RAW, differing
from tests.runs import tiny_config, train

GRIDS = Path(__file__).parents[1] / "stored" / "grids-format-1"
LINE, TWO = Box(-1, 1, (1,)), Discrete(2)


def ppo(obs=LINE, action=LINE, **options):
    return PPOPolicy(obs, action, hidden_sizes=(4,), **options)


def by_file(source, target, folder):
    write_file(folder / "p.pt", "policy", source.snapshot())
    load_policy(folder / "p.pt", into=target)


WAYS = {
    "load_state_dict": lambda a, b, _: b.load_state_dict(a.state_dict()),
    "not strict": lambda a, b, _: b.load_state_dict(a.state_dict(), strict=False),
    "load_weights": lambda a, b, _: b.load_weights(a.weights()),
    "averaged": lambda a, b, _: b.load_weights({k: x / 2 for k, x in a.weights().items()}),
    "copy_from": lambda a, b, _: b.copy_from(a),
    "in a module": lambda a, b, _: nn.Sequential(b).load_state_dict(nn.Sequential(a).state_dict()),
    "file": by_file,
}


def picture(top, dtype=np.float32):
    return {"obs": Box(0, top, (3, 8, 8), dtype), "read_as": {"obs": "picture"}}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("one", "other", "named"),
    [
        ({"activation": "relu"}, {}, "activation 'relu'"),
        ({"obs": Dict(a=LINE, b=LINE)}, {"obs": Dict(b=LINE, a=LINE)}, "observation_space"),
        ({"obs": Tuple([LINE, LINE])}, {"obs": Box(-1, 1, (2,))}, "observation_space"),
        ({"obs": TWO}, {"obs": Box(0, 1, (2,))}, "observation_space"),
        ({"obs": TWO}, {"obs": Discrete(2, start=1)}, "observation_space"),
        ({"action": MultiDiscrete([2, 3])}, {"action": MultiDiscrete([3, 2])}, "action_space"),
        ({}, {"action": Box(-2, 2, (1,))}, "action_space"),
        (picture(255), picture(1), "read_as of obs"),
        (picture(255), {**picture(255), "read_as": {"obs": "grid"}}, "read_as of obs"),
        ({"encoder": nn.Tanh()}, {"encoder": nn.ReLU()}, "layers of encoder"),
        ({"encoder": nn.LeakyReLU(0.1)}, {"encoder": nn.LeakyReLU(0.2)}, "negative_slope"),
    ],
)
def test_row_32_weights_load_only_where_they_mean_the_same(one, other, named, way, tmp_path):
    source, same, different = ppo(**one, seed=1), ppo(**one), ppo(**other)
    before = copy.deepcopy(different.state_dict())
    with pytest.raises(StateError, match=named):
        WAYS[way](source, different, tmp_path)
    assert not differing(before, different.state_dict())
    WAYS[way](source, same, tmp_path)
    share = 0.5 if way == "averaged" else 1
    assert torch.equal(same.actor[0].weight, share * source.actor[0].weight)


def test_row_32_what_changes_no_meaning_may_differ():
    other = ppo(Box(-9, 9, (1,)), learning_rate=1, gamma=0.5, encoder=nn.Dropout())
    other.load_state_dict(ppo(seed=1).state_dict())
    assert other.act([0.5]) == ppo(seed=1).act([0.5])


@pytest.mark.parametrize(
    ("build", "changed"),
    [
        (lambda **x: ShieldedPolicy(SACPolicy(LINE, LINE, **x)), {"activation": "elu"}),
        (lambda **x: ShieldedPolicy(SACPolicy(LINE, LINE), **x), {"threshold": 0.5}),
        (lambda **x: RNDModel(LINE, **x), {"observation_clip": 1.0}),
        (lambda **x: RewardEnsemble(LINE, LINE, members=1, **x), {"activation": "tanh"}),
    ],
)
def test_row_32_wrappers_and_other_learners_are_checked_too(build, changed):
    with pytest.raises(StateError, match=next(iter(changed))):
        build(**changed).load_state_dict(build().state_dict())


def test_row_32_an_edited_activation_does_not_resume(tmp_path, capsys):
    run = train(tiny_config("ppo", max_env_steps=26), tmp_path / "run")
    (run / "config.toml").write_text((run / "config.toml").read_text().replace('"tanh"', '"relu"'))
    assert main(["resume", str(run), "--max-env-steps", "52"]) != 0
    assert "activation" in capsys.readouterr().err


@pytest.mark.parametrize("side", [3, 5, 7, 8, 9, 25])
@pytest.mark.parametrize(
    ("top", "dtype"), [(255, np.uint8), (2**31 - 1, np.int32), (255, np.float32)]
)
def test_row_42_a_grid_has_one_layout_and_one_scale_at_every_size(side, top, dtype):
    grid = torch.zeros(1, side, side, 3, dtype=torch.uint8)
    grid[0, 1, 2] = torch.tensor([1, 2, 10])
    planes = ppo(Box(0, top, (side, side, 3), dtype), TWO, **RAW).prepare(grid)
    assert planes.shape == (1, 3, side, side) and planes.count_nonzero() == 3
    assert_close(
        planes[0, :, 1, 2], torch.tensor([2.0, 3, 11]).log() / (np.log(256) if top == 255 else 1)
    )


@pytest.mark.parametrize(
    ("space", "read_as", "shape", "value"),
    [
        (Box(0, 255, (32, 32, 3), np.uint8), None, (3, 32, 32), 1 / 255),
        (Box(0, 255, (84, 84), np.uint8), None, (1, 84, 84), 1 / 255),
        (Box(0, 1, (10, 10, 4), bool), None, (4, 10, 10), 1),
        (Box(0, 1000, (40, 40, 1), np.int32), None, (1, 40, 40), np.log(2)),
        (Box(-9, 9, (4, 5, 5)), None, (4, 5, 5), 1),  # a stack of measurements
        (Box(0, 255, (4, 128), np.uint8), None, (4, 128), 1),
        (Box(0, 255, (7, 7, 3), np.uint8), "values", (7, 7, 3), 1),
        (Box(0, 255, (28, 28, 1), np.uint8), "picture", (1, 28, 28), 1 / 255),
        (Box(0, 255, (40, 40, 3), np.uint8), "grid", (3, 40, 40), 1 / 8),
        (Box(0, 255, (3, 3, 3), np.uint8), "grid-channels-first", (3, 3, 3), 1 / 8),
        (Box(0, 255, (6, 7, 7), np.uint8), "grid-channels-last", (7, 6, 7), 1 / 8),
    ],
)
def test_row_42_only_pictures_are_pictures_and_the_user_has_the_last_word(
    space, read_as, shape, value
):
    policy = ppo(Dict(view=space), TWO, read_as={"obs.view": read_as} if read_as else {}, **RAW)
    seen = policy.prepare({"view": torch.ones(1, *space.shape)})["view"]
    assert_close(seen, torch.full((1, *shape), float(value)))
    assert policy.act({"view": np.ones(space.shape, space.dtype)}) in (0, 1)


@pytest.mark.parametrize(
    ("read_as", "message"),
    [
        ({"ob": "grid"}, "did you mean 'obs'"),
        ({"obs": "gird"}, "did you mean 'grid'"),
        ({"obs": "grid"}, "two to four"),
    ],
)
def test_row_42_a_wrong_reading_is_named(read_as, message):
    with pytest.raises(ConfigError, match=message):
        ppo(read_as=read_as)


@pytest.mark.parametrize("side", [7, 9])
def test_row_42_a_policy_of_format_1_reads_its_grid_as_it_did(side, tmp_path):
    saved = read_file(file := GRIDS / f"policy-{side}.pt", "policy")
    options = {"hidden_sizes": (4,), "normalize_observations": True}
    policy = load_policy(file)
    rebuilt = [DQNPolicy(policy.observation_space, Discrete(3), **options) for _ in range(2)]
    rebuilt[0].act(saved["obs"][0])
    rebuilt[0].load_weights(saved["weights"])
    rebuilt[1].load_state_dict(policy.state_dict())
    write_file(tmp_path / "again.pt", "policy", policy.snapshot())
    for each in (policy, *rebuilt, load_policy(tmp_path / "again.pt")):
        assert_close(each.q_values(torch.from_numpy(saved["obs"])), saved["q"])
        assert [each.act(obs) for obs in saved["obs"]] == saved["q"].argmax(1).tolist()


def test_row_42_a_learners_state_of_format_1_reads_its_grid_as_it_did():
    saved = read_file(GRIDS / "rnd-7.pt", "checkpoint")
    model = RNDModel(Box(0, 255, (7, 7, 3), np.uint8), hidden_sizes=(), embedding_size=2)
    model.load_state_dict(saved["state"])
    assert_close(model.novelty(saved["obs"]), saved["novelty"])
    weight = model.predictor[1][0].weight
    moments = model.optimizer.torch_optimizer.state[weight]
    assert (
        torch.equal(moments["exp_avg"], saved["state"]["optimizer.mean_0"]) and moments["step"] == 1
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8])
def test_row_40_gae_takes_flags_of_any_type(dtype):
    ones, ended = torch.ones(3), torch.tensor([0, 1, 0]).to(dtype)
    got = gae(ones, 0 * ones, ones, ended, 0 * ended, gamma=0.5, gae_lambda=1, valid=ones.to(dtype))
    assert got.tolist() == [2, 1, 1.5]


def test_row_45_absurd_networks_are_refused():
    ppo, design = "train ppo --env CartPole-v1", "train coadapt --env rlweave/DesignPoint-v0"
    cases = {
        f"{ppo} --policy.hidden-sizes 1000000 1000000": "limit.*hidden_sizes",
        f"{ppo} --policy.hidden-sizes {'1 ' * 1001}": "limit is 1,000",
        f"{ppo} --policy.lstm-size 1e6": "limit.*lstm_size",
        f"{ppo} --batch-size 5e6 --policy.hidden-sizes 512 512": "limit.*batch_size",
        f"{ppo} --collect-steps 1e10": "limit.*collect_steps",
        "train pg --env CartPole-v1 --collect-episodes 1e9": "limit.*collect_episodes",
        "train hyar --env rlweave/HardMove-v0 --vae.latent-size 1e9": "limit",
        "train trex --env Pendulum-v1 --reward.members 1e6": "members must be between",
        f"{design} --swarm.rounds 1e9": "rounds must be between",
    }
    snippets = {f"cli({command!r})": pattern for command, pattern in cases.items()}
    snippets["particle_swarm(len, [0], [1], None, SwarmOptions(particles=10**12))"] = "particles"
    snippets["PPOPolicy(Box(0, 255, (4000, 4000, 3), 'uint8'), Box(0, 1))"] = "picture's size"
    setup = (
        "from gymnasium.spaces import Box\nfrom rlweave.policies import *\n"
        "from rlweave.policies.algorithms.design_search import particle_swarm"
    )
    assert_refused(snippets, setup)
