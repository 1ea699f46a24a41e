import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

from rlweave import load_policy
from rlweave.framework import ConfigError
from rlweave.framework.batch import as_dict
from rlweave.framework.files import write_file
from rlweave.policies import SACPolicy, TD3Policy
from rlweave.policies.algorithms.latent import LatentActionPolicy, latent_space
from rlweave.policies.nn.action_vae import kl_from_standard_normal
from tests.policies.cases import HAS_ACCEL, RAW, differing
from tests.policies.test_export import compare, exported

PLANE = spaces.Box(-1, 1, (2,))
FORCE = spaces.Box(-1, 1, (1,))
HYBRID = spaces.Tuple((spaces.Discrete(3), FORCE))
NESTED = spaces.Dict(
    aim=spaces.Box(np.float32([0, -100]), np.float32([1, 50])),
    gear=spaces.Discrete(4, start=-1),
    power=spaces.Box(2, 3, (2, 2)),
)


def make(actions=HYBRID, observations=PLANE, inner=None, **options):
    options = {"hidden_sizes": (16,), "latent_size": 1, "embedding_size": 1, **options}
    space = latent_space(actions, **{k: options[k] for k in ("latent_size", "embedding_size")})
    td3 = TD3Policy(observations, space, hidden_sizes=(16,), **RAW | (inner or {}))
    return LatentActionPolicy(td3, actions, **options)


def lively(actions, **options):
    """Its actions vary widely with its observations."""
    policy = make(actions, spaces.Box(-3, 3, (2,), seed=0), embedding_size=2, **options)
    generator = torch.Generator().manual_seed(1)
    for weight in policy.parameters():
        weight.data.normal_(0, 1.2 / weight.shape[-1] ** 0.5, generator=generator)
    return policy


class KnownVAE(nn.Module):
    """x is z / 10, and moves the first coordinate by itself. It encodes without noise."""

    def encode(self, x, condition):
        return 10 * x, torch.full_like(x, -30)

    def decode(self, z, condition):
        self.condition = condition
        return z / 10

    def errors(self, z, condition, x, change):
        return (z / 10 - x)[:, 0].square(), (z[:, 0] / 10 - change[:, 0]).square()


def known(actions=HYBRID, **options):
    """u stands for z = 2 + 4u, the rows are -0.5, 0 and 0.9, and both running losses are 0.01."""
    policy = make(actions, **options)
    policy.vae = KnownVAE()
    policy.low[:], policy.high[:], policy.running_losses[:] = -2, 6, 0.01
    if policy.table:
        policy.table.weight.data[:, 0] = torch.tensor([-0.5, 0.0, 0.9]).atanh()
    return policy


def transitions(x, choice=None, latent=None, change=None):
    x = torch.as_tensor(x, dtype=torch.float32)[:, None]
    obs, change = torch.zeros(len(x), 2), x if change is None else torch.tensor(change)[:, None]
    batch = {"obs": obs, "next_obs": torch.cat([change, 0 * x], 1), "action": x}
    if choice is not None:
        batch["action"] = {"0": torch.as_tensor(choice), "1": x}
    if latent is not None:
        batch["inference_output"] = {"latent": torch.tensor(latent)}
    return batch


def saying(policy, latent):
    last = policy.inner.actor[-1][-1]
    last.weight.data[:], last.bias.data[:] = 0, torch.tensor(latent).atanh()
    return policy


def test_the_nearest_row_is_chosen_and_conditions_the_decoder():
    for point, choice, row in [(-0.9, 0, -0.5), (-0.2, 1, 0.0), (0.44, 1, 0.0), (0.46, 2, 0.9)]:
        policy = saying(known(), [point, 0.5])
        action = policy.act([0.1, 0.2])
        assert action == (choice, pytest.approx([0.4]))
        assert policy.vae.condition[0].tolist() == pytest.approx([0.1, 0.2, row])


def test_a_mask_leaves_the_nearest_legal_row():
    policy, mask = saying(known(), [0.8, 0.0]), torch.tensor([[True, True, False]])
    assert policy.collect(torch.zeros(1, 2), action_mask=mask)[0]["0"].tolist() == [1]
    batch = {**transitions([0.2], [1], [[0.8, 0.0]]), "action_mask": mask}
    assert policy.relabel(batch)["stale_choices"] == 0


@pytest.mark.parametrize(("on_latent", "on_action"), [(0.1, 0.0), (0.0, 0.1)])
def test_noise_goes_on_the_latent_or_after_decoding(on_latent, on_action):
    policy = known(FORCE, action_noise=on_action, inner={"exploration_noise": on_latent})
    action, output = saying(policy, [0.0]).collect(torch.zeros(2000, 2))
    assert output.latent.std() == pytest.approx(on_latent, abs=0.01)
    assert (action - 0.2 - 0.4 * output.latent).std() == pytest.approx(on_action, abs=0.01)
    assert policy.act([0, 0]) == pytest.approx([0.2])


def test_relabelling_keeps_what_holds_and_encodes_the_rest_through_the_bounds():
    # The stored u = 0 decodes to 0.2, and errors up to 0.2 are allowed.
    batch = transitions(
        x=[0.2, 0.39, 0.5, 0.3, -0.9], latent=[[0.0]] * 5, change=[0.2, 0.39, 0.2, 0.41, -0.9]
    )
    policy = known(FORCE)
    output = policy.relabel(batch)
    assert output["latent"][:, 0].tolist() == pytest.approx([0, 0, 0.75, 0.25, -1])
    assert output["stale_parameters"] == pytest.approx(0.6)
    assert not batch["inference_output"]["latent"].any()
    # A change over three steps says nothing about one action.
    output = policy.relabel({**batch, "steps": torch.tensor([1, 1, 3, 3, 1])})
    assert output["latent"][:, 0].tolist() == pytest.approx([0, 0, 0.75, 0, -1])


def test_a_point_that_decodes_to_another_choice_becomes_its_row_with_noise():
    batch = transitions([0.2] * 2000, [0, 2] * 1000, [[0.6, 0.0]] * 2000)
    output = known().relabel(batch)
    moved, kept = output["latent"][::2, 0], output["latent"][1::2, 0]
    assert (kept == 0.6).all()
    assert (moved.mean(), moved.std()) == pytest.approx((-0.5, 0.1), abs=0.01)
    assert (output["stale_choices"], output["stale_parameters"]) == (0.5, 0)


@pytest.mark.parametrize("squash", [False, True])
def test_the_bounds_are_quantiles_of_what_the_decoder_takes(squash):
    policy = known(FORCE, squash=squash)
    policy.fit_bounds(transitions(np.linspace(0, 0.1, 101)))
    wanted = [math.tanh(z) if squash else z for z in (0.02, 0.98)]
    assert [policy.low.item(), policy.high.item()] == pytest.approx(wanted, abs=1e-6)


def test_the_kl_divergence():
    mean, std = torch.tensor([0.0, 2.0, 0.0]), torch.tensor([1.0, 1.0, 3.0])
    wanted = [0, 2, 4 - math.log(3)]
    assert kl_from_standard_normal(mean, std.log()).tolist() == pytest.approx(wanted)


def test_the_loss_of_constant_networks_and_its_running_mean():
    policy = make(learning_rate=0, latent_size=2, dynamics_weight=3)
    for weight in policy.vae.parameters():
        weight.data.zero_()
    policy.vae.posterior.bias.data[0] = 2  # a KL of 2 in one dimension of two
    policy.vae.change_head[-1].bias.data[0] = 5  # no tanh holds it back
    output = policy.learn(transitions([0.5, -0.5], [0, 1], change=[1.0, 9.0]))
    assert output.loss == pytest.approx(2 * 0.25 + 0.5 * 1 + 3 * 16 / 2)
    policy.learn(transitions([0.0, 0.0], [0, 1], change=[5.0, 5.0]))
    assert policy.running_losses.tolist() == pytest.approx([0.125, 4])


def test_it_learns_to_round_trip_actions_and_to_put_like_choices_together():
    # Choices 0 and 2 do the same, and 1 does the opposite. The table starts with 1 between them.
    policy = make(learning_rate=0.01, kl_weight=0.01, hidden_sizes=(32,))
    policy.table.weight.data[:, 0] = torch.tensor([-0.1, 0.0, 0.1])
    x, choice = torch.linspace(-0.8, 0.8, 60), torch.arange(60) % 3
    batch = transitions(x, choice, [[0.0, 0.0]] * 60, (x + 1 - 2 * (choice == 1)).tolist())
    inners = {key: x.clone() for key, x in policy.inner.weights().items()}
    for _ in range(300):
        policy.learn(batch)
    policy.fit_bounds(batch)
    rows = policy.table(torch.arange(3))[:, 0]
    assert abs(rows[0] - rows[2]) < min(abs(rows[0] - rows[1]), abs(rows[2] - rows[1]))
    assert not differing(inners, policy.inner.weights())
    latent = policy.relabel(batch)["latent"]  # none of these was ever the policy's own
    for k in (5, 20, 40, 55):
        action = saying(policy, (latent[k] * 0.999).tolist()).act([0, 0])
        assert action[1] == pytest.approx([x[k].item()], abs=0.15)


def test_the_first_update_adopts_the_normalisers_statistics():
    policy, batch = make(FORCE, inner={"normalize_observations": True}), transitions([0.1, 0.2])
    policy.observe(np.float32([[0, 0]]))
    policy.observe(np.float32([[4, 8]]))
    policy.learn(batch)
    (normalizer,) = policy.prepare.steps
    assert (normalizer.mean.tolist(), normalizer.moments.count) == ([2, 4], 2)


@pytest.mark.parametrize("actions", [FORCE, HYBRID, NESTED], ids=["box", "tuple", "dict"])
def test_fast_acting_and_a_loaded_policy_agree_with_plain_torch(tmp_path, actions):
    policy = lively(actions)
    policy.low[:], policy.high[:] = -3, 2
    write_file(tmp_path / "policy.pt", "policy", policy.snapshot())
    loaded, seen = load_policy(tmp_path / "policy.pt"), set()
    for obs in (policy.observation_space.sample() for _ in range(20)):
        tensor, noise = torch.from_numpy(obs)[None], torch.zeros(1, policy.noise_size)
        wanted = policy.choose(tensor, noise, None, None)[0]
        for actor in (policy, loaded):
            given = as_dict(actor.collect(tensor, deterministic=True)[0])
            assert_close(given, wanted, atol=1e-3, rtol=1e-4)
            assert actor.act(obs) in actions
        seen |= set(policy.layout.choice_of(wanted)[0].tolist() if policy.table else [])
    assert all(policy._choose._recordings.values()) == HAS_ACCEL
    assert len(seen) > 1 or actions is FORCE


@pytest.mark.parametrize("actions", [pytest.param(FORCE, marks=pytest.mark.slow), NESTED])
def test_the_exported_policy_acts_as_the_live_one(tmp_path, actions):
    policy = lively(actions)
    compare(policy, exported(policy, tmp_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
def test_compiled_updates_and_relabelling_equal_eager_ones():
    eager, compiled = (make(compile=on, learning_rate=0.01) for on in (False, True))
    latent = np.linspace([-1, -1], 1, 16, dtype=np.float32)
    batch = transitions(np.linspace(-1, 1, 16), [0, 1, 2, 1] * 4, latent)
    for update in range(4):
        outputs = []
        for policy in (eager, compiled):
            with torch.compiler.set_stance("fail_on_recompile" if update else "default"):
                outputs.append([as_dict(policy.learn(batch)), policy.relabel(batch)])
            policy.fit_bounds(batch)
            policy.running_losses *= 0.2  # so that some rows are stale
        assert_close(*outputs, atol=1e-4, rtol=1e-4)
        assert_close(eager.state_dict(), compiled.state_dict(), atol=1e-4, rtol=1e-4)
    assert all(compiled._relabel._shortcuts.values())


def test_any_policy_over_the_latent_space_fits_inside():
    policy = LatentActionPolicy(SACPolicy(PLANE, latent_space(NESTED), hidden_sizes=(8,)), NESTED)
    assert policy.inner.action_space.shape == (12,)
    assert policy.act([0, 0], deterministic=False) in NESTED


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make(spaces.Discrete(3)), "need Box parameters"),
        (lambda: make(spaces.Tuple((HYBRID, spaces.Discrete(2)))), "at most one Discrete"),
        (lambda: make(spaces.Tuple((FORCE, spaces.MultiBinary(2)))), "at most one Discrete"),
        (lambda: make(spaces.Box(0, np.inf, (1,))), "is unbounded"),
        (lambda: make(observations=spaces.Box(0, 255, (8, 8, 3), np.uint8)), "cannot hold images"),
        (lambda: make(hidden_sizes=()), "needs a hidden layer"),
        (lambda: make(bound_quantile=0.5), "between 0 and 0.49"),
        (lambda: LatentActionPolicy(TD3Policy(PLANE, FORCE), FORCE), "build it on latent_space"),
        (lambda: make(FORCE).relabel(transitions([0.0])), "no stored latents"),
        (lambda: make(FORCE).learn({**transitions([0.0]), "steps": torch.ones(1)}), "n_step=1"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
