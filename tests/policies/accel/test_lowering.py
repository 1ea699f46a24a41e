"""The NumPy form of acting is the torch form."""

import random
import types

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn
from torch.testing import assert_close

from rlweave.framework.batch import as_arrays, as_batch, as_dict
from rlweave.framework.tree import map_leaves
from rlweave.policies import DQNPolicy, PGPolicy, PPOPolicy, SACPolicy, TD3Policy
from rlweave.policies.accel.lowering import record

MIXED = Dict(a=Box(-9, 9, (2, 3)), b=Discrete(4, start=-1), c=MultiDiscrete([2, 3]))
MIXED["d"] = Tuple([MultiBinary(3), Box(0, 9, (), np.int32)])
HYBRID = Tuple([MultiDiscrete([2, 3], start=[-1, 4]), Box(-np.inf, 3, (2,))])
PUSH = Box(np.float32([0, -100]), np.float32([1, 50]))


def lower(function, inputs):
    return record(function, inputs)[1]


@pytest.mark.parametrize(
    ("kind", "actions", "options"),
    [
        (PGPolicy, Discrete(3), {"activation": "elu"}),
        (PPOPolicy, HYBRID, {"lstm_size": 5, "normalize_observations": True}),
        (DQNPolicy, Discrete(5, start=2), {"dueling": True}),
        (TD3Policy, PUSH, {"activation": "silu"}),
        (TD3Policy, Box(-3, 1, (2, 2)), {}),
        (SACPolicy, PUSH, {"normalize_observations": True}),
    ],
)
def test_the_recording_holds_for_other_inputs_and_later_weights(kind, actions, options):
    policy, rng = kind(MIXED, actions, hidden_sizes=(8,), **options), np.random.default_rng(0)

    def inputs():
        mask = torch.from_numpy(rng.random((7, policy.layout.logits)) < 0.8)
        mask[:, ::2] = True
        return (
            as_dict(as_batch(policy.observations.sample(rng, 7, None))),
            policy.normal(7, policy.noise_size),
            mask if policy.layout.logits else None,
            policy.normal(7, policy.state_size) if policy.state_size else None,
        )

    lowered = lower(policy.choose, inputs())
    with torch.no_grad():
        for weight in policy.parameters():
            weight.add_(policy.normal(*weight.shape) * 0.1) if weight.dim() else None
        given = inputs()
        expected = policy.choose(*given)
    got = lowered.run(*[x if x is None else as_arrays(x) for x in given])
    got = [x if x is None else map_leaves(torch.from_numpy, x) for x in got]
    assert_close(got, list(expected), atol=1e-4, rtol=1e-5)


def test_a_computed_index_is_computed_again_at_each_call():
    table = torch.tensor([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])

    def select(x):
        return table.index_select(0, x.argmax(1)), (x >= 1.0) & (x < 2.0)

    def subscript(x):
        return (table[x.argmax(1)],)

    first, later = torch.eye(3)[:2], np.float32([[0, 1, 2], [1, 0, 0]])
    rows, between = lower(select, [first]).run(later)
    assert between.tolist() == [[False, True, False], [True, False, False]]
    for got in (rows, lower(subscript, [first]).run(later)[0]):
        assert got.tolist() == [[4, 5], [0, 1]]


class Mixed(nn.Module):
    """Written as users write, with many of torch's spellings."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.batch = nn.Linear(3, 8), nn.LayerNorm(8), nn.BatchNorm1d(8)
        kinds = nn.GELU(), nn.GELU("tanh"), nn.Mish(), nn.Softplus(), nn.Dropout(), nn.Sigmoid()
        self.layers = nn.ModuleList([*kinds, nn.LeakyReLU(0.2, True), nn.ELU(0.5, True)])
        self.batch.running_mean += 0.5

    def forward(self, x):
        x = self.batch(self.norm(self.first(x)))
        for layer in self.layers:
            x = x + layer(2 * x - 1) / np.sqrt(2)
        one, other = x.view(x.size(0), -1).chunk(2, dim=-1)
        pair = [torch.sin(one).clamp(min=-0.5), (1 - other.abs()).softmax(dim=1) ** 2]
        return [torch.relu(torch.cat(pair, dim=-1)) + x.mean(dim=-1, keepdim=True)]


def test_a_users_module_is_recorded_too():
    torch.manual_seed(0)
    module, (first, later) = Mixed().eval(), torch.randn(2, 5, 3)
    recording = lower(module, [first])
    assert_close(
        torch.from_numpy(recording.run(later.numpy())[0]), module(later)[0], atol=1e-5, rtol=1e-5
    )


GAIN = 1.0


def helper(x):
    return x * GAIN


class Reader(nn.Module):
    scale = 1.0

    def __init__(self, box):
        super().__init__()
        self.settings, self.table = types.SimpleNamespace(shift=0.0, unread=0), {"k": [1.0]}
        self.boxed = lambda x: x * box[0]

    def forward(self, x):
        return [self.boxed(helper(x)) * self.scale * self.table["k"][0] + self.settings.shift]


@pytest.mark.parametrize(
    "change",
    [
        lambda m, box, patch: patch.setitem(globals(), "GAIN", 2.0),
        lambda m, box, patch: patch.setitem(globals(), "helper", lambda x: x),
        lambda m, box, patch: patch.setattr(Reader, "scale", 2.0),
        lambda m, box, patch: patch.setattr(Reader, "forward", lambda self, x: [x]),
        lambda m, box, patch: setattr(m, "scale", 2.0),
        lambda m, box, patch: setattr(m.settings, "shift", 2.0),
        lambda m, box, patch: m.table["k"].insert(0, 2.0),
        lambda m, box, patch: box.insert(0, 2.0),
    ],
)
def test_a_recording_ends_with_any_python_state_that_it_read(change, monkeypatch):
    module = Reader(box := [1.0])
    recording = lower(module, [torch.ones(1)])
    module.settings.unread += 1
    assert recording.watch.holds()
    change(module, box, monkeypatch)
    assert not recording.watch.holds()


def test_a_recording_ends_with_a_hook_on_all_modules():
    recording = lower(Reader([1.0]), [torch.ones(1)])
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not recording.watch.holds()


def test_what_no_recording_could_repeat_is_not_recorded_and_runs_once(capsys):
    seen, counts, array = [], {"calls": 0}, np.ones(1)

    def count(x):
        counts["calls"] += 1
        return [x + 1]

    def edit_a_view(x):
        y = x - 2
        torch.relu_(y[:1])
        return [y]

    for function in (
        count,
        edit_a_view,
        lambda x: seen.append(1) or [x + 1],
        lambda x: print("acting") or [x + 1],
        lambda x: [x * random.random()],
        lambda x: [x * np.random.rand()],
        lambda x: [x * float(array[0])],
        lambda x: [x + torch.rand_like(x)],
        lambda x: [x + 1 if x.sum(0) > 0 else x],
        lambda x: [nn.functional.dropout(x + 1)],
    ):
        assert lower(function, [torch.ones(2)]) is None
    assert (seen, counts, capsys.readouterr().out) == ([1], {"calls": 1}, "acting\n")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_recording_is_right_or_there_is_none():
    table, scripted = torch.arange(6.0).view(2, 3), torch.neg
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
        scripted = torch.jit.trace(scripted, table)
    recorded = (lambda x: x.float().where(x > 1, table), lambda x: x / 255)
    others = (
        lambda x: scripted(x.float()) + 1,
        lambda x: torch.Tensor(x.float()) + 1,
        lambda x: x + table[[0, 1]],
        lambda x: x * float(len(x[x > 1])),
        lambda x: torch.vmap(torch.sin)(x.float()),
    )
    first, later = torch.zeros(2, 3, dtype=torch.uint8), table.to(torch.uint8)
    for function in (*recorded, *others):
        recording = lower(lambda x, function=function: [function(x)], [first])
        assert recording or function in others
        if recording:
            assert_close(torch.from_numpy(recording.run(later.numpy())[0]), function(later))
