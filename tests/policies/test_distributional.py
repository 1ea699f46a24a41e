"""Known answers for the maths of the distributional, noisy and normalised networks."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlweave.policies.nn import (
    BatchRenorm,
    NoisyLayer,
    NoisyNetwork,
    add_layer_norms,
    expectile_loss,
    mlp,
    n_step_atoms,
    projected,
    quantile_loss,
    running_statistics,
    without_highest,
)

T = torch.tensor


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_the_quantile_loss_of_a_small_table():
    # τ is ¼ and ¾. The errors are 0.5 and 3, then −0.5 and 2.
    terms = 0.25 * 0.125 + 0.25 * 2.5 + 0.25 * 0.125 + 0.75 * 1.5
    assert_close(quantile_loss(T([[0.0, 1.0]]), T([[0.5, 3.0]])), T([terms / 4]))
    with pytest.raises(ValueError, match=r"\[2, 3\] and \[2\]"):
        quantile_loss(torch.zeros(2, 3), torch.zeros(2))


def test_the_quantile_loss_has_the_gradient_of_its_definition():
    quantiles, targets = (2 * randn(6, 5)).requires_grad_(), 2 * randn(6, 7)
    error, levels = targets[:, None] - quantiles[..., None], T([0.1, 0.3, 0.5, 0.7, 0.9])[:, None]
    huber = nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")
    plain = ((levels - (error < 0).float()).abs() * huber).mean((1, 2))
    ours = quantile_loss(quantiles, targets)
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(x @ randn(6), quantiles) for x in (ours, plain)))


def test_the_quantile_loss_is_least_at_the_quantiles():
    quantiles = T([[125.0, 375.0, 625.0, 875.0]], requires_grad=True)
    quantile_loss(quantiles, torch.arange(1000.0)[None] + 0.5).backward()
    assert quantiles.grad.abs().max() < 1e-4


def test_the_expectile_of_two_points():
    value = torch.full((2,), 0.7, requires_grad=True)
    loss = expectile_loss(value, T([0.0, 1.0]), 0.7)
    assert_close(loss, T((0.3 * 0.49 + 0.7 * 0.09) / 2))
    assert torch.autograd.grad(loss, value)[0].sum().abs() < 1e-7
    assert_close(expectile_loss(value, T([0.0, 1.0]), 0.7, weight=T([2.0, 0.0])), T(0.3 * 0.49))


def test_projection_shares_mass_between_neighbours_and_keeps_it_at_the_ends():
    atoms, probs = T([[-0.25, 0.0, 7.0], [-3.0, 1.0, -1.0]]), T([[0.4, 0.5, 0.1], [0.2, 0.3, 0.5]])
    assert_close(projected(atoms, probs, -1, 1), T([[0.1, 0.8, 0.1], [0.7, 0.0, 0.3]]))


def test_atoms_are_discounted_by_the_steps_taken_and_dropped_only_by_termination():
    reward, atoms = T([[1.0, 2.0], [1.0, 0.0], [1.0, 2.0]]), T([[4.0, 8.0]] * 2 + [[torch.nan] * 2])
    got = n_step_atoms(reward, atoms, T([False, False, True]), gamma=0.5, steps=T([2, 1, 2]))
    assert got.tolist() == [[3, 4], [3, 5], [2, 2]]


def test_dropping_the_highest():
    assert without_highest(T([[3.0, 1.0, 4.0, 2.0]]), 2).tolist() == [[1, 2]]
    assert without_highest(T([[3.0, 1.0]]), 0).tolist() == [[1, 3]]


def test_a_noisy_layer_is_a_linear_one_with_perturbed_weights():
    layer = NoisyLayer(plain := nn.Linear(4, 2), 4, 2, 0.5)
    network, x, noise = NoisyNetwork(layer), randn(3, 4), T([[4.0, -1.0, 0.25, 0.0, -9.0, 1.0]])
    before, after = T([2.0, -1.0, 0.5, 0.0]), T([-3.0, 1.0])
    weight, bias = plain.weight + 0.25 * after.outer(before), plain.bias + 0.25 * after
    assert_close(network(x, noise), x @ weight.T + bias)
    assert_close(network(x, 0 * noise), plain(x))


def test_renormalisation_is_by_the_batch_and_then_by_the_running_statistics():
    layer, x = BatchRenorm(1, momentum=0.5, eps=1e-12, warm_up=0), T([[0.0], [2.0], [4.0]])
    assert_close(layer(x), T([[-1.0], [0.0], [1.0]]))
    assert (layer.running_mean.item(), layer.running_var.item()) == (1, 2.5)
    with running_statistics(layer):
        assert_close(acting := layer(x), (x - 1) / 2.5**0.5)
    assert layer.training and layer.passes == 1
    assert_close(layer(x), acting)
    # A batch far from them is corrected by at most 3 times and 5 deviations.
    assert_close(layer(1000 * x), T([[2.0], [5.0], [8.0]]))
    assert layer(x[:1]).isfinite().all()


def test_running_statistics_leave_dropout_on_and_a_frozen_norm_frozen():
    network = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(), nn.BatchNorm1d(2).eval())
    with running_statistics(network):
        assert [x.training for x in network] == [False, True, False]
    assert [x.training for x in network] == [True, True, False]


def test_layer_norms_follow_every_layer_but_the_output():
    add_layer_norms(network := mlp(3, (4, 5), 2, "relu"))
    assert [type(x) for x in network] == [*[nn.Linear, nn.LayerNorm, nn.ReLU] * 2, nn.Linear]
