"""For the same weights, a memory is in the same state in an update as it was in acting."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import ConfigError
from rlweave.framework.batch import as_arrays, as_dict
from rlweave.middleware import collector, data_fetcher, data_pusher, epochs, gae_estimator, trainer
from rlweave.policies import BCPolicy, DQNPolicy, PPOPolicy, SACPolicy, TD3Policy
from rlweave.policies.core.memory import as_rows, with_histories
from rlweave.policies.nn.cells import GRU, LSTM, unrolled
from rlweave.policies.nn.history import History
from rlweave.recipes import RECIPES
from tests.cli.conftest import cli  # noqa: F401
from tests.forks import fork, tiny_flags  # noqa: F401
from tests.memory.test_learning import Peak
from tests.policies.test_export import session_of
from tests.runs import assert_same_run, differences, logged, tiny_config, train

SHOWN = {"last_action": True, "last_reward": True}
MEMORIES = [{"lstm_size": 5, **SHOWN}, {"gru_size": 5}, {"memory": Peak, "last_action": True}]


def built(kind, vector, memory):
    name = "CartPole-v1" if kind is DQNPolicy else "Pendulum-v1"
    env = make_env(name, 3, vector=vector, env_kwargs={"max_episode_steps": 7})
    options = {"hidden_sizes": (8,), "learning_rate": 0.0, "normalize_observations": False}
    return kind(env.observation_space, env.action_space, **options, **memory), env


def outputs_of(policy, call):
    """What the acting memory hands on to the network that follows it."""
    found, recalled = [], History.recalled
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(
            History, "recalled", lambda *x, **k: found.append(recalled(*x, **k)) or found[-1]
        )
        call()
    return found[0]


@pytest.mark.parametrize("memory", MEMORIES, ids=["lstm", "gru", "own"])
@pytest.mark.parametrize("vector", ["separate", "tensor"])
@pytest.mark.parametrize("kind", [DQNPolicy, SACPolicy, TD3Policy, BCPolicy])
def test_a_replayed_state_is_that_of_playing_the_episode_again(kind, vector, memory):
    def pipeline():
        (policy, env), buffer = built(kind, vector, memory), ReplayBuffer(80)
        return policy, Task(OnlineRLContext()).use(
            collector(policy, env, steps=5, random_steps=50),
            data_pusher(buffer),
            data_fetcher(buffer, 40, min_size=1, sequence_length=3, burn_in=1),
        )

    (_, first), (policy, second), rollouts = pipeline(), pipeline(), []
    for k, task in enumerate([first] * 4 + [second] * 3):
        if k == 4:  # in the middle of the episodes
            second.load_state_dict(copy.deepcopy(first.state_dict()))
        rollouts.append(copy.deepcopy(as_arrays(task.run(max_iterations=k + 1).trajectories)))
    steps = {x: np.concatenate([r[x] for r in rollouts]) for x in ("obs", "next_obs", "action")}
    steps |= {x: np.concatenate([r[x] for r in rollouts]) for x in ("reward", "episode_id")}
    wanted = {}
    for episode in np.unique(steps["episode_id"]):
        own, last = {k: x[steps["episode_id"] == episode] for k, x in steps.items()}, {}
        policy.reset()
        for t, obs in enumerate([*own["obs"], own["next_obs"][-1]]):
            wanted[episode, t] = outputs_of(policy, lambda: policy.act(obs, **last))[0]  # noqa: B023
            t = min(t, len(own["obs"]) - 1)
            last = {"last_action": own["action"][t], "last_reward": own["reward"][t]}
    rows = with_histories(as_rows(policy, as_dict(second.ctx.train_data)))
    places = [*zip(rows["episode_id"].tolist(), rows["episode_step"].tolist(), strict=True)]
    assert len({episode for episode, _ in places}) > 6
    for ahead, field in enumerate(["obs", "next_obs"]):
        if kind is BCPolicy:
            got = outputs_of(policy, lambda: policy.assess({"obs": rows[field]}))  # noqa: B023
        else:
            acting = policy.critic if kind is DQNPolicy else policy.actor
            got = outputs_of(policy, lambda: acting(policy.prepare(rows[field])))  # noqa: B023
        assert_close(got, torch.stack([wanted[x, t + ahead] for x, t in places]))


@pytest.mark.parametrize("memory", MEMORIES, ids=["lstm", "gru", "own"])
@pytest.mark.parametrize("vector", ["separate", "tensor"])
def test_ppo_finds_the_probabilities_that_it_acted_with(vector, memory):
    def pipeline():
        policy, env = built(PPOPolicy, vector, memory)
        with torch.no_grad():
            for weight in policy.actor.parameters():  # so that the memory matters
                weight.copy_(torch.linspace(-1, 1, weight.numel()).view_as(weight))
        update = epochs(trainer(policy), times=1, batch_size=24, sequence_length=4)
        return Task(OnlineRLContext()).use(
            collector(policy, env, steps=8), gae_estimator(policy), update
        )

    first, second = pipeline(), pipeline()
    assert first.run(max_iterations=2).train_output.approx_kl < 1e-7
    second.load_state_dict(first.state_dict())
    assert second.run(max_iterations=3).train_output.approx_kl < 1e-7


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_a_whole_sequence_at_once_equals_its_steps_and_their_gradients(kind):
    torch.manual_seed(0)
    cell, x = kind(3, 4), torch.randn(2, 6, 3)
    nn.init.normal_(cell.from_input.bias)
    state = torch.randn(2, cell.state_size)
    whole = unrolled(cell, x, state)
    cell.register_forward_hook(lambda *_: None)  # so that it is called for each step
    stepped = unrolled(cell, x, state)
    assert_close(whole, stepped)
    assert_close(
        *(torch.autograd.grad(y.square().sum(), [*cell.parameters()]) for y in (whole, stepped))
    )


@pytest.mark.parametrize("recipe", ["dqn", "sac", "ppo", "bc"])
def test_a_run_resumes_exactly_and_its_export_remembers_as_act_does(recipe, cli, tmp_path):  # noqa: F811
    config = tiny_config(recipe, policy={"gru_size": 4, **SHOWN})
    limit, total = f"max_{config.unit}", 300 if config.unit == "env_steps" else 30
    whole = train(config.merged({limit: total}), tmp_path / "whole")
    cut = train(config.merged({limit: total // 2}), tmp_path / "cut")
    cli("resume", cut, f"--{limit.replace('_', '-')}", total)
    assert_same_run(whole, cut)
    cli("export", whole)
    policy, session = load_policy(whole), session_of(whole / "policy.onnx")
    state = np.zeros((1, policy.state_size), np.float32)
    policy.observation_space.seed(0)
    for reward in np.float32([0, 2, -1, 3]):
        obs = policy.observation_space.sample().clip(-1, 1)
        action, state = session.run(
            None, {"obs": obs[None], "last_reward": reward[None], "state": state}
        )
        np.testing.assert_allclose(action[0], policy.act(obs, last_reward=reward), atol=1e-5)
        np.testing.assert_allclose(state[:, :4], policy._acting["act"].state[:, :4], atol=1e-5)


def test_a_fork_of_sac_has_a_memory_with_its_update_unchanged(cli, fork, tmp_path):  # noqa: F811
    settings = {"policy": {"lstm_size": 4, **SHOWN}, "max_env_steps": 150}
    name = fork("sac")
    cli("train", f"{name}:recipe", *tiny_flags(name, "sac", **settings), "--run-dir", "forked")
    stock, forked = (
        load_policy(train(tiny_config("sac", **settings), tmp_path / "stock")),
        load_policy("forked", trust_code=True),
    )
    assert forked.state_size == 10 and type(forked) is not SACPolicy
    assert not differences(stock.weights(), forked.weights())


WITHOUT = {"pg", "pqn", "crossq", "sac-her", "td3-vae", "hyar", "coadapt", "safe-sac"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_learns_with_a_memory_or_refuses_it_by_name(recipe, tmp_path):
    def run():
        config = tiny_config(recipe, policy={"lstm_size": 3, **SHOWN})
        with RECIPES[recipe].build(config, tmp_path) as task:
            return task.run(max_train_iters=2)

    if recipe in WITHOUT:
        with pytest.raises(ConfigError, match="takes no memory"):
            run()
    else:
        assert run().train_iter >= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lstm_size": 2, "gru_size": 2}, "lstm_size and gru_size each give a memory"),
        ({"last_action": True}, "give lstm_size too"),
        ({"memory": nn.Linear(3, 3)}, "a module with a state_size"),
        ({"memory": nn.GRUCell(77, 3)}, r"for x \[batch, \d+\]"),
    ],
)
def test_a_memory_that_cannot_work_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        built(SACPolicy, "separate", options)


def test_single_transitions_are_refused_and_so_is_a_missing_reward():
    (policy, env), buffer = built(SACPolicy, "separate", MEMORIES[0]), ReplayBuffer(50)
    steps = collector(policy, env, steps=4), data_pusher(buffer), data_fetcher(buffer, 4)
    with pytest.raises(ConfigError, match="give data_fetcher a sequence_length"):
        Task(OnlineRLContext()).use(*steps, trainer(policy)).run(max_iterations=1)
    policy.act(obs := np.zeros(3, np.float32))
    with pytest.raises(ConfigError, match="last_reward"):
        policy.act(obs)


def test_a_fork_that_gives_its_policy_a_memory_learns_from_sequences(fork, cli):  # noqa: F811
    file = Path(f"{(name := fork('dqn'))}.py")
    old, text = "**config.policy_keywords()", file.read_text()
    assert text.count(old) == 1
    file.write_text(text.replace(old, f"memory=lambda n: torch.nn.GRUCell(n, 4), {old}"))
    flags = "--env", "CartPole-v1", "--max-env-steps", 90, "--random-steps", 64
    flags += "--sequence-length", 5, "--sequences", 3, "--updates", 1
    assert "sequence_length=5" in cli("describe", f"{name}:recipe", *flags).out
    cli("train", f"{name}:recipe", *flags, "--run-dir", "run")
    assert logged(Path("run"))[-1]["train_iter"] > 0
