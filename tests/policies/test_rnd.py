import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlweave.envs.spaces import Codec
from rlweave.framework import ConfigError, as_batch
from rlweave.policies import RNDModel
from tests.policies.cases import NEEDS_ACCEL, differing

LINE = spaces.Box(-np.inf, np.inf, (1,))
IMAGE = spaces.Box(0, 255, (8, 8), np.uint8)


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def linear(**options):
    """The target is (x, 3x) and the predictor 0, so the novelty is 5x², with x = (obs − 1000)/2."""
    model = RNDModel(LINE, hidden_sizes=(), embedding_size=2, **options)
    for network, weight in ((model.target, column(1, 3)), (model.predictor, column(0, 0))):
        network[1][0].load_state_dict({"weight": weight, "bias": torch.zeros(2)})
    model.fit_normalizer(column(998, 1002))
    return model


def test_novelty_is_the_mean_squared_error_on_standardised_and_clipped_observations():
    obs = column(1000, 1002, 996, 1010, 5000)
    assert linear().novelty(obs).tolist() == pytest.approx([0, 5, 20, 125, 125])
    assert linear(observation_clip=1.0).novelty(obs).tolist() == pytest.approx([0, 5, 5, 5, 5])


def test_it_learns_from_next_obs_and_not_from_padding():
    def learned(padding):
        model, weight = linear(), torch.tensor([1.0, 1.0, 0.0])
        data = {"obs": column(0, 0, 0), "next_obs": column(1002, 996, padding), "weight": weight}
        assert model.learn(as_batch(data)).loss.item() == pytest.approx(12.5)
        return model.state_dict()

    assert not differing(learned(1000), learned(1009))


def test_what_it_has_learned_is_no_longer_novel_and_only_the_predictor_changes():
    model = RNDModel(spaces.Discrete(6), hidden_sizes=(16,), learning_rate=0.01)
    model.fit_normalizer(seen := torch.arange(4))
    before = copy.deepcopy(model.weights())
    assert model.novelty(seen).min() > 0.01
    for _ in range(150):
        model.learn(as_batch({"next_obs": seen}))
    assert model.novelty(torch.tensor([4, 5])).min() > 100 * model.novelty(seen).max()
    assert {key.partition(".")[0] for key in differing(before, model.weights())} == {"predictor"}


def test_each_pixel_is_standardised():
    frames = np.random.default_rng(0).integers(0, 100, (600, 8, 8), np.uint8)  # over one chunk
    brighter = frames * 2 + np.arange(8, dtype=np.uint8)
    novelties = []
    for obs in (frames, brighter):
        model = RNDModel(IMAGE, hidden_sizes=(), read_as={"obs": "picture"})
        model.fit_normalizer(obs)
        novelties.append(model.novelty(obs))
    torch.testing.assert_close(*novelties, rtol=1e-3, atol=0)
    assert model.normalizers[0].moments.count == len(novelties[0]) == 600


def test_nested_observations_train():
    flags = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])])
    space = spaces.Dict(camera=IMAGE, keys=flags, values=spaces.Box(0, 1, ()))
    obs, model = Codec(space).sample(np.random.default_rng(0), 8, None), RNDModel(space)
    model.fit_normalizer(obs)
    before = model.novelty(obs).mean()
    assert model.learn(as_batch({"next_obs": obs})).loss.item() == pytest.approx(before.item())
    assert model.novelty(obs).mean() < before


def test_bad_input():
    with pytest.raises(ConfigError, match="put curiosity_rewarder before its trainer"):
        RNDModel(LINE).learn(as_batch({"next_obs": column(1)}))
    with pytest.raises(ConfigError, match="learns from next_obs"):
        linear().learn(as_batch({"obs": column(1)}))
    with pytest.raises(ConfigError, match=r"takes rows of \[1\]"):
        linear().novelty(torch.zeros(3, 2, 1))


@NEEDS_ACCEL
@pytest.mark.slow
@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
def test_the_compiled_update_agrees_as_the_normaliser_moves():
    compiled, eager = linear(compile=True, learning_rate=0.1), linear(learning_rate=0.1)
    for model in (compiled, eager):
        for shift in range(4):
            model.fit_normalizer(obs := column(990, 1001, 1004) + 5 * shift)
            model.learn(as_batch({"next_obs": obs, "weight": torch.tensor([1.0, 1.0, 0.0])}))
    torch.testing.assert_close(compiled.weights(), eager.weights())
