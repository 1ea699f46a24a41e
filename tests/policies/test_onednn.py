import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from rlweave.framework.batch import as_dict
from rlweave.policies.accel import onednn
from rlweave.policies.accel.lowering import lower
from rlweave.policies.nn.perceptrons import mlp
from tests.policies.cases import KINDS, make_batch, make_policy
from tests.policies.test_perceptrons import CHANGES, X, with_gradients

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def small_layers_count_as_large(monkeypatch):
    torch.manual_seed(0)
    for name, value in {"IS_QUICKER": True, "_LEAST_WIDTH": 4, "_LEAST_TERMS": 1}.items():
        monkeypatch.setattr(onednn, name, value)


def is_one_step(output):
    return "Perceptron" in output.grad_fn.name()


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu"])
@pytest.mark.parametrize("change", CHANGES)
def test_it_equals_torchs_whatever_a_user_does_to_a_layer(activation, change):
    network = mlp(3, [32, 32], 2, activation)
    CHANGES[change](network)
    assert is_one_step(network(X)) == (change == "none" and activation != "elu")
    expected = with_gradients([nn.Sequential(*network)(X)], network)
    assert_close(with_gradients([network(X)], network), expected)
    with torch.no_grad():
        assert_close(network(X), expected[0])


def gradient_penalty(network, x):
    (slope,) = torch.autograd.grad(network(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *network.parameters()])


def one_at_a_time(network, x):
    loss = network(x * 2).square().sum()
    return [torch.autograd.grad(loss, p, retain_graph=True) for p in (x, *network.parameters())]


def accumulated(network, x):
    network.zero_grad()
    next(network.parameters()).requires_grad_(False)
    network(x.detach()).relu_().sum().backward()
    return [p.grad for p in network.parameters()]


def forward_mode(network, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(network(forward_ad.make_dual(x, x))).tangent


USES = {
    "second derivative": gradient_penalty,
    "one at a time": one_at_a_time,
    "accumulated": accumulated,
    "forward mode": forward_mode,
    "jacobian": lambda network, x: torch.autograd.functional.jacobian(network, x, vectorize=True),
    "transformed": lambda network, x: torch.func.jacrev(network)(x),
    "autocast": lambda network, x: torch.autocast("cpu")(network)(x),
    "sequences": lambda network, x: network(x.expand(2, -1, -1)),
    "one row": lambda network, x: network(x[0]),
    "float64": lambda network, x: network.double()(x.double()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("sizes", [(3, [32, 8], 1), (6, [40], 6), (1, [5, 7, 6], 2)], ids=str)
@pytest.mark.parametrize("use", USES)
def test_every_use_of_autograd_gives_what_torchs_layers_give(use, sizes, activation):
    network, x = mlp(*sizes, activation), torch.randn(9, sizes[0], requires_grad=True)
    assert is_one_step(network(x))
    assert_close(USES[use](network, x), USES[use](nn.Sequential(*network), x))


def test_torchs_switch_turns_it_off(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not is_one_step(mlp(3, [32, 32], 2, "relu")(X))


@pytest.mark.parametrize("name", KINDS)
def test_a_policy_learns_and_acts_as_without_it(name, monkeypatch):
    results, batch = [], make_batch(name)
    for is_on in (True, False):
        monkeypatch.setattr(onednn, "IS_QUICKER", is_on)
        policy = make_policy(name, hidden_sizes=(8, 8))
        outputs = [as_dict(policy.learn(batch)) for _ in range(3)]
        results.append([outputs, policy.state_dict(), policy.act(batch.obs[0].numpy())])
    assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("least_terms", [1, 2**23])
def test_acting_is_still_recorded(monkeypatch, least_terms):
    monkeypatch.setattr(onednn, "_LEAST_TERMS", least_terms)
    network = mlp(3, [32, 32], 2, "relu")
    (got,) = lower(lambda x: (network(x),), [X * 0]).run(X.numpy(force=True))
    assert_close(torch.from_numpy(got), nn.Sequential(*network)(X))
