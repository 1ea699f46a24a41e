"""`ppo` and `mappo` on mpe2, beside random play and Stable-Baselines3 with SuperSuit.

Needs the `pettingzoo` and `bench` extras. Stop it at any time, and the same command goes on.
Every contender is scored on the same episodes. Speed is in steps of worlds a second of CPU time.
"""

import argparse
import fnmatch
import json
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from rlweave import OnlineRLContext, load_policy, tune_process
from rlweave.middleware import evaluator
from rlweave.policies import Team
from rlweave.recipes import RECIPES, PPOConfig, preset_config

EPISODES, EVAL_SEED = 200, 2_000_000  # those of `rlweave eval --episodes 200`
SPREAD, LISTENER = "simple_spread_v4", "simple_speaker_listener_v4"
CELLS = [
    *((SPREAD, name) for name in ("random", "ppo", "mappo", "sb3", "sb3-told")),
    *((LISTENER, name) for name in ("random", "ppo", "mappo")),
]
NAMES = {
    "random": "random play",
    "sb3": "Stable-Baselines3",
    "sb3-told": "Stable-Baselines3, told of time limits",
}


def train_ours(recipe: str, config: PPOConfig, folder: Path) -> tuple[Any, float | None]:
    """The policy and the speed, which is unknown if there was nothing left to train."""
    with RECIPES[recipe].build(config, folder).resume(folder, missing_ok=True) as task:
        before, began = task.ctx.env_step, time.process_time()
        steps = task.run(**config.limits()).env_step - before
        speed = steps / (time.process_time() - began)
    return load_policy(folder), speed or None


class Peer:
    """Stable-Baselines3's PPO, with the settings of our preset, on SuperSuit's vector of agents."""

    def __init__(self, config: PPOConfig, *, is_told: bool) -> None:
        import supersuit
        from stable_baselines3 import PPO
        from stable_baselines3.common.utils import set_random_seed
        from stable_baselines3.common.vec_env import VecNormalize

        world, options = make_world(config), config.policy
        self._rows = len(world.possible_agents)
        one = supersuit.pettingzoo_env_to_vec_env_v1(world)
        env = supersuit.concat_vec_envs_v1(one, config.num_envs, base_class="stable_baselines3")
        if is_told:
            env.step_wait = partial(step_with_time_limits, env.venv)
        # PPO(seed=…) calls a method that SuperSuit's vector lacks.
        env.venv.reset(seed=config.seed * config.num_envs)
        set_random_seed(config.seed)
        self._env = VecNormalize(
            env,
            norm_obs=options.normalize_observations,
            norm_reward=config.normalize_rewards,
            gamma=options.gamma,
        )
        activation = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}[options.activation]
        self._model = PPO(
            "MlpPolicy",
            self._env,
            n_steps=config.collect_steps,
            batch_size=config.batch_size,
            n_epochs=config.epochs,
            gamma=options.gamma,
            gae_lambda=config.gae_lambda,
            learning_rate=lambda left: options.learning_rate * left,
            clip_range=lambda left: options.clip_range * left,
            ent_coef=options.entropy_weight,
            policy_kwargs={"net_arch": list(options.hidden_sizes), "activation_fn": activation},
            device="cpu",
        )

    def train(self, steps: int) -> float:
        began = time.process_time()
        self._model.learn(steps * self._rows)  # it counts the steps of agents
        return self._model.num_timesteps / self._rows / (time.process_time() - began)

    def collect(self, obs: Any, deterministic: bool = False) -> tuple[Any, None]:
        obs = self._env.normalize_obs(obs.numpy())
        return self._model.predict(obs, deterministic=deterministic)[0], None


def step_with_time_limits(vector: Any) -> tuple[Any, ...]:
    """SuperSuit's own step does not say that an episode was truncated, so nothing bootstraps."""
    obs, rewards, terminated, truncated, infos = vector.step_wait()
    for info, is_cut in zip(infos, truncated > terminated, strict=True):
        info["TimeLimit.truncated"] = is_cut
    return obs, rewards, (terminated | truncated) > 0, infos


def make_world(config: PPOConfig) -> Any:
    return import_module(config.env.removeprefix("pettingzoo/")).parallel_env(**config.env_kwargs)


def random_play(config: PPOConfig) -> tuple[Team, float]:
    """Its speed is that of one bare world, with no library around it."""
    world, steps = make_world(config), 5_000
    plays = [{x: world.action_space(x).sample() for x in world.possible_agents} for _ in range(97)]
    world.reset(seed=config.seed)
    began = time.process_time()
    for step in range(steps):
        world.step(plays[step % len(plays)])
        if not world.agents:
            world.reset()
    speed = steps / (time.process_time() - began)
    with config.make_env(1) as env:
        sizes = {name: group.action_space.n for name, group in env.groups.items()}
        return Team(env, {k: lambda _, rng, n=n: rng.integers(n) for k, n in sizes.items()}), speed


def result(env: str, name: str, seed: int, root: Path, changes: dict[str, Any]) -> dict[str, Any]:
    """Only what is missing is trained or played."""
    folder, file = root / env / name / f"seed{seed}", root / env / f"{name}-seed{seed}.json"
    config: Any = preset_config(name if name in RECIPES else "ppo", f"pettingzoo/mpe2.{env}")
    config = config.merged({"seed": seed, "eval_env_steps": None, **changes})
    if not file.exists():
        if name == "random":
            policy, speed = random_play(config)
        elif name.startswith("sb3"):
            policy = Peer(config, is_told=name == "sb3-told")
            speed = policy.train(config.max_env_steps)
        else:
            policy, speed = train_ours(name, config, folder)
        with config.make_env(config.eval_envs, seed=EVAL_SEED) as worlds:
            evaluator(policy, worlds, episodes=EPISODES)(ctx := OnlineRLContext())
        file.parent.mkdir(parents=True, exist_ok=True)
        found = {"score": ctx.eval_value, "speed": speed, "steps": config.max_env_steps}
        file.with_suffix(".partial").write_text(json.dumps(found))
        file.with_suffix(".partial").replace(file)
    return json.loads(file.read_text())


def row(env: str, name: str, results: list[dict[str, Any]]) -> str:
    scores, speeds = [x["score"] for x in results], [x["speed"] for x in results if x["speed"]]
    steps = "" if name == "random" else f"{results[0]['steps'] / 1000:,.0f}k"
    each, speed = ", ".join(f"{x:.1f}" for x in scores), f"{median(speeds):,.0f}" if speeds else ""
    each = "" if name == "random" else each  # its draws follow the episodes' seed
    who = NAMES.get(name, f"`{name}`")
    return f"| {env} | {who} | {steps} | {mean(scores):.1f} | {each} | {speed} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as '*spread*-sb3'")
    parser.add_argument("--folder", type=Path, default=Path("runs/agents"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="in place of the preset's; use a new --folder")
    given = parser.parse_args()
    changes = dict.fromkeys(
        ("max_env_steps", "decay_env_steps") if given.steps else (), given.steps
    )
    cells = [x for x in CELLS if any(fnmatch.fnmatch("-".join(x), p) for p in given.patterns)]
    if not cells:
        parser.error(f"no cell matches; they are {', '.join(map('-'.join, CELLS))}")
    tune_process()
    # Seed by seed, so that a change in the machine's speed falls on all contenders.
    rounds = [
        [result(*cell, seed, given.folder, changes) for cell in cells] for seed in given.seeds
    ]
    print("| environment | agents | steps | mean | each seed | steps a second |")
    print("|---|---|--:|--:|---|--:|")
    for cell, *results in zip(cells, *rounds, strict=True):
        print(row(*cell, results))


if __name__ == "__main__":
    main()
