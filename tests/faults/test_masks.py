"""Row 13: action masks, alone and together with memory and hybrid actions."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

from rlweave.framework import EnvError
from rlweave.framework.tree import map_leaves
from rlweave.middleware import evaluator
from tests.faults.pipelines import GREEDY, ON_POLICY, assert_finite, build, make_policy, on, toys
from tests.faults.toys import counter
from tests.policies.cases import RAW

MASKED = (*ON_POLICY, "ppo_lstm", *GREEDY)
WIDE = 1400
from_either = pytest.mark.parametrize("source", ["info", "observation"])


def the_legal_one(step):
    return 700 + 13 * step


def masked_toys(algorithm, source, none_at=None, **keywords):
    def mask(env):
        return ((np.arange(WIDE) == the_legal_one(env.steps)) & (env.steps != none_at)).astype("i1")

    if source == "info":
        return toys(algorithm, actions=Discrete(WIDE), mask=mask, **keywords)
    return toys(
        algorithm,
        actions=Discrete(WIDE),
        observation_space=Dict(action_mask=MultiBinary(WIDE), x=Box(0, 9, (1,))),
        observe=lambda env: {"action_mask": mask(env), "x": counter(env)},
        **keywords,
    )


@from_either
@on(*MASKED)
@pytest.mark.filterwarnings("ignore:.*leave out random_steps")
def test_row_13_only_the_legal_action_is_ever_taken(algorithm, source):
    """Try: one legal action of 1,400, and none once the episode is over.

    Right: warm-up, exploration, evaluation and `act` all take it, and the losses stay finite.
    """
    env, training = masked_toys(algorithm, source, none_at=3)
    eval_env, evaluating = masked_toys(algorithm, source, none_at=3)
    run = build(algorithm, env, random_steps=6)
    run.task.ctx.collect_kwargs = {"epsilon": 0.5} if algorithm in GREEDY else {}
    run.task.use(evaluator(run.policy, eval_env, episodes=2))
    run.go(2)

    for toy in (*training, *evaluating):
        taken = [action for _, action, _ in toy.log]
        assert len(taken) >= 6
        assert taken == [the_legal_one(step % 3) for step in range(len(taken))]
    obs, info = training[0].reset()
    assert run.policy.act(obs, deterministic=False, **info) == the_legal_one(0)
    assert_finite(run.policy)
    assert all(np.isfinite(x).all() for output in run.outputs for x in output.values())


@from_either
@on(*ON_POLICY, "ppo_lstm")
def test_row_13_the_loss_sees_the_mask(algorithm, source):
    """Try: learn where there is no choice. Right: no entropy, and the actor does not move."""
    run = build(algorithm, masked_toys(algorithm, source)[0])
    before = [weight.clone() for weight in run.policy.actor.parameters()]
    run.go(2)
    assert (run.learned["inference_output"]["log_prob"] == 0).all()
    entropy = "entropy_loss" if algorithm == "pg" else "entropy"
    assert {output[entropy].item() for output in run.outputs} == {0}
    assert all(map(torch.equal, before, run.policy.actor.parameters()))


@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize("double", [True, False])
@from_either
def test_row_13_dqn_targets_use_only_legal_actions(source, double, n_step):
    """Try: Q is the action's number, so illegal ones look best. Right: targets ignore them."""
    env, _ = masked_toys("dqn", source, ending=(False, True))
    critic = torch.nn.Linear(1 + WIDE * (source == "observation"), WIDE)
    with torch.no_grad():
        critic.weight.zero_()
        critic.bias.copy_(torch.arange(WIDE))
    options = {"double": double, "n_step": n_step, "gamma": 0.5, "batch_size": 16}
    run = build("dqn", env, steps=9, critic=critic, **RAW, **options).go(1)

    step = run.batches[0]["episode_step"]
    taken = np.minimum(n_step, 3 - step)
    target = np.where(taken == 2, 1.5, 1) + 0.5**taken * the_legal_one(step + taken)
    np.testing.assert_allclose(run.outputs[0]["priority"], the_legal_one(step) - target)


@pytest.mark.parametrize("step", [0, 2])
@from_either
@on(*MASKED)
def test_row_13_an_empty_mask_in_a_live_state_raises(algorithm, source, step):
    """Try: no legal action while the episode goes on. Right: an error that says where."""
    with pytest.raises(EnvError, match=r"action_mask of environment 0 .* no legal action"):
        build(algorithm, masked_toys(algorithm, source, none_at=step)[0]).go(1)


def test_row_13_masks_memory_and_hybrid_actions_work_together():
    """Try: recurrent PPO must recall a cue to pick a choice and its parameter, under a mask.

    Right: it never takes an illegal choice, replays its own log-probabilities, and learns.
    """

    def observe(env):
        if env.steps == 0:
            env.cue = env.np_random.choice([-1, 1])
        return np.array([env.cue * (env.steps == 0), env.steps], np.float32)

    def mask(env):
        # Choices 0 and 1 answer the cue. One of 2 and 3 is legal, and would pay more if not.
        env.illegal = env.np_random.choice([2, 3])
        return np.arange(4) != env.illegal

    def reward(env, action):
        choice, parameter = action
        answer = float(choice == (env.cue > 0)) - abs(parameter.item() - env.cue / 2)
        return 5.0 * (choice == env.illegal) + answer * (env.steps == 2)

    def make(seed):
        spaces = {"actions": Tuple([Discrete(4), Box(-1, 1, (1,))]), "seed": seed}
        parts = {"observe": observe, "mask": mask, "reward": reward}
        return toys("ppo_lstm", *[{}] * 8, observation_space=Box(-3, 3, (2,)), **spaces, **parts)

    (env, training), (eval_env, evaluating) = make(0), make(1)
    run = build("ppo_lstm", env, batch_size=64, updates=4, learning_rate=0.01).go(50)
    collecting = make_policy("ppo_lstm", env)
    collecting.copy_from(run.policy)
    collecting.refresh_normalizer(env.obs)  # as the next step will
    run.batches.clear()
    run.task.use(evaluator(run.policy, eval_env, episodes=32))
    run.go(1)

    batch = map_leaves(torch.from_numpy, run.batches[0])
    replayed = collecting.assess(batch)[0].log_prob(batch["inference_output"])
    torch.testing.assert_close(replayed, batch["inference_output"]["log_prob"], atol=1e-4, rtol=0)
    assert all(legal[action[0]] for toy in training + evaluating for _, action, legal in toy.log)
    assert run.task.ctx.eval_value > 0.8  # of 1; without memory, at most 0
