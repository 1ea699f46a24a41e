"""Draws a combination of features, and the tasks that it may be trained on.

As a program, it trains the runs of one draw, alone or as one of several learners.
"""

import json
import random
import sys
import warnings
from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO

import gymnasium as gym
import torch

from rlweave.cli import main
from rlweave.framework import RlweaveWarning
from rlweave.recipes import RECIPES
from tests.agents.worlds import Bazaar
from tests.runs import tiny_config, train_arguments
from tests.tensor import packages

HERE = "tests.cluster.combinations"
DISCRETE, ANY = (
    ("dqn", "rainbow", "pqn"),
    ("pg", "ppo", "mappo", "ppo-rnd", "trex", "bc", "iql", "distill"),
)
SPECIAL = ("sac-her", "hyar", "coadapt")  # each needs a task of its own kind
FROM_DATA = ("trex", "trex-sac", "bc", "iql", "td3-bc")
SIMULATORS = ("isaac_lab", "Mjlab", "RslRlWrapper", "ManiSkill", "Playground", "VecEnv")
KINDS = ("separate", "dict", "workers", "native", "tensor", "simulator", "simulator", "world")
WRAPPERS = (
    "NormalizeObservation",
    "NormalizeReward",
    "FrameStackObservation(2)",
    "RescaleAction(0, 1)",
)


class Legacy(Bazaar):
    """A buyer is still paid after it has left."""

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        return obs, {"buyer_0": 0.5} | rewards, *rest


parallel_env = Legacy


def simulator(num_envs, seed, package, discrete):
    """One of the fakes, with rewards that depend on the action and on chance."""
    made = getattr(packages, package)(num_envs, lengths=(6, 9))
    if discrete:
        getattr(made, "unwrapped", made).single_action_space = gym.spaces.Discrete(2)
    step = made.step

    def paying(action):
        bonus = action.reshape(num_envs).tanh() + torch.rand(num_envs)
        obs, reward, *rest = step(action.float())
        return obs, reward * bonus, *rest

    made.step = paying
    return made


@dataclass
class Draw:
    recipe: str
    kind: str
    learners: int
    starts_from_a_run: bool
    settings: dict

    def config(self, **changes):
        settings = dict(self.settings)
        config = tiny_config(self.recipe, settings.pop("env"), **settings)
        return config.merged(changes)


WITH_MEMORY = (
    "ppo",
    "dqn",
    "sac",
    "td3",
    "rainbow",
    "tqc",
    "mappo",
    "ppo-rnd",
    "bc",
    "iql",
    "distill",
)


def draw(number):
    """From 300 on, a draw has a memory or a turn-based game, or both."""
    if number < 300:
        return _draw(number, [*RECIPES, "ppo", "ppo", "ppo", "sac", "dqn", "mappo"])
    rng, is_game = random.Random(-number), number % 2
    drawn = _draw(
        number,
        ["ppo", "ppo", "dqn", "sac", "rainbow", "distill"] if is_game else WITH_MEMORY,
        is_game,
    )
    if not is_game or rng.random() < 0.3:
        shown = {name: rng.random() < 0.5 for name in ("last_action", "last_reward")}
        drawn.settings["policy"] = {rng.choice(["lstm_size", "gru_size"]): 3, **shown}
    if is_game or drawn.kind == "world":
        drawn.settings["self_play"] = rng.random() < 0.7
    return drawn


def _draw(number, recipes, is_game=False):
    rng = random.Random(number)
    recipe = rng.choice(recipes)
    discrete = recipe in DISCRETE or (recipe in ANY and rng.random() < 0.5)
    kind = "own" if recipe in SPECIAL else "world" if recipe == "mappo" else rng.choice(KINDS)
    kind = rng.choice(KINDS[:3]) if recipe in FROM_DATA else kind
    kind = "game" if is_game else kind
    settings, parameter = _task(kind, recipe, discrete, rng)
    settings |= {"seed": number, "eval_episodes": 2 if kind == "simulator" else rng.choice([2, 3])}
    settings |= {"eval_envs": 2, f"eval_{RECIPES[recipe].config.unit}": rng.choice([20, 50])}
    if recipe.startswith("trex"):
        settings["eval_env_steps"] = 20  # so that the last policy is scored
    if rng.random() < (0.05 if kind in ("tensor", "simulator", "world", "game") else 0.4):
        settings["wrappers"] = [rng.choice(WRAPPERS[: 2 if recipe in FROM_DATA else 4 - discrete])]
    if RECIPES[recipe].config.unit == "env_steps" and rng.random() < 0.4 and parameter:
        pace = rng.choice([{"curriculum_env_steps": 900}, {"curriculum_score": -1e9}])
        settings |= {"curriculum": {parameter: [3.0, 5.0]}, **pace}
    if (mode := rng.random()) < 0.5 and kind in ("tensor", "simulator"):
        settings["eval_in_place"] = True
    elif mode > 0.9 and RECIPES[recipe].config._runs_on_ray:
        settings["remote_eval"] = True
    return Draw(recipe, kind, 1 + (rng.random() < 0.12), rng.random() < 0.3, settings)


def _task(kind, recipe, discrete, rng):
    """The settings of an environment, and a parameter of it."""
    if kind == "own":
        return {"env": RECIPES[recipe].example_env}, None
    if kind == "world":
        settings = {"env_kwargs": {"boxes": not discrete}, "agent_index": rng.random() < 0.3}
        settings |= {"team_reward": rng.choice([None, None, "all"])}
        return {"env": f"pettingzoo/{HERE}", **settings}, "price"
    if kind == "game":
        settings = {"env_kwargs": {"boxes": not discrete}, "agent_index": rng.random() < 0.3}
        settings |= {
            "groups": rng.choice([{}, {"first": "a"}]),
            "env_workers": int(rng.random() < 0.1),
        }
        return {"env": "pettingzoo/tests.agents.games", **settings}, "stake"
    if kind in ("native", "tensor"):
        env, parameter = ("CartPole-v1", "gravity") if discrete else ("Pendulum-v1", "g")
        return {"env": env, "vector": kind, "env_kwargs": {"max_episode_steps": 12}}, parameter
    if kind == "simulator":
        package = rng.choice(["isaac_lab", "Mjlab", "ManiSkill"] if discrete else SIMULATORS)
        settings = {"env_kwargs": {"package": package, "discrete": discrete}, "action_bound": 1.0}
        return {"env": f"{HERE}:simulator", "vector": "tensor", **settings}, "pay"
    env = f"tests.cluster.wander:Wander{'Discrete' * discrete}{'Dict' * (kind == 'dict')}-v0"
    return {"env": env, "env_workers": int(kind == "workers")}, "pay"


def commands(drawn, folder):
    """They train a run without a break, and one that is resumed half-way."""
    unit = RECIPES[drawn.recipe].config.unit
    total = (400 if unit == "env_steps" else 60) * (drawn.learners if unit == "env_steps" else 1)
    more, found = {}, []
    total *= 2 if drawn.recipe == "coadapt" else 1
    if drawn.starts_from_a_run:
        source = drawn.config(seed=99, remote_eval=False, **{f"max_{unit}": total // 2})
        found.append(train_arguments(source, folder / "source"))
        more["init_from"] = str(folder / "source")
    for name, limit in (("whole", total), ("cut", total // 2)):
        found.append(train_arguments(drawn.config(**more, **{f"max_{unit}": limit}), folder / name))
    found.append(["resume", str(folder / "cut"), f"--max-{unit.replace('_', '-')}", str(total)])
    return [[*command, "--trust-code"] for command in found]


def run(commands):
    """The last one's exit code, what it printed, and all the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RlweaveWarning)
        for command in commands:
            with redirect_stderr(said := StringIO()):
                if code := main(command):
                    break
    return code, said.getvalue(), [str(each.message) for each in caught]


if __name__ == "__main__":
    sys.modules["jax"] = packages.JAX
    print("\n" + json.dumps(run(json.loads(sys.argv[1]))))
