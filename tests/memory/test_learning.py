"""A cue from eight steps before is learned by each algorithm with a memory, and by none without."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from rlweave import OnlineRLContext, Task, repeat
from rlweave.data import dataset_from_arrays
from rlweave.middleware import data_fetcher, trainer
from rlweave.policies import BCPolicy, DQNPolicy, PPOPolicy, SACPolicy, TD3Policy
from rlweave.testing import CheckError, Memory, check_policy
from rlweave.testing.readings import read_actions


class LongMemory(Memory):
    length = 9


class Peak(nn.Module):
    """A user's own memory, with no `unroll`: the most that each feature has been."""

    state_size = 8

    def __init__(self, inputs):
        super().__init__()
        self.read = nn.Linear(inputs, 8)

    def forward(self, x, state):
        state = torch.maximum(state, self.read(x))
        return state, state


ONLINE = {
    "dqn": (DQNPolicy, "discrete"),
    "ppo": (PPOPolicy, "discrete"),
    "sac": (SACPolicy, "box"),
    "td3": (TD3Policy, "box"),
}
MEMORIES = {"lstm": {"lstm_size": 16}, "gru": {"gru_size": 16}, "own": {"memory": Peak}}
QUICK = {("dqn", "lstm"), ("ppo", "gru"), ("sac", "own"), ("td3", "own")}


def learn(name, updates, **memory):
    kind, actions = ONLINE[name]
    make = partial(kind, hidden_sizes=(32,), learning_rate=3e-3, gamma=0.8, **memory)
    return check_policy(make, actions=actions, probes=[LongMemory], max_train_iters=updates)


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        pytest.param(name, memory, marks=[] if (name, memory) in QUICK else pytest.mark.slow)
        for name in ONLINE
        for memory in MEMORIES
    ],
)
def test_a_memory_learns_the_cue(name, memory):
    assert learn(name, 3000, **MEMORIES[memory]).passed


@pytest.mark.parametrize("name", ONLINE)
def test_without_one_the_cue_is_not_learned(name):
    with pytest.raises(CheckError, match="cannot remember an earlier observation"):
        learn(name, 400)


@pytest.mark.parametrize("memory", [*MEMORIES, None])
def test_a_clone_learns_the_cue_only_with_a_memory(memory):
    probe, rows = LongMemory(), []
    for cue in probe.cues:
        for step in range(probe.length):
            obs, after = (np.float32([cue * (k == 0), k / 9]) for k in (step, step + 1))
            rows.append((obs, probe.best_action(cue) if step == 8 else 1, 0.0, after, step == 8))
    probe.observation = lambda cue, step: np.float32([cue * (step == 0), step / 9])
    names, spaces = ("obs", "action", "reward", "next_obs", "terminated"), ("observation", "action")
    spaces = {f"{x}_space": getattr(probe, f"{x}_space") for x in spaces}
    dataset = dataset_from_arrays(
        **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)), **spaces
    )
    policy = BCPolicy(
        *spaces.values(), hidden_sizes=(32,), learning_rate=1e-2, **MEMORIES.get(memory, {})
    )
    fetch = data_fetcher(dataset, 16, **{"sequence_length": 3, "burn_in": 8} if memory else {})
    Task(OnlineRLContext()).use(repeat(fetch, trainer(policy), times=500)).run(max_iterations=1)
    assert read_actions(policy, probe).is_right == bool(memory)
