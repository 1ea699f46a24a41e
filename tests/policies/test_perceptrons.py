import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from rlweave.policies.nn.perceptrons import ReducedLinear, ThinLinear, mlp, side_by_side

X = torch.linspace(-1, 1, 15).view(5, 3)


def replace_weight(network):
    del network[0].weight
    network[0].weight = torch.ones(32, 3)


CHANGES = {
    "none": lambda network: None,
    "hook": lambda network: network[1].register_forward_hook(lambda _, x, y: y + 1),
    "pre-hook": lambda network: network[2].register_forward_pre_hook(lambda _, x: x[0] * 2),
    "backward hook": lambda network: network[4].register_full_backward_hook(
        lambda _, grads, __: (grads[0] * 2,)
    ),
    "pruned": lambda network: prune.l1_unstructured(network[2], "weight", 0.5),
    "pruned bias": lambda network: prune.l1_unstructured(network[2], "bias", 0.5),
    "parametrised": lambda network: parametrizations.weight_norm(network[2]),
    "plain weight": replace_weight,
    "no bias": lambda network: setattr(network[2], "bias", None),
    "own forward": lambda network: setattr(
        network[4], "forward", lambda x: x[:, : network[4].out_features]
    ),
    "other activation": lambda network: network.__setitem__(1, nn.ELU(0.5)),
    "more layers": lambda network: network.insert(2, nn.LayerNorm(32)),
}


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("rlweave.policies.nn.perceptrons._BATCHES_TWINS", True)


def with_gradients(outputs, *networks):
    weights = [weight for network in networks for weight in network.parameters()]
    loss = sum((k + 1) * output.square().sum() for k, output in enumerate(outputs))
    return [*outputs, *torch.autograd.grad(loss, weights, materialize_grads=True)]


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu", "silu"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("outputs", [1, 2])
def test_the_quick_ways_equal_torchs_whatever_a_user_does_to_a_layer(
    activation, change, outputs, two_threads
):
    torch.manual_seed(0)
    first, second = (mlp(3, [32, 32], outputs, activation) for _ in range(2))
    CHANGES[change](second)
    expected = with_gradients([nn.Sequential(*x)(X) for x in (first, second)], first, second)
    assert_close(with_gradients([first(X), second(X)], first, second), expected, atol=0, rtol=0)
    together = side_by_side(first, second, X)
    assert (together[0].grad_fn is together[1].grad_fn) == (change == "none")
    expected[:2] = [x.squeeze(1) for x in expected[:2]]
    assert_close(with_gradients(together, first, second), expected)


def test_hooks_on_the_whole_network_and_on_all_modules_are_called(two_threads):
    first, second = (mlp(3, [4], 1, "relu") for _ in range(2))
    with second.register_forward_hook(lambda _, x, y: y * 0):
        assert not side_by_side(first, second, X)[1].any()
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        side_by_side(first, second, X)
    assert seen == [*first, first, *second, second]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_torchscript_takes_an_mlp():
    network = mlp(3, [4], 1, "relu")
    assert torch.equal(torch.jit.script(network)(X), network(X))


@pytest.mark.parametrize("kind", [ThinLinear, ReducedLinear])
def test_pickles_of_0_1_0_find_their_layers(kind):
    assert pickle.loads(f"crlweave.policies.nn.networks\n{kind.__name__}\n.".encode()) is kind
