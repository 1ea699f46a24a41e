"""The stock recipes learn the known answers of the probe worlds."""

import numpy as np
import pytest
import torch

from rlweave.framework.tree import map_leaves
from rlweave.recipes import RECIPES, preset_config
from rlweave.testing import WORLD_PROBES, Credit

GAMMA = 0.8
SHARED = {"num_envs": 8, "max_env_steps": 2_400, "decay_env_steps": 2_400, "eval_env_steps": None}
PPO = {"collect_steps": 12, "epochs": 4, "batch_size": 192}
OFF_POLICY = {"collect_steps": 3, "updates": 3, "batch_size": 64, "random_steps": 48, "n_step": 2}
DQN = OFF_POLICY | {"policy": {"target_period": 5}}
SETTINGS = {"ppo": PPO, "mappo": PPO, "dqn": DQN}
APART = {"first": "agent_0", "second": "agent_1"}


def parallel_env(probe):
    return next(kind for kind in WORLD_PROBES if kind.__name__ == probe)()


def trained(recipe, probe, folder, **changes):
    config = preset_config(recipe, f"pettingzoo/{__name__}").merged(SHARED).merged(SETTINGS[recipe])
    policy = {"gamma": GAMMA, "hidden_sizes": (16,), "learning_rate": 0.02}
    config = config.merged({"env_kwargs": {"probe": probe.__name__}, "policy": policy, **changes})
    with RECIPES[recipe].build(config, folder) as task:
        task.run(**config.limits())
    return task.objects["policy"], config


def values_of(team, env):
    """By agent and step, what its group's policy makes of the observation."""
    found, agents = {}, [(k, x) for k, group in team.groups.items() for x in group.agents]
    for _ in range(100):
        obs = env.obs
        step = env.step(env.random_action())
        for row in np.flatnonzero(step.transition["valid"]):
            name, agent = agents[row]
            rows = map_leaves(torch.tensor, obs[name] if len(team) > 1 else obs)
            if hasattr(policy := team[name], "values"):
                flags = torch.zeros(len(team.groups[name].agents))
                values = policy.values({"obs": rows, "next_obs": rows, "reward": flags})[0]
            else:
                values = policy.q_values(rows).mean(1)
            place = team.groups[name].agents.index(agent)
            own = rows["observation"] if isinstance(rows, dict) else rows
            found[agent, own[place, 2:].argmax().item()] = values[place].item()
    return found


@pytest.mark.parametrize("probe", WORLD_PROBES)
@pytest.mark.parametrize(
    ("recipe", "groups"),
    [
        ("mappo", {}),
        pytest.param("dqn", APART, marks=pytest.mark.slow),
        pytest.param("ppo", {}, marks=pytest.mark.slow),
        pytest.param("ppo", APART, marks=pytest.mark.slow),
        pytest.param("dqn", {}, marks=pytest.mark.slow),
    ],
)
def test_a_recipe_learns_a_probes_answer(recipe, groups, probe, tmp_path):
    team, config = trained(recipe, probe, tmp_path, groups=groups)
    if probe.best_actions:
        assert team.act(probe().reset()[0]) == probe.best_actions
    else:
        assert values_of(team, config.make_env(1)) == pytest.approx(probe().values(GAMMA), abs=0.1)


def test_a_team_reward_teaches_what_is_best_for_the_team(tmp_path):
    team, _ = trained("ppo", Credit, tmp_path, team_reward="all", max_env_steps=960)
    assert team.act(Credit().reset()[0]) == {"agent_0": 1, "agent_1": 0}


def test_the_answers_are_those_worked_out_by_hand():
    leaving, joining, truncation, credit = (kind().values(0.5) for kind in WORLD_PROBES)
    assert leaving == {
        ("agent_0", 0): 1,
        ("agent_1", 0): -0.25,
        ("agent_1", 1): -0.5,
        ("agent_1", 2): -1,
    }
    assert joining == {
        ("agent_0", 0): -0.5,
        ("agent_0", 1): -1,
        ("agent_1", 1): 0.5,
        ("agent_1", 2): 1,
    }
    assert (truncation["agent_0", 0], credit) == (0.5, {})
